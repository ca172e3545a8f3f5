"""The middleware that authenticates each API request, converts its exceptions and writes its audit record."""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cytoserve.errors import CytoserveError, Interface, UnavailableError, use_interface
from cytoserve.serving.http.deadlines import TransferDeadline
from cytoserve.serving.http.errors import build_error_response, convert_exception
from cytoserve.serving.runtime import Runtime

AUDITED_PREFIX = "/v1/"
AUTHENTICATED_PREFIXES = (AUDITED_PREFIX, "/metrics")
MAX_UNAUTHENTICATED_RECORDS_PER_MINUTE = 100
"""Further unauthenticated requests are only counted in the metrics, so that they cannot fill the disk."""
RESPONSE_CHUNK_BYTES = 256 << 10

logging.getLogger("uvicorn.access").addFilter(lambda _: False)  # It logs query strings, even at debug level.


@dataclass
class RequestContext:
    """The state of one request, available as `request.state.context`.

    Attributes:
        request_id: A UUID, also returned in the `X-Request-ID` header.
        caller: The authenticated caller's name, or None.
        outcome: `ok` or an error code.
        audit_fields: The fields that the route adds to the audit record.
        resources: Closed after the response has been sent.
        success_callbacks: Called after a successful response has been audited and sent.
    """

    request_id: str
    caller: str | None = None
    outcome: str = "ok"
    audit_fields: dict[str, Any] = field(default_factory=dict)
    resources: ExitStack = field(default_factory=ExitStack)
    success_callbacks: list[Callable[[], None]] = field(default_factory=list)


class AuthAuditMiddleware:
    """The only writer of request audit records. It buffers each response, and sends it after the record is written."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._audit_executor = ThreadPoolExecutor(8, "cytoserve-audit")
        self._current_minute = 0
        self._unauthenticated_count = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"].startswith(AUTHENTICATED_PREFIXES):
            with use_interface(Interface.HTTP):
                await self._handle_request(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        runtime: Runtime = request.app.state.runtime
        context = request.state.context = RequestContext(_get_request_id(request))
        messages: list[Message] = []

        async def buffer_message(message: Message) -> None:
            messages.append(message)

        async def replace_response(error: CytoserveError) -> None:
            messages.clear()
            context.outcome = error.code
            context.success_callbacks.clear()
            context.audit_fields.pop("result", None)
            await build_error_response(error)(scope, receive, buffer_message)

        with context.resources:
            try:
                context.caller = runtime.authenticator.authenticate_request(request)
                await self._app(scope, receive, buffer_message)
            except Exception as exception:
                await replace_response(convert_exception(exception, context.request_id))
            if scope["path"].startswith(AUDITED_PREFIX):
                try:
                    await self._write_audit_record(request, context, messages[0]["status"])
                except UnavailableError as error:
                    await replace_response(error)
                runtime.metrics.requests.labels(context.outcome).inc()
            with suppress(TimeoutError):
                await _send_response(messages, context.request_id, send, TransferDeadline(runtime.settings))
        while context.success_callbacks:
            context.success_callbacks.pop()()

    async def _write_audit_record(self, request: Request, context: RequestContext, status: int) -> None:
        """Append the request's record in a thread, with fsync if `status` is below 400."""
        if status >= 400 and context.outcome == "ok":
            context.outcome = "bad_request"
        if context.caller is None and self._count_unauthenticated_request() > MAX_UNAUTHENTICATED_RECORDS_PER_MINUTE:
            return
        runtime: Runtime = request.app.state.runtime
        record = {
            "request_id": context.request_id,
            "caller": context.caller,
            "route": getattr(request.scope.get("route"), "path", None),
            "status": status,
            "outcome": context.outcome,
            **context.audit_fields,
        }

        def append_record() -> None:
            with runtime.metrics.time_stage("audit"):
                runtime.audit_log.append_record(record, durable=status < 400)

        await asyncio.wrap_future(self._audit_executor.submit(append_record))

    def _count_unauthenticated_request(self) -> int:
        """Increment and return the number of unauthenticated requests in the current minute."""
        minute = int(time.monotonic() // 60)
        if minute != self._current_minute:
            self._current_minute = minute
            self._unauthenticated_count = 0
        self._unauthenticated_count += 1
        return self._unauthenticated_count


def _get_request_id(request: Request) -> str:
    """Return the `X-Request-ID` header if it is a UUID, which cannot be a patient's name, or else a new UUID."""
    try:
        return str(uuid.UUID(request.headers.get("x-request-id", "")))
    except ValueError:
        return str(uuid.uuid4())


async def _send_response(messages: list[Message], request_id: str, send: Send, deadline: TransferDeadline) -> None:
    """Send the buffered `messages` in chunks, so that a client that stops reading times out and frees the memory."""
    start_message, *body_messages = messages
    headers = [*start_message["headers"], (b"x-request-id", request_id.encode()), (b"cache-control", b"no-store")]
    await deadline.wait_for(send({**start_message, "headers": headers}))
    if len(body_messages) == 1 and len(body_messages[0]["body"]) <= RESPONSE_CHUNK_BYTES:
        await deadline.wait_for(send({**body_messages[0], "body": bytes(body_messages[0]["body"])}))
        return
    for message in body_messages:
        body = memoryview(message.get("body", b""))
        for offset in range(0, len(body), RESPONSE_CHUNK_BYTES):
            chunk = bytes(body[offset : offset + RESPONSE_CHUNK_BYTES])
            await deadline.wait_for(send({"type": "http.response.body", "body": chunk, "more_body": True}))
            deadline.record_progress(len(chunk))
    await deadline.wait_for(send({"type": "http.response.body"}))
