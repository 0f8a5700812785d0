"""Marks work that is healthy although it may show no progress for long, so that the watchdog waits for it."""

from collections.abc import Iterator
from contextlib import contextmanager

_open_blocks: list[None] = []


@contextmanager
def slow_work() -> Iterator[None]:
    """Marks local work that may take long, such as disk I/O. The block must not contain a collective."""
    _open_blocks.append(None)
    try:
        yield
    finally:
        _open_blocks.pop()


def is_in_slow_work() -> bool:
    return bool(_open_blocks)
