"""Which live blocks get a line of the index. None is written that could mislead a scan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from kvaudit.core.scope import Namespace
from kvaudit.integrations.vllm.history import Copies, History, LeftOut, Written, short


def choose_lines(
    live: Mapping[bytes, list[int]], history: History
) -> tuple[dict[int, Written], Counter[LeftOut]]:
    """What to say of each physical block, parents first, and how many get no line."""
    left_out: Counter[LeftOut] = Counter()
    described = []
    for key, rows in live.items():
        writers = _writers(key, len(rows), history.live.get(short(key)))
        if isinstance(writers, LeftOut):
            left_out[writers] += len(rows)
        else:
            described.append(writers)

    lines: dict[int, Written] = {}
    looks_sound: dict[bytes, Namespace] = {}
    """The keys whose lines, from a first block on, are all there and all one namespace's."""
    for writers in sorted(described, key=lambda each: each[0].depth):
        key, parent, namespace = writers[0].key, writers[0].parent, writers[0].scope.namespace
        rows = live[key]
        alone = all(writer.scope.namespace == namespace for writer in writers)
        if alone and (parent is None or looks_sound.get(parent) == namespace):
            # The foreign page was evicted, and this namespace has stored that hash itself.
            if any(writer.on_foreign for writer in writers):
                left_out[LeftOut.POISONED] += len(rows)
                continue
            looks_sound[key] = namespace
        lines.update(zip(rows, writers, strict=True))
    return lines, left_out


def _writers(key: bytes, blocks: int, copies: Copies | None) -> list[Written] | LeftOut:
    """A store for each of the physical blocks under this key."""
    if copies is None or copies.count < blocks:
        return LeftOut.NO_EVENT
    stores = copies.written
    if isinstance(stores, LeftOut):
        return stores
    if any(store.key != key for store in stores):
        return LeftOut.UNEXPLAINED
    if copies.in_order and copies.count == blocks:
        return stores
    if len({store.scope.namespace for store in stores}) > 1:
        return LeftOut.AMBIGUOUS
    return [max(stores, key=lambda store: store.on_foreign)] * blocks


def index_line(row: int, block: Written) -> dict[str, Any]:
    line = {"key": block.key, "parent": block.parent, "tokens": block.tokens, "scope": block.scope}
    media = {"mm": [item._asdict() for item in block.media]} if block.media else {}
    return {**line, **media, "page": row}
