"""What reading the engines' msgpack batches has in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import msgspec

from kvaudit.core.records import EventStream, Releases
from kvaudit.evidence.events.framing import Note
from kvaudit.evidence.events.history import Block, Ledger, Pool, commonest, hash_bytes
from kvaudit.evidence.events.senders import Dialect, Survey
from kvaudit.evidence.events.wire import Batch, Cleared, Stored, in_own_pool


class Announced(msgspec.Struct, gc=False):
    """A store event, and where it came from."""

    line: int
    era: tuple[int, int]
    pool: Pool
    event: Stored
    keys: list[bytes]
    parent: bytes | None


class Reader(ABC):
    dialect: ClassVar[Dialect]
    is_tree: ClassVar[bool]
    """Whether a pool holds each block once, so that a hash stored twice is two blocks."""

    def __init__(self, ledger: Ledger, survey: Survey, adapter_paths: Mapping[str, str]) -> None:
        self._ledger = ledger
        self._survey = survey
        self._adapter_paths = adapter_paths
        self._width = min((width for width, _ in survey.shapes), default=None)

    def read(self, batches: Iterable[Batch], senders: Mapping[str, Releases]) -> EventStream:
        spares: list[Announced] = []
        for batch in batches:
            spares += [spare for spare in list(self._apply(batch)) if any(self._news(spare))]
        for spare in spares:
            for block in self._news(spare):
                must_agree = self._must_agree(spare, block)
                self._ledger.record(spare.line, spare.pool, block, must_agree=must_agree)
        sizes: Counter[int] = Counter()
        for (_, size), stores in self._survey.shapes.items():
            sizes[size] += stores
        return replace(self._ledger.close(senders), block_sizes=commonest(sizes))

    def _apply(self, batch: Batch) -> Iterator[Announced]:
        """Yields the stores that are of use only for blocks that no better event describes."""
        ledger = self._ledger
        if batch.restarted:
            for pool in ledger.pools(batch.source):
                pool.clear()
        pool = ledger.pool(batch.source, batch.rank)
        for event in batch.events:
            if isinstance(event, Stored):
                if spare := self._store(batch, pool, event):
                    yield spare
            elif isinstance(event, Cleared):
                pool.clear()
            elif event is None:
                for each in ledger.pools(batch.source):
                    each.lose_track()
            elif in_own_pool(event):
                keys = self._keys(event.block_hashes)
                ledger.remove(batch.line, pool, event.group_idx or 0, keys)

    def _store(self, batch: Batch, pool: Pool, event: Stored) -> Announced | None:
        ledger, line, parent_hash = self._ledger, batch.line, event.parent_block_hash
        keys = self._keys(event.block_hashes)
        parent = None if parent_hash is None else self._keys([parent_hash])[0]
        store = Announced(line, batch.era, pool, event, keys, parent)
        if self._miscounts(store):
            ledger.miscount(line, keys)
        if not in_own_pool(event):
            ledger.remarks.count(Note.OFFLOADED, line, len(keys))
            if not event.lines_up or (self._width and {*map(len, keys)} != {self._width}):
                return None
            ledger.check_width(line, keys)
            return store
        ledger.check_width(line, keys)
        again = [pool.store(event.group_idx or 0, key) for key in keys]
        if not event.lines_up:
            ledger.mention(line, keys)
            return None
        if not self._is_preferred(event):
            return store
        blocks = self._blocks(store)
        must_agree = self._must_agree(store, blocks[0])
        for block, is_again in zip(blocks, again, strict=True):
            is_another = is_again and self.is_tree
            ledger.record(line, pool, block, another_node=is_another, must_agree=must_agree)
        return None

    def _miscounts(self, store: Announced) -> bool:
        event = store.event
        if len(event.token_ids) == len(event.block_hashes) * event.block_size:
            return False
        is_placeholder = not (event.token_ids or in_own_pool(event))
        return not (is_placeholder or self._may_not_line_up(store))

    def _news(self, store: Announced) -> Iterator[Block]:
        for block in self._blocks(store):
            known = self._ledger.scope(store.pool, block.key)
            agrees = known is not None and (known is block.scope or known.agrees_with(block.scope))
            if not agrees or (
                self._must_agree(store, block) and self._ledger.contradiction(store.pool, block)
            ):
                yield block

    def _keys(self, hashes: Sequence[int | bytes]) -> list[bytes]:
        return list(map(hash_bytes, hashes))

    def _is_preferred(self, event: Stored) -> bool:
        return True

    def _must_agree(self, store: Announced, block: Block) -> bool:
        """Whether the blocks from this one on must repeat their hashes' parents and tokens."""
        return True

    def _may_not_line_up(self, store: Announced) -> bool:
        """Whether the engine sends such an event with more or fewer tokens than its blocks hold."""
        return False

    @abstractmethod
    def _blocks(self, store: Announced) -> list[Block]:
        """Each block of an event that lines up."""
