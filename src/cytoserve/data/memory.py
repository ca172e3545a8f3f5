"""Lets a service account for the memory that reading a sample needs beyond the file's bytes, before allocation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_RESERVATION_HANDLER: ContextVar[Callable[[int], None]] = ContextVar("reservation_handler", default=lambda _: None)


def reserve_memory(byte_count: int) -> None:
    """Report an allocation of `byte_count` bytes to the current handler, if there is one, before making it."""
    _RESERVATION_HANDLER.get()(byte_count)


@contextmanager
def use_reservation_handler(handler: Callable[[int], None]) -> Iterator[None]:
    """Pass the byte count of each `reserve_memory` call in this context to `handler`, which can raise to reject it."""
    token = _RESERVATION_HANDLER.set(handler)
    try:
        yield
    finally:
        _RESERVATION_HANDLER.reset(token)
