"""Keeps several reads going at once, which both disks and cores reward."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_READERS = 4


def in_threads(function: Callable[[T], R], items: Sequence[T]) -> Generator[R, None, None]:
    """In order. Close it, and what has not begun never does."""
    pool = ThreadPoolExecutor(_READERS)
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)
