"""Distributes a sample's blocks over threads."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from cytoserve.parallel import get_thread_count

CPU_BLOCK_VALUES = 320_000
"""Large enough that threads seldom wait for the GIL, and small enough to stay in cache. With a power of two, a block's
rows would map to the same cache sets."""

# glibc's trim threshold is twice the largest mapped chunk that was freed. Freeing a large array once stops it from
# returning every block's temporaries to the kernel, which would double the time.
np.empty(24 << 20, np.uint8)

_CANCELLATION_CHECK: ContextVar[Callable[[], None]] = ContextVar("cancellation_check", default=lambda: None)


@contextmanager
def use_cancellation_check(check: Callable[[], None]) -> Iterator[None]:
    """Call `check` before each block of this thread's predictions, on any thread. It cancels by raising."""
    token = _CANCELLATION_CHECK.set(check)
    try:
        yield
    finally:
        _CANCELLATION_CHECK.reset(token)


def map_in_threads[Item, Output](
    function: Callable[[Item], Output], items: Sequence[Item], thread_count: int
) -> list[Output]:
    """Return `function(item)` for each item in order, computed on up to `thread_count` threads.

    The calling thread is one of them, so a small sample never waits for a large one to release a worker.
    """
    outputs: dict[int, Output] = {}
    pending_indices = iter(range(len(items)))
    check_cancellation = _CANCELLATION_CHECK.get()

    def process_items() -> None:
        for index in pending_indices:
            check_cancellation()
            outputs[index] = function(items[index])

    with limit_blas_threads():
        futures = [_get_executor().submit(process_items) for _ in range(min(thread_count, len(items)) - 1)]
        try:
            process_items()
        finally:
            for _ in pending_indices:
                pass  # After a failure, exhaust the iterator so that the workers stop.
            for future in futures:
                if not future.cancel():
                    future.result()
    return [outputs[index] for index in range(len(items))]


@cache
def _get_executor() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(1, get_thread_count() - 1), "cytoserve-block")


class _BlasThreadLimit:
    """A reference-counted limit of one BLAS thread for the entire process.

    BLAS threads would compete with the block threads, and they busy-wait for longer than a prediction takes.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0
        self._limit = ExitStack()
        self._get_controller = cache(ThreadpoolController)

    @contextmanager
    def acquire(self) -> Iterator[None]:
        with self._lock:
            if self._reference_count == 0:
                self._limit.enter_context(self._get_controller().limit(limits=1, user_api="blas"))
            self._reference_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._reference_count -= 1
                if self._reference_count == 0:
                    self._limit.close()


limit_blas_threads = _BlasThreadLimit().acquire
