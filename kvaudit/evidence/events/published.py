"""What reading vLLM's and SGLang's batches has in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, NamedTuple

from kvaudit.core.streams import EventStream, Releases
from kvaudit.evidence.events.ledger import Block, Ledger, Pool, hash_bytes
from kvaudit.evidence.events.remarks import Note
from kvaudit.evidence.events.spelling import Dialect, Survey
from kvaudit.evidence.events.wire import Batch, Cleared, Removed, Stored, in_own_pool


class Announced(NamedTuple):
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
            if batch.restarted:
                self._ledger.restart(batch.source)
            pool = self._ledger.pool(batch.source, batch.rank)
            second_best = []
            for event in batch.events:
                if isinstance(event, Cleared):
                    pool.groups.clear()
                elif isinstance(event, Removed):
                    if in_own_pool(event):
                        keys = self._keys(event.block_hashes)
                        self._ledger.remove(batch.line, pool, event.group_idx or 0, keys)
                elif spare := self._store(batch, pool, event):
                    second_best.append(spare)
            spares += filter(self._adds_a_block, second_best)
        for spare in spares:
            for block, is_opaque in self._blocks(spare):
                known = self._ledger.scope(spare.pool, block.key)
                if known is None or not known.agrees_with(block.scope):
                    self._ledger.record(spare.line, spare.pool, block)
                    self._ledger.remarks.count(Note.INEXPRESSIBLE, spare.line, is_opaque)
        return self._finish(self._ledger.close(senders))

    def _store(self, batch: Batch, pool: Pool, event: Stored) -> Announced | None:
        """Returns the event if it is of use only for blocks that no better one describes."""
        ledger, line, parent_hash = self._ledger, batch.line, event.parent_block_hash
        keys = self._keys(event.block_hashes)
        parent = None if parent_hash is None else self._keys([parent_hash])[0]
        store = Announced(line, batch.era, pool, event, keys, parent)
        if not in_own_pool(event):
            ledger.remarks.count(Note.OFFLOADED, line, len(keys))
            if not event.lines_up or (self._width and {*map(len, keys)} != {self._width}):
                return None
            ledger.check_width(line, keys)
            return store
        ledger.check_width(line, keys)
        again = [pool.store(event.group_idx or 0, key) for key in keys]
        if not event.lines_up:
            return None
        if not self._is_preferred(event):
            return store
        for (block, is_opaque), is_again in zip(self._blocks(store), again, strict=True):
            ledger.record(line, pool, block, another_node=is_again and self.is_tree)
            if is_opaque:
                ledger.remarks.count(Note.INEXPRESSIBLE, line)
        return None

    def _adds_a_block(self, store: Announced) -> bool:
        for block, _ in self._blocks(store):
            known = self._ledger.scope(store.pool, block.key)
            if known is None or not known.agrees_with(block.scope):
                return True
        return False

    def _keys(self, hashes: Sequence[int | bytes]) -> list[bytes]:
        return list(map(hash_bytes, hashes))

    def _is_preferred(self, event: Stored) -> bool:
        return True

    @abstractmethod
    def _blocks(self, store: Announced) -> list[tuple[Block, bool]]:
        """Each block of an event that lines up, and whether it hashes more than it shows."""

    @abstractmethod
    def _finish(self, stream: EventStream) -> EventStream:
        """Adds what only this engine knows."""
