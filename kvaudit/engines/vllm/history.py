"""Tracks who may have written each live block, and picks the blocks that a snapshot lists.

An evicted block is forgotten, so this grows with the pool and not with the traffic. What its
descendants need from it is settled when they are stored.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, cast

import msgspec

from kvaudit.core.request import Media, Request, token_array
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Namespace, Scope
from kvaudit.engines.vllm.events import salt_and_media
from kvaudit.evidence.events.history import event_scope, hash_bytes
from kvaudit.evidence.events.wire import Cleared, Event, Stored, in_own_pool

_SHORT_BYTES = 8


class LeftOut(Enum):
    """Why a live block gets no line."""

    NO_EVENT = "no event describes the block, or a block before it"
    UNEXPLAINED = "the block's event, or that of a block before it, does not hash to its key"
    AMBIGUOUS = (
        "several namespaces stored the block's hash, and the events do not say whose page is left"
    )
    POISONED = (
        "the block may have been computed from another namespace's page, which the snapshot could "
        "not show"
    )


class Written(msgspec.Struct, frozen=True, gc=False):
    """One store of a block. Its fields are known to hash to its key."""

    key: bytes
    parent: bytes | None
    depth: int
    tokens: tuple[int, ...]
    scope: Scope
    media: tuple[Media, ...]
    on_foreign: bool
    """Whether a page before it may have been another namespace's."""

    def __repr__(self) -> str:
        return f"Written({self.key.hex()})"


@dataclass(slots=True)
class Copies:
    """The physical blocks under one hash. Events do not say which was read or evicted."""

    stores: list[Written | LeftOut]
    """Every store since the hash was last absent."""
    count: int = 0
    in_order: bool = True
    """Whether none was removed, so that the nth store is the nth block."""

    @property
    def written(self) -> list[Written] | LeftOut:
        unclear = (store for store in self.stores if isinstance(store, LeftOut))
        return next(unclear, None) or cast("list[Written]", self.stores)


def short(value: int | bytes) -> bytes:
    """The last 8 bytes of a hash, which every event has."""
    return hash_bytes(value)[-_SHORT_BYTES:]


class History:
    def __init__(self, scheme: Scheme, block_size: int) -> None:
        self.scheme, self._size = scheme, block_size
        self.live: dict[bytes, Copies] = {}
        self.complete = True
        """False once an event is known to be missing, until the pool is next emptied."""

    def add(self, key: int | bytes, store: Written | LeftOut) -> None:
        copies = self.live.setdefault(short(key), Copies([]))
        copies.stores.append(store)
        copies.count += 1

    def apply(self, event: Event | None, adapter_path: str | None = None) -> None:
        """None stands for events that were lost."""
        if event is None:
            self.complete = False
        elif isinstance(event, Cleared):
            self.live.clear()
            self.complete = True
        elif not in_own_pool(event):
            return
        elif isinstance(event, Stored):
            self._store(event, adapter_path)
        else:
            for key in event.block_hashes:
                self._remove(short(key))

    def _remove(self, key: bytes) -> None:
        copies = self.live.get(key)
        if copies is None:
            self.complete = False
        elif copies.count == 1:
            del self.live[key]
        else:
            self.live[key] = Copies(list(dict.fromkeys(copies.stores)), copies.count - 1, False)

    def _store(self, event: Stored, path: str | None) -> None:
        salt, media = salt_and_media(event)
        name = event.lora_name if isinstance(event.lora_name, str) else None
        scope = event_scope(frozenset(), name, path, event.lora_id, salt)
        above: list[Written] | LeftOut = []
        if not event.tokens_fill_blocks or event.block_size != self._size:
            above = LeftOut.UNEXPLAINED
        elif event.parent_block_hash is not None:
            parent = self.live.get(short(event.parent_block_hash))
            above = LeftOut.NO_EVENT if parent is None else parent.written
            if not isinstance(above, LeftOut):
                salted = self._with_salt(scope, above[0])
                scope, above = salted or scope, above if salted else LeftOut.UNEXPLAINED
        size = self._size
        for index, key in enumerate(event.block_hashes):
            tokens = cast("list[int]", event.token_ids[index * size : (index + 1) * size])
            store = self._written(hash_bytes(key), above, tuple(tokens), scope, media[index])
            self.add(key, store)
            # The request's next block follows this page, whatever other copies there are.
            above = store if isinstance(store, LeftOut) else [store]

    def _with_salt(self, adapter: Scope, parent: Written) -> Scope | None:
        """The scope of a request whose event starts after block 0, and so has no salt.

        The parent's key fixes the salt once the adapter's name is given. Two names collide only in
        a first block, where a name reads as a salt, and only one salt then gives that block's key.
        """

        def salted(salt: object) -> Scope:
            return event_scope(frozenset(), salt=salt, **adapter.as_record())

        theirs = parent.scope
        if adapter.get("lora_name") == theirs.get("lora_name"):
            return salted(theirs.get("salt"))
        for scope in map(salted, (None, theirs.get("lora_name"))):
            if self._key(None, parent.tokens, scope, parent.media) == parent.key:
                return scope
        return None

    def _written(
        self,
        announced: bytes,
        above: list[Written] | LeftOut,
        tokens: tuple[int, ...],
        scope: Scope,
        media: tuple[Media, ...],
    ) -> Written | LeftOut:
        if isinstance(above, LeftOut):
            return above
        parent, depth = (above[0].key, above[0].depth + 1) if above else (None, 0)
        key = self._key(parent, tokens, scope, media)
        if not key.endswith(announced):
            return LeftOut.UNEXPLAINED
        on_foreign = any(up.on_foreign or up.scope.namespace != scope.namespace for up in above)
        return Written(key, parent, depth, tokens, scope, media, on_foreign)

    def _key(
        self, parent: bytes | None, tokens: tuple[int, ...], scope: Scope, media: tuple[Media, ...]
    ) -> bytes:
        """Empty where the scheme has none for such a block."""
        try:
            request = Request(token_array(tokens), scope, media)
            return self.scheme.keys(request, self._size, parent)[0]
        except (TypeError, ValueError):
            return b""


def choose_lines(
    live: Mapping[bytes, list[int]], history: History
) -> tuple[dict[int, Written], Counter[LeftOut]]:
    """The record of each physical block, parents first, and how many blocks get none."""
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
