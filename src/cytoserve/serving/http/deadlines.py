"""Timeouts for receiving a request body and for sending a response."""

import asyncio
from collections.abc import Awaitable

from cytoserve.serving.settings import Settings

MIN_BYTES_PER_SECOND = 32 << 10


class TransferDeadline:
    """Limits a transfer to `upload_seconds` in total, and to a lag of `stall_seconds` behind `MIN_BYTES_PER_SECOND`."""

    def __init__(self, settings: Settings) -> None:
        self._clock = asyncio.get_running_loop().time
        self._stall_seconds = settings.stall_seconds
        self._stall_deadline = self._clock() + settings.stall_seconds
        self._total_deadline = self._clock() + settings.upload_seconds

    async def wait_for[T](self, operation: Awaitable[T]) -> T:
        """Await `operation`, and raise `TimeoutError` at the earlier of the two deadlines."""
        async with asyncio.timeout_at(min(self._stall_deadline, self._total_deadline)):
            return await operation

    def record_progress(self, byte_count: int) -> None:
        """Extend the stall deadline by `byte_count / MIN_BYTES_PER_SECOND`, to at most `stall_seconds` from now."""
        extended_deadline = self._stall_deadline + byte_count / MIN_BYTES_PER_SECOND
        self._stall_deadline = min(extended_deadline, self._clock() + self._stall_seconds)
