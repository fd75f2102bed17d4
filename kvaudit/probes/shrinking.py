"""Cuts a failing pair of requests down to what it takes to fail."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from kvaudit.core.findings import Example
from kvaudit.probes.fields import Record
from kvaudit.probes.probe import Kit, Pair

_TOKENS_TRIED = 64


def shrink(kit: Kit, example: Example, fails: Callable[[Pair], Example | None]) -> Example:
    """Every step makes the pair shorter or more alike, so this ends."""
    while True:
        attempts = (fails(pair) for pair in _simpler(kit, example) if all(map(_is_valid, pair)))
        smaller = next(filter(None, attempts), None)
        if smaller is None:
            return example
        example = smaller


def _simpler(kit: Kit, example: Example) -> Iterator[Pair]:
    pair = first, second = example.requests
    size = example.block_size
    for spare in sorted({0, 1, kit.reach, kit.tail}):
        ends = [(block + 1) * size + spare for block in example.blocks]
        cut = _with_tokens(first, 0, ends[0]), _with_tokens(second, 0, ends[1])
        if cut != pair:
            yield cut
    if "mm" not in first | second:
        for blocks in {min(example.blocks), min(*example.blocks, 1)} - {0}:
            yield _with_tokens(first, blocks * size), _with_tokens(second, blocks * size)
    for unit in kit.fields.units:
        if not (first | second).keys().isdisjoint(unit):
            yield _without(first, unit), _without(second, unit)
    if not example.equal:
        return
    for name in _common(first, second):
        yield first, second | {name: first[name]}
    differing = [
        at
        for at, (a, b) in enumerate(zip(first["tokens"], second["tokens"], strict=False))
        if a != b
    ]
    for at in differing[:_TOKENS_TRIED]:
        tokens = [*second["tokens"][:at], first["tokens"][at], *second["tokens"][at + 1 :]]
        yield first, second | {"tokens": tokens}


def _common(first: Record, second: Record) -> list[str]:
    """The fields that both have, with different values."""
    return [
        name for name in first if name != "tokens" and second.get(name, first[name]) != first[name]
    ]


def _with_tokens(request: Record, start: int, end: int | None = None) -> Record:
    return request | {"tokens": request["tokens"][start:end]}


def _without(request: Record, names: tuple[str, ...]) -> Record:
    return {name: value for name, value in request.items() if name not in names}


def _is_valid(request: Record) -> bool:
    ends = (item["offset"] + item["length"] for item in request.get("mm", ()))
    return len(request["tokens"]) >= max(ends, default=1)
