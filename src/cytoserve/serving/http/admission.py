"""Admission control: limits on concurrent requests and their memory.

Small and large requests have separate queues and threads, so that neither kind blocks the other.
"""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from starlette.requests import ClientDisconnect

from cytoserve.data.memory import use_reservation_handler
from cytoserve.engine.threads import use_cancellation_check
from cytoserve.errors import Interface, LimitError, use_interface
from cytoserve.parallel import get_thread_count
from cytoserve.serving.http.errors import BusyError, DeadlineError
from cytoserve.serving.settings import Settings

MAX_SMALL_BODY_BYTES = 4 << 20
MAX_SMALL_DECODED_BYTES = 32 << 20
SMALL_QUEUE_BYTES = 256 << 20
MAX_OPEN_SMALL_REQUESTS = 512
"""Far above `max_in_flight`: an incomplete small upload is cheap, and slow clients must not block fast ones."""


class _SmallLimitExceededError(BusyError):
    """A small body decodes to more than `MAX_SMALL_DECODED_BYTES`, so its job must move to the large queue."""


class RequestQueue:
    """A thread pool with limits on its requests and their memory. The counts change only on the event loop.

    Attributes:
        name: `small` or `large`.
        open_count: Requests between their headers and the end of their response, at most `max_open`.
        job_count: Jobs that are queued or running in `executor`, at most `max_jobs`.
        reserved_bytes: The memory reserved by open requests, at most `max_bytes`.
    """

    def __init__(self, name: str, *, worker_count: int, max_jobs: int, max_open: int, max_bytes: int) -> None:
        self.name = name
        self.max_jobs = max_jobs
        self.max_open = max_open
        self.max_bytes = max_bytes
        self.executor = ThreadPoolExecutor(worker_count, f"cytoserve-{name}")
        self.open_count = 0
        self.job_count = 0
        self.reserved_bytes = 0
        self._lock = threading.Lock()

    def reserve_bytes(self, byte_count: int) -> None:
        """Add `byte_count` to `reserved_bytes`, or raise `BusyError` if that would exceed `max_bytes`."""
        with self._lock:
            if self.reserved_bytes + byte_count > self.max_bytes:
                raise BusyError
            self.reserved_bytes += byte_count

    def check_job_capacity(self) -> None:
        """Raise `BusyError` if the queue has `max_jobs` jobs."""
        if self.job_count >= self.max_jobs:
            raise BusyError

    def add_request(self, byte_count: int) -> None:
        """Count an open request that reserves `byte_count` bytes, or raise `BusyError` if a limit is reached."""
        self.check_job_capacity()
        if self.open_count >= self.max_open:
            raise BusyError
        self.reserve_bytes(byte_count)
        self.open_count += 1

    def remove_request(self, byte_count: int) -> None:
        """Stop counting an open request, and release its `byte_count` reserved bytes."""
        self.open_count -= 1
        with self._lock:
            self.reserved_bytes -= byte_count


class AdmissionControl:
    """The small and the large request queue, and the timeout of their jobs."""

    def __init__(self, settings: Settings) -> None:
        self.small_queue = RequestQueue(
            "small",
            worker_count=max(2, get_thread_count()),
            max_jobs=settings.max_in_flight,
            max_open=MAX_OPEN_SMALL_REQUESTS,
            max_bytes=SMALL_QUEUE_BYTES,
        )
        # One large sample uses every core. The second worker prevents a very large one from blocking the rest.
        self.large_queue = RequestQueue(
            "large",
            worker_count=2,
            max_jobs=settings.max_large_in_flight,
            max_open=settings.max_large_in_flight,
            max_bytes=settings.max_buffered_mb << 20,
        )
        self.timeout_seconds = settings.deadline_seconds


class Reservation:
    """One request's queue slot and memory, held from its headers to the last byte of its response.

    Args:
        admission: The queues to reserve from.
        content_length: The declared size of the body, or 0 if it is unknown.

    Raises:
        BusyError: The queue is full.
    """

    def __init__(self, admission: AdmissionControl, content_length: int) -> None:
        self._admission = admission
        is_large = content_length > MAX_SMALL_BODY_BYTES
        self._queue = admission.large_queue if is_large else admission.small_queue
        # A large body reserves all its memory at once, so that it is not rejected late in its upload.
        self.reserved_bytes = content_length if is_large else 0
        self._queue.add_request(self.reserved_bytes)

    def reserve_body(self, received_bytes: int) -> None:
        """Grow the reservation to the `received_bytes` of the body so far, or raise `BusyError`."""
        if received_bytes > MAX_SMALL_BODY_BYTES and self._queue is self._admission.small_queue:
            self._move_to_large_queue(received_bytes)
        elif received_bytes > self.reserved_bytes:
            self._queue.reserve_bytes(received_bytes - self.reserved_bytes)
            self.reserved_bytes = received_bytes

    def release(self) -> None:
        """Release the queue slot and the memory."""
        self._queue.remove_request(self.reserved_bytes)

    async def run_job[T](self, job: Callable[[], T], wait_for_disconnect: Callable[[], Awaitable[object]]) -> T:
        """Run `job` in a worker thread, with errors worded for HTTP, and return its result.

        After the deadline or a disconnect, the job stops at its next block of cells or memory reservation. A job that
        exceeds `MAX_SMALL_DECODED_BYTES` in the small queue is restarted in the large queue.

        Args:
            job: The blocking function to run.
            wait_for_disconnect: Returns an awaitable that completes when the client disconnects.

        Raises:
            BusyError: The queue has no capacity for the job or its memory.
            DeadlineError: The job took longer than `deadline_seconds`.
            ClientDisconnect: The client disconnected.
        """
        deadline = time.monotonic() + self._admission.timeout_seconds
        body_bytes = self.reserved_bytes
        with suppress(_SmallLimitExceededError):
            return await self._run_in_queue(job, wait_for_disconnect, deadline)
        self._move_to_large_queue(body_bytes)
        return await self._run_in_queue(job, wait_for_disconnect, deadline)

    def _reserve_job_memory(self, byte_count: int) -> None:
        total_bytes = self.reserved_bytes + byte_count
        max_bytes = self._admission.large_queue.max_bytes
        if total_bytes > max_bytes:
            raise LimitError(
                "too_large",
                f"The request needs more memory than the service's limit of {max_bytes >> 20:,} MiB. Send fewer "
                "events, send them as FCS, or run cytoserve locally.",
            )
        if total_bytes > MAX_SMALL_DECODED_BYTES and self._queue is self._admission.small_queue:
            raise _SmallLimitExceededError
        self._queue.reserve_bytes(byte_count)
        self.reserved_bytes = total_bytes

    def _move_to_large_queue(self, byte_count: int) -> None:
        self._admission.large_queue.add_request(byte_count)
        self._queue.remove_request(self.reserved_bytes)
        self._queue = self._admission.large_queue
        self.reserved_bytes = byte_count

    async def _run_in_queue[T](
        self, job: Callable[[], T], wait_for_disconnect: Callable[[], Awaitable[object]], deadline: float
    ) -> T:
        queue = self._queue
        timeout_seconds = self._admission.timeout_seconds
        queue.check_job_capacity()

        def raise_if_cancelled() -> None:
            if disconnect.done():
                raise ClientDisconnect
            if time.monotonic() >= deadline:
                raise DeadlineError(
                    "deadline_passed", f"The request exceeded the deadline of {timeout_seconds:g} s. Send fewer events."
                )

        def reserve_job_memory(byte_count: int) -> None:
            raise_if_cancelled()
            self._reserve_job_memory(byte_count)

        def run_cancellable_job() -> T:
            raise_if_cancelled()
            # Executor threads do not inherit context variables.
            with (
                use_interface(Interface.HTTP),
                use_cancellation_check(raise_if_cancelled),
                use_reservation_handler(reserve_job_memory),
            ):
                return job()

        disconnect: asyncio.Future[Any] = asyncio.ensure_future(wait_for_disconnect())
        thread_future = queue.executor.submit(run_cancellable_job)
        loop_future = asyncio.wrap_future(thread_future)
        queue.job_count += 1
        try:
            await asyncio.wait(
                [loop_future, disconnect], timeout=deadline - time.monotonic(), return_when=asyncio.FIRST_COMPLETED
            )
            if not thread_future.done():
                deadline = 0  # A running job stops at its next check.
                if thread_future.cancel():
                    raise_if_cancelled()
            return await loop_future
        finally:
            queue.job_count -= 1
            disconnect.cancel()
            # An exception refers to this frame. That reference cycle would keep the body in memory until a collection.
            del thread_future, loop_future
