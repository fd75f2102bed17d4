"""Lets long loops report their progress to a listener. By default there is none."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T")


class Stage(NamedTuple):
    title: str
    unit: Literal["bytes", "files", "objects", "blocks", "pairs", "requests"]
    total: int | None = None


Listener = Callable[[Stage], AbstractContextManager[Callable[[int], None]]]
"""Called when a stage starts. Its context yields a function that advances the progress bar."""

LISTENER: ContextVar[Listener | None] = ContextVar("progress listener", default=None)


def tracked(
    items: Iterable[T], stage: Stage, size: Callable[[T], int] | None = None
) -> Iterable[T]:
    """Yields the items, and reports each as done. An item counts as 1, or as `size(item)`."""
    listener = LISTENER.get()
    return items if listener is None else _reporting(items, listener(stage), size)


def progress(stage: Stage) -> AbstractContextManager[Callable[[int], None]]:
    """For work that is not one loop. Its context yields a function that counts what is done."""
    listener = LISTENER.get()
    return listener(stage) if listener else nullcontext(lambda _: None)


def _reporting(
    items: Iterable[T],
    stage: AbstractContextManager[Callable[[int], None]],
    size: Callable[[T], int] | None,
) -> Iterator[T]:
    with stage as advance:
        for item in items:
            yield item
            advance(size(item) if size else 1)
