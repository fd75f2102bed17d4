"""TensorRT-LLM's events: as JSON, which has no adapter, or over ZeroMQ, which has no salt."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Annotated, cast

import msgspec
import numpy as np

from kvaudit.core.records import Contradiction, EventStream, Mismatch, Records, Releases
from kvaudit.core.request import Media
from kvaudit.core.scope import ADAPTER_FIELDS, Scope
from kvaudit.evidence.events.framing import Gap, MessageNumbers
from kvaudit.evidence.events.history import (
    Block,
    BlockHistory,
    RankPool,
    commonest,
    event_scope,
    hash_bytes,
    with_mismatches,
)
from kvaudit.evidence.events.reader import BatchReader, JsonReader, StoreEvent
from kvaudit.evidence.events.senders import Dialect
from kvaudit.evidence.events.wire import Digest, Stored, StoredWithDigests
from kvaudit.evidence.recording import Message
from kvaudit.files.errors import PARSE_ERRORS

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_Hash = int | Digest

# The fields that an event can leave unknown.
_ADAPTER = frozenset(ADAPTER_FIELDS)
_SALT = frozenset({"salt"})
_ALL_BUT_THE_ID = _SALT | {"lora_name", "lora_path"}
_EVERYTHING = _SALT | _ADAPTER
_BROKEN_EVENT = re.compile(rb'\{\s*"event_id"[^,]*,\s*"data"\s*:\s*\{')
_MEDIA_DIGEST = re.compile(r"[0-9a-fA-F]{64}")


class _Token(msgspec.Struct, gc=False):
    token_id: _Count | Digest
    token_extra_id: int | None = 0


class _MediaKey(msgspec.Struct, gc=False):
    hash: str
    start_offset: _Count = 0
    """How much of the input lies before the block."""


class _Block(msgspec.Struct, gc=False):
    block_hash: _Hash
    tokens: list[_Token]
    cache_salt: str | int | None = None
    cache_level: int | None = 0
    mm_keys: list[_MediaKey] | None = None


class _Stored(msgspec.Struct, tag="stored", gc=False):
    parent_hash: _Hash | None
    blocks: list[_Block]


class _Removed(msgspec.Struct, tag="removed", gc=False):
    block_hashes: list[_Hash]


class _Created(msgspec.Struct, tag="created", gc=False):
    pass


class _Updated(msgspec.Struct, tag="updated", gc=False):
    """A move between tiers, or a new priority. The block stays."""


class _Envelope(msgspec.Struct, gc=False):
    """Decoded separately from its data, so that an event of an unknown type keeps its number."""

    event_id: _Count
    data: msgspec.Raw
    window_size: int | None = None
    hash_algo: str | None = None
    layer_group_id: int | None = None
    attention_dp_rank: int | None = None

    @property
    def from_tree(self) -> bool:
        """Whether the V2 manager sent it, even with V1's hashes."""
        return self.layer_group_id is not None or (self.hash_algo or "").startswith("v2")


_ENVELOPE = msgspec.json.Decoder(_Envelope)
_DATA = msgspec.json.Decoder(_Stored | _Removed | _Created | _Updated)


class TrtllmJsonReader(JsonReader):
    first_field = b'"event_id"'

    def __init__(self, history: BlockHistory) -> None:
        super().__init__(history)
        self._numbers = MessageNumbers(history.remarks)
        self._lower_levels: defaultdict[tuple[RankPool, object], dict[bytes, int]] = defaultdict(
            dict
        )

    @staticmethod
    def is_event(payload: bytes) -> bool:
        try:
            return bytes(_ENVELOPE.decode(payload).data).startswith(b"{")
        except PARSE_ERRORS:
            return _BROKEN_EVENT.match(payload) is not None

    def read(self, messages: Iterable[Message]) -> EventStream:
        for line, message in enumerate(messages, 1):
            try:
                self._apply(line, message.source, _ENVELOPE.decode(message.payload))
                self.events += 1
            except (*PARSE_ERRORS, OverflowError):
                self._history.remarks.count(Gap.UNPARSED, line)
                for pool in self._history.pools(message.source):
                    pool.note_gap()
        stream = self._history.close({"trtllm": Releases()})
        stream = replace(
            stream,
            key_kind="storage" if stream.live.shape[1] == 32 else "event",
            block_sizes=_block_sizes(stream.records),
        )
        return with_mismatches(stream, _wrong_lengths(stream))

    def _apply(self, line: int, source: int, event: _Envelope) -> None:
        pool = self._history.pool(source, event.attention_dp_rank)
        step = self._numbers.step(pool, event.event_id, line)
        if step.restarted:
            pool.clear()
        elif step.missed:
            pool.note_gap()
        group = event.window_size if event.layer_group_id is None else event.layer_group_id
        data = _DATA.decode(event.data)
        if isinstance(data, _Removed):
            self._history.remove(line, pool, group, list(map(_key, data.block_hashes)))
        elif isinstance(data, _Stored):
            blocks = list(_blocks(data, event.from_tree))
            self._history.check_width(line, [block.key for block in blocks])
            for raw, block in zip(data.blocks, blocks, strict=True):
                if self._is_move(pool, group, block.key, raw.cache_level or 0):
                    continue
                is_another = pool.store(group, block.key) and event.from_tree
                if block.tokens:
                    self._history.record(line, pool, block, another_node=is_another)
                else:
                    self._history.note_undescribed(line, [block.key])

    def _is_move(self, pool: RankPool, group: object, key: bytes, level: int) -> bool:
        """Whether a live block is announced again, in another tier than the last time."""
        levels = self._lower_levels[pool, group]
        before = levels.pop(key, 0)
        if level:
            levels[key] = level
        return level != before and key in pool.groups[group]


def _block_sizes(records: Records) -> tuple[int, ...]:
    """No event states the block size, but only a full block has children."""
    lengths = np.diff(records.bounds)
    of_parents = lengths[records.parent[records.parent >= 0]]
    return commonest(Counter(lengths[np.isin(lengths, of_parents)].tolist()))


def _wrong_lengths(stream: EventStream) -> list[Mismatch]:
    """Blocks that are too long, and short ones that are not the last of their chain."""
    records, size = stream.records, stream.block_size
    if size is None:
        return []
    lengths, lines = np.diff(records.bounds), records.line.tolist()
    places = [(row, lines[row]) for row in np.flatnonzero(lengths > size).tolist()]
    children = np.flatnonzero((records.parent >= 0) & (lengths[records.parent.clip(0)] < size))
    for child, row in zip(children.tolist(), records.parent[children].tolist(), strict=True):
        places.append((row, max(lines[row], lines[child])))
    kind = Contradiction.TOKEN_COUNT
    return [Mismatch(kind, line, (records.keys[row].tobytes(),)) for row, line in places]


def _key(value: int | str) -> bytes:
    return hash_bytes(bytes.fromhex(value) if isinstance(value, str) else value)


def _blocks(data: _Stored, from_tree: bool) -> Iterator[Block]:
    parent = None if data.parent_hash is None else _key(data.parent_hash)
    for index, raw in enumerate(data.blocks):
        key, salt = _key(raw.block_hash), raw.cache_salt
        scope = (
            event_scope(_ADAPTER, salt=salt) if isinstance(salt, str) else event_scope(_EVERYTHING)
        )
        tokens, digests = split_digests([token.token_id for token in raw.tokens])
        hides_more = any(token.token_extra_id for token in raw.tokens)
        media: tuple[Media, ...] = ()
        if raw.mm_keys and not from_tree:
            media = tuple(_media(raw, data.blocks[index + 1 : index + 2]))
            hides_more |= len(media) < len(raw.mm_keys)
        yield Block(key, parent, tokens, scope, media, digests, hides_more)
        parent = key


def split_digests(slots: Sequence[int | str]) -> tuple[list[int], dict[int, bytes] | None]:
    """The tokens with 0 for each of TensorRT-LLM's hex digests, and the digests by position."""
    if str not in set(map(type, slots)):
        return cast("list[int]", slots), None
    digests = {at: bytes.fromhex(slot) for at, slot in enumerate(slots) if isinstance(slot, str)}
    return [0 if isinstance(slot, str) else slot for slot in slots], digests


def _media(block: _Block, following: list[_Block]) -> Iterator[Media]:
    """V1's media. Only the next block shows where in this one an input starts."""
    size = len(block.tokens)
    running_on = {key.hash: key.start_offset for b in following for key in b.mm_keys or ()}
    for key in block.mm_keys or ():
        if _MEDIA_DIGEST.fullmatch(key.hash):
            inside = running_on.get(key.hash, 0)
            offset = -key.start_offset or (size - inside if 0 < inside <= size else 0)
            yield Media(key.hash.lower(), offset, size - offset)


class TrtllmZmqReader(BatchReader):
    engine = "trtllm"
    is_tree = True
    dialect = Dialect(
        releases={},
        never=frozenset(
            {"array", "above 2^63", "bytes", "bigrams", "adapter name", "map without lora_name"}
        ),
        foreign=frozenset(
            {"extra_keys", "lookahead_token_ids", "session_id", "ownership"}
            | {"cache_salt", "request_cache_salt", "mm_routing_spans"}
        ),
        typical=(frozenset({"negative", "map with lora_name"}),),
    )

    def _allows_token_mismatch(self, store: StoreEvent) -> bool:
        """A recurrent state's checkpoint has its block's hash and no tokens."""
        return store.event.kv_cache_spec_kind == "mamba" and not store.event.token_ids

    def _blocks(self, store: StoreEvent) -> Iterator[Block]:
        parent, size, scope = store.parent, store.event.block_size, self._scope(store)
        slots = cast("list[int | str]", store.event.token_ids)
        for index, key in enumerate(store.keys):
            tokens, digests = split_digests(slots[index * size : (index + 1) * size])
            yield Block(key, parent, tokens, scope, (), digests)
            parent = key

    def _only_tokens_follow(self, event: Stored) -> bool:
        return not isinstance(event, StoredWithDigests)

    def _scope(self, store: StoreEvent) -> Scope:
        if store.event.lora_id is not None:
            return event_scope(_ALL_BUT_THE_ID, lora_id=store.event.lora_id)
        # An early build sends no id at all, so nil means the base model only beside an id.
        return event_scope(_SALT if self._survey.shows(store.era, "adapter id") else _EVERYTHING)
