"""Picks the reader for an event file, and has the base classes of the engines' readers."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from types import MappingProxyType
from typing import ClassVar, cast

import msgspec

from kvaudit.core.errors import InputError
from kvaudit.core.records import EventStream, Releases
from kvaudit.evidence.events.framing import EventFile, Note, ReadingNotes
from kvaudit.evidence.events.history import Block, BlockHistory, RankPool, commonest, hash_bytes
from kvaudit.evidence.events.senders import Dialect, Survey
from kvaudit.evidence.events.wire import Batch, Cleared, Stored, batches, in_own_pool
from kvaudit.evidence.recording import Message
from kvaudit.files.text import TextInput

_OBJECTS_TO_TRY = 3


class StoreEvent(msgspec.Struct, gc=False):
    """A store event, and where it came from."""

    line: int
    era: tuple[int, int]
    pool: RankPool
    event: Stored
    keys: list[bytes]
    parent: bytes | None


class BatchReader(ABC):
    """Reads one engine's msgpack batches. A subclass says which blocks a store event describes."""

    engine: ClassVar[str]
    dialect: ClassVar[Dialect]
    is_tree: ClassVar[bool]
    """Whether the cache holds each block once, so that a hash stored twice is two blocks."""

    def __init__(
        self, history: BlockHistory, survey: Survey, adapter_paths: Mapping[str, str]
    ) -> None:
        self._history = history
        self._survey = survey
        self._adapter_paths = adapter_paths
        self._width = min((width for width, _ in survey.shapes), default=None)

    def read(self, batches: Iterable[Batch], senders: Mapping[str, Releases]) -> EventStream:
        fallbacks: list[StoreEvent] = []
        for batch in batches:
            fallbacks += [
                fallback for fallback in list(self._apply(batch)) if any(self._new_blocks(fallback))
            ]
        for fallback in fallbacks:
            for block in self._new_blocks(fallback):
                must_agree = self._must_agree(fallback, block)
                self._history.record(fallback.line, fallback.pool, block, must_agree=must_agree)
        sizes: Counter[int] = Counter()
        for (_, size), stores in self._survey.shapes.items():
            sizes[size] += stores
        return replace(self._history.close(senders), block_sizes=commonest(sizes))

    def _apply(self, batch: Batch) -> Iterator[StoreEvent]:
        """Yields the fallback stores, which count only for blocks that no other event describes."""
        history = self._history
        if batch.restarted:
            for pool in history.pools(batch.source):
                pool.clear()
        pool = history.pool(batch.source, batch.rank)
        for event in batch.events:
            if isinstance(event, Stored):
                if fallback := self._store(batch, pool, event):
                    yield fallback
            elif isinstance(event, Cleared):
                pool.clear()
            elif event is None:
                for each in history.pools(batch.source):
                    each.note_gap()
            elif in_own_pool(event):
                keys = self._keys(event.block_hashes)
                history.remove(batch.line, pool, event.group_idx or 0, keys)

    def _store(self, batch: Batch, pool: RankPool, event: Stored) -> StoreEvent | None:
        history, line, parent_hash = self._history, batch.line, event.parent_block_hash
        keys = self._keys(event.block_hashes)
        parent = None if parent_hash is None else self._keys([parent_hash])[0]
        store = StoreEvent(line, batch.era, pool, event, keys, parent)
        if self._has_wrong_token_count(store):
            history.note_miscount(line, keys)
        if not in_own_pool(event):
            history.remarks.count(Note.OFFLOADED, line, len(keys))
            if not event.tokens_fill_blocks or (self._width and {*map(len, keys)} != {self._width}):
                return None
            history.check_width(line, keys)
            return store
        history.check_width(line, keys)
        again = pool.store_all(event.group_idx or 0, keys)
        if not event.tokens_fill_blocks:
            history.note_undescribed(line, keys)
            return None
        if not self._is_preferred(event):
            return store
        blocks = self._blocks(store)
        first = next(blocks)
        must_agree = self._must_agree(store, first)
        history.record(
            line, pool, first, another_node=again[0] and self.is_tree, must_agree=must_agree
        )
        if len(keys) > 1 and not any(again[1:]) and self._only_tokens_follow(event):
            tokens = cast("list[int]", event.token_ids[event.block_size :])
            if history.record_chain(line, pool, first, keys[1:], tokens):
                return None
        for block, is_again in zip(blocks, again[1:], strict=True):
            is_another = is_again and self.is_tree
            history.record(line, pool, block, another_node=is_another, must_agree=must_agree)
        return None

    def _has_wrong_token_count(self, store: StoreEvent) -> bool:
        event = store.event
        if len(event.token_ids) == len(event.block_hashes) * event.block_size:
            return False
        is_placeholder = not (event.token_ids or in_own_pool(event))
        return not (is_placeholder or self._allows_token_mismatch(store))

    def _new_blocks(self, store: StoreEvent) -> Iterator[Block]:
        for block in self._blocks(store):
            known = self._history.scope(store.pool, block.key)
            agrees = known is not None and (known is block.scope or known.agrees_with(block.scope))
            if not agrees or (
                self._must_agree(store, block) and self._history.contradiction(store.pool, block)
            ):
                yield block

    def _keys(self, hashes: Sequence[int | bytes]) -> list[bytes]:
        return list(map(hash_bytes, hashes))

    def _is_preferred(self, event: Stored) -> bool:
        """Whether the event describes its blocks best. If not, it is only a fallback."""
        return True

    def _must_agree(self, store: StoreEvent, block: Block) -> bool:
        """Whether a repeated hash must have the same parent and tokens, from this block on."""
        return True

    def _allows_token_mismatch(self, store: StoreEvent) -> bool:
        """Whether the engine sends such an event with more or fewer tokens than its blocks hold."""
        return False

    @abstractmethod
    def _blocks(self, store: StoreEvent) -> Iterator[Block]:
        """The blocks of an event whose tokens fill them."""

    @abstractmethod
    def _only_tokens_follow(self, event: Stored) -> bool:
        """Whether each block after the first is just its slice of `token_ids`, in that scope."""


class JsonReader(ABC):
    """Reads one engine's JSON events."""

    first_field: ClassVar[bytes]
    """The field that each event starts with, with its quotes."""

    def __init__(self, history: BlockHistory) -> None:
        self._history = history
        self.events = 0
        """How many have been read."""

    @staticmethod
    @abstractmethod
    def is_event(payload: bytes) -> bool:
        """Whether a JSON object is one of this engine's events, even a broken one."""

    @abstractmethod
    def read(self, messages: Iterable[Message]) -> EventStream: ...


ReaderType = type[BatchReader] | type[JsonReader]


def is_event_file(path: str | Path | TextInput, readers: Sequence[ReaderType]) -> bool:
    """Looks at the content. A pipe can be read only once, so reuse one `TextInput` for it."""
    if not isinstance(path, TextInput) and os.path.isdir(path):
        return False
    file, json_readers = _open(path, readers)
    if file.is_recording or file.encoding != "json":
        return file.encoding is not None
    if first := _first_objects(file):
        return any(reader.is_event(each) for reader in json_readers for each in first)
    # The file holds only empty replies, or is cut inside its first event.
    return b"{" not in file.head or any(r.first_field in file.head for r in json_readers)


def read_events(
    path: str | Path | TextInput,
    readers: Sequence[ReaderType],
    *,
    engine: str | None = None,
    adapter_paths: Mapping[str, str] = MappingProxyType({}),
) -> EventStream:
    """If several engines can have sent the events, `engine` is preferred. It leads `senders`.

    Where a key also covers L tokens past its block (bigrams, lookahead), a record holds the tokens
    that its key adds to its parent's: a first block's record is L tokens longer than the rest.
    """
    file, json_readers = _open(path, readers)
    remarks = ReadingNotes(file.label)
    if file.encoding is None:
        raise InputError(
            f"{file.label}: not an event file: expected batches as msgpack or JSON lines, "
            "TensorRT-LLM's JSON, or a recording"
        )
    if file.encoding == "json":
        first = _first_objects(file) if len(json_readers) > 1 else []
        kind = max(json_readers, key=lambda each: any(map(each.is_event, first)))
        reader = kind(BlockHistory(remarks))
        stream = reader.read(file.messages(remarks))
        _require_events(reader.events, remarks)
        return stream

    survey = Survey(batches(file, remarks))
    _require_events(survey.events, remarks)
    by_engine = {each.engine: each for each in readers if issubclass(each, BatchReader)}
    dialects = {name: each.dialect for name, each in by_engine.items()}
    fitting = survey.senders(dialects)
    if not fitting:
        raise InputError(
            f"{file.label}: no single engine can have sent all of these events. Put each engine's "
            "events in a separate file"
        )
    order = sorted(fitting, key=lambda e: (e != engine, -dialects[e].likelihood(survey.traits)))
    # A recording may still be growing, so read no further than was surveyed.
    again = islice(batches(file, ReadingNotes(file.label)), survey.batches)
    senders = {name: fitting[name] for name in order}
    return by_engine[order[0]](BlockHistory(remarks), survey, adapter_paths).read(again, senders)


def _open(
    path: str | Path | TextInput, readers: Sequence[ReaderType]
) -> tuple[EventFile, list[type[JsonReader]]]:
    json_readers = [reader for reader in readers if issubclass(reader, JsonReader)]
    text = path if isinstance(path, TextInput) else TextInput(path)
    return EventFile(text, [reader.first_field for reader in json_readers]), json_readers


def _first_objects(file: EventFile) -> list[bytes]:
    messages = file.messages(ReadingNotes(file.label))
    return [message.payload for message in islice(messages, _OBJECTS_TO_TRY)]


def _require_events(count: int, remarks: ReadingNotes) -> None:
    if not count:
        why = "".join(f" {gap}" for gap in remarks.gaps)
        raise InputError(f"{remarks.file}: holds no KV event in a known format.{why}")
