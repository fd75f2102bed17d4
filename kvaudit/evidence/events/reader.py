"""Reads an event file with the reader of the engine that wrote it, and those readers' bases."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from types import MappingProxyType
from typing import ClassVar

import msgspec

from kvaudit.core.errors import InputError
from kvaudit.core.records import EventStream, Releases
from kvaudit.evidence.events.framing import Container, Note, Remarks
from kvaudit.evidence.events.history import Block, Ledger, Pool, commonest, hash_bytes
from kvaudit.evidence.events.senders import Dialect, Survey
from kvaudit.evidence.events.wire import Batch, Cleared, Stored, batches, in_own_pool
from kvaudit.evidence.recording import Message
from kvaudit.files.text import TextInput

_OBJECTS_TO_TRY = 3


class Announced(msgspec.Struct, gc=False):
    """A store event, and where it came from."""

    line: int
    era: tuple[int, int]
    pool: Pool
    event: Stored
    keys: list[bytes]
    parent: bytes | None


class BatchReader(ABC):
    """Reads one engine's msgpack batches. A subclass says which blocks a store event describes."""

    engine: ClassVar[str]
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


class JsonReader(ABC):
    """Reads one engine's JSON events."""

    first_field: ClassVar[bytes]
    """The field that each event starts with, with its quotes."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.events = 0
        """How many have been read."""

    @staticmethod
    @abstractmethod
    def is_event(payload: bytes) -> bool:
        """Whether a JSON object is one of this engine's events, even a broken one."""

    @abstractmethod
    def read(self, messages: Iterable[Message]) -> EventStream: ...


ReaderType = type[BatchReader] | type[JsonReader]


def is_event_file(path: str | Path | TextInput, readers: Sequence[ReaderType] = ()) -> bool:
    """Looks at the content. A pipe can be read only once, so reuse one `TextInput` for it."""
    readers = readers or _every_reader()
    if not isinstance(path, TextInput) and os.path.isdir(path):
        return False
    container, json_readers = _open(path, readers)
    if container.is_recording or container.encoding != "json":
        return container.encoding is not None
    if first := _first_objects(container):
        return any(reader.is_event(each) for reader in json_readers for each in first)
    # The file holds only empty replies, or is cut inside its first event.
    return b"{" not in container.head or any(r.first_field in container.head for r in json_readers)


def read_events(
    path: str | Path | TextInput,
    readers: Sequence[ReaderType] = (),
    *,
    engine: str | None = None,
    adapter_paths: Mapping[str, str] = MappingProxyType({}),
) -> EventStream:
    """If several engines can have sent the events, `engine` is preferred. It leads `senders`.

    Where a key also covers L tokens past its block (bigrams, lookahead), a record holds the tokens
    that its key adds to its parent's: a first block's record is L tokens longer than the rest.
    """
    readers = readers or _every_reader()
    container, json_readers = _open(path, readers)
    remarks = Remarks(container.label)
    if container.encoding is None:
        raise InputError(
            f"{container.label}: not an event file: expected msgpack batches, TensorRT-LLM's "
            "JSON, or a recording"
        )
    if container.encoding == "json":
        first = _first_objects(container) if len(json_readers) > 1 else []
        reader = max(json_readers, key=lambda each: any(map(each.is_event, first)))(Ledger(remarks))
        stream = reader.read(container.messages(remarks))
        _require_events(reader.events, remarks)
        return stream

    survey = Survey(batches(container, remarks))
    _require_events(survey.events, remarks)
    by_engine = {each.engine: each for each in readers if issubclass(each, BatchReader)}
    dialects = {name: each.dialect for name, each in by_engine.items()}
    fitting = survey.senders(dialects)
    if not fitting:
        raise InputError(
            f"{container.label}: no one engine can have sent all of these events. Put each "
            "engine's in a file of its own"
        )
    order = sorted(fitting, key=lambda e: (e != engine, -dialects[e].likelihood(survey.traits)))
    # A recording may still be growing, so read no further than was surveyed.
    again = islice(batches(container, Remarks(container.label)), survey.batches)
    senders = {name: fitting[name] for name in order}
    return by_engine[order[0]](Ledger(remarks), survey, adapter_paths).read(again, senders)


def _every_reader() -> Sequence[ReaderType]:
    """For the callers that do not pass their readers yet."""
    from kvaudit.engines.catalog import event_readers

    return event_readers()


def _open(
    path: str | Path | TextInput, readers: Sequence[ReaderType]
) -> tuple[Container, list[type[JsonReader]]]:
    json_readers = [reader for reader in readers if issubclass(reader, JsonReader)]
    text = path if isinstance(path, TextInput) else TextInput(path)
    return Container(text, [reader.first_field for reader in json_readers]), json_readers


def _first_objects(container: Container) -> list[bytes]:
    messages = container.messages(Remarks(container.label))
    return [message.payload for message in islice(messages, _OBJECTS_TO_TRY)]


def _require_events(count: int, remarks: Remarks) -> None:
    if not count:
        why = "".join(f" {gap}" for gap in remarks.gaps)
        raise InputError(f"{remarks.file}: holds no KV event of a known form.{why}")
