"""Reads answers: which pair of requests fails a probe, and under which rule."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kvaudit.core.findings import Example
from kvaudit.probes.fields import Fields, Record, content
from kvaudit.probes.probe import Pair
from kvaudit.probes.subject import Answer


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
    """None if the two are one block, which is right to have one key."""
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
    if ours.keys() != theirs.keys():  # unless one tag is turned round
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
