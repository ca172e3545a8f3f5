"""The service's error types, and the only mapping from exceptions to HTTP statuses."""

import json
import logging
import traceback

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.requests import ClientDisconnect

from cytoserve.errors import CytoserveError, InputError, LimitError, NotFoundError, UnavailableError
from cytoserve.serving.http.authentication import AuthenticationError

logger = logging.getLogger(__name__)


class BusyError(CytoserveError):
    """The service has no capacity for the request at the moment."""

    def __init__(self) -> None:
        super().__init__("busy", "The service is at capacity. Retry after the number of seconds in Retry-After.")


class DeadlineError(CytoserveError):
    """A job exceeded `deadline_seconds`."""


class UploadTimeoutError(InputError):
    """An upload exceeded its `TransferDeadline`."""


_RETRY_HEADERS = {"Retry-After": "1"}
STATUS_AND_HEADERS: dict[type[CytoserveError], tuple[int, dict[str, str]]] = {
    AuthenticationError: (401, {"WWW-Authenticate": "Bearer"}),
    NotFoundError: (404, {}),
    LimitError: (413, {}),
    UploadTimeoutError: (422, {"Connection": "close"}),
    InputError: (422, {}),
    BusyError: (429, _RETRY_HEADERS),
    UnavailableError: (503, _RETRY_HEADERS),
    DeadlineError: (504, {}),
    CytoserveError: (500, {}),
}


def build_error_response(error: CytoserveError) -> Response:
    """Return the JSON response for `error`, with the status of its most specific class in `STATUS_AND_HEADERS`."""
    error_class = next(base for base in type(error).__mro__ if base in STATUS_AND_HEADERS)
    status, headers = STATUS_AND_HEADERS[error_class]
    return Response(json.dumps(error.to_dict()), status, headers, "application/json")


def convert_exception(exception: Exception, request_id: str) -> CytoserveError:
    """Return `exception` as a `CytoserveError`. An unexpected one is logged under `request_id`."""
    if isinstance(exception, CytoserveError):
        return exception
    if isinstance(exception, RequestValidationError):
        details = "; ".join(f"{detail['loc'][-1]}: {detail['msg']}" for detail in exception.errors())
        return InputError("bad_request", f"Invalid query parameters. {details}.")
    if isinstance(exception, ClientDisconnect):
        return InputError("caller_left", "The client disconnected before the response was ready.")
    if isinstance(exception, MemoryError):
        logger.error("Request %s ran out of memory. Lower the limits, or increase the service's memory.", request_id)
        return BusyError()
    # An exception message can quote uploaded data, so only the type and the traceback are logged.
    frames = "".join(traceback.format_tb(exception.__traceback__))
    logger.error("Request %s failed with %s at:\n%s", request_id, type(exception).__name__, frames)
    return CytoserveError("internal_error", f"Internal error in request {request_id}. The service log has a traceback.")
