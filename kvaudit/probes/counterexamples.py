"""Finds the pair of requests that fails a probe, and shrinks it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from kvaudit.core.findings import Example
from kvaudit.probes.fields import Fields, Record, content
from kvaudit.probes.kit import Pair, ProbeKit
from kvaudit.probes.subject import Answer

_TOKENS_TRIED = 64


def collisions(
    fields: Fields, requests: Sequence[Record], answers: Sequence[Answer], block_size: int
) -> dict[str, Example]:
    """By rule, the first two different blocks that have one key."""
    found: dict[str, Example] = {}
    holder: dict[str, tuple[Record, int]] = {}
    for request, answer in zip(requests, answers, strict=True):
        for block, key in enumerate(answer.keys):
            other, its_block = holder.setdefault(key, (request, block))
            if other is not request or its_block != block:
                example = Example((other, request), block_size, (its_block, block), equal=True)
                if rule := _broken_rule(fields, example):
                    found.setdefault(rule, example)
    return found


def _broken_rule(fields: Fields, example: Example) -> str | None:
    """None if both are the same block, which should have one key."""
    ours, theirs = map(fields.namespace, example.requests)
    if ours != theirs:
        return "order-blind" if _is_swap(*example.requests) else "namespace-collision"
    (tokens, media), (other_tokens, other_media) = (
        content(request, block, example.block_size)
        for request, block in zip(example.requests, example.blocks, strict=True)
    )
    if (tokens, media) == (other_tokens, other_media):
        return None
    ids, other_ids = ([name for _, name in items] for items in (media, other_media))
    same_parts = (sorted(tokens), sorted(ids)) == (sorted(other_tokens), sorted(other_ids))
    reordered = same_parts and (tokens, ids) != (other_tokens, other_ids)
    return "order-blind" if reordered else "content-blind"


def _is_swap(first: Record, second: Record) -> bool:
    ours, theirs = dict(_values(first)), dict(_values(second))
    if ours.keys() != theirs.keys():  # a swap only if a tag's name and value changed places
        return any(theirs.get(f"tags.{v}") == k.removeprefix("tags.") for k, v in ours.items())
    return ours != theirs and sorted(ours.values()) == sorted(theirs.values())


def _values(request: Record) -> Iterator[tuple[str, str]]:
    for name, value in request.items():
        if name == "tags":
            yield from ((f"tags.{tag}", text) for tag, text in value.items())
        elif name == "mm":
            yield from ((f"mm.{number}", item["id"]) for number, item in enumerate(value))
        elif name != "tokens":
            yield name, str(value)


def mismatch(pair: Pair, answers: Sequence[Answer], block_size: int) -> Example | None:
    """The first whole block of both requests whose keys differ."""
    whole = min(len(request["tokens"]) for request in pair) // block_size
    for block, ours, theirs in zip(range(whole), *(a.keys for a in answers), strict=False):
        if ours != theirs:
            return Example(pair, block_size, (block, block), equal=False)
    return None


def shrink(kit: ProbeKit, example: Example, fails: Callable[[Pair], Example | None]) -> Example:
    """Every step makes the pair shorter or more alike, so this ends."""
    while True:
        attempts = (fails(pair) for pair in _simpler(kit, example) if all(map(_is_valid, pair)))
        smaller = next(filter(None, attempts), None)
        if smaller is None:
            return example
        example = smaller


def _simpler(kit: ProbeKit, example: Example) -> Iterator[Pair]:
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
    for name in _differing_fields(first, second):
        yield first, second | {name: first[name]}
    differing = [
        at
        for at, (a, b) in enumerate(zip(first["tokens"], second["tokens"], strict=False))
        if a != b
    ]
    for at in differing[:_TOKENS_TRIED]:
        tokens = [*second["tokens"][:at], first["tokens"][at], *second["tokens"][at + 1 :]]
        yield first, second | {"tokens": tokens}


def _differing_fields(first: Record, second: Record) -> list[str]:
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
