"""Decodes the msgpack batches of the KV event protocol that several engines share.

A batch does not name its sender, so `Stored` has every field that any engine sends. An engine's
`Dialect` says which of them it sends, and its reader says what they mean.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from types import NoneType
from typing import Annotated, Any

import msgspec
from msgspec import UNSET, UnsetType

from kvaudit.evidence.events.framing import Continuity, EventFile, Gap, MessageNumbers, ReadingNotes
from kvaudit.files.errors import PARSE_ERRORS
from kvaudit.files.limits import MAX_BLOCK_SIZE, MAX_EVENTS, MAX_TOKENS

Count = Annotated[int, msgspec.Meta(ge=0)]
Hash = int | Annotated[bytes, msgspec.Meta(min_length=8)]
Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-fA-F]{64}\Z")]
Text = str | None | UnsetType

_UNNUMBERED = Continuity()
_OWN_POOL = (UNSET, None, "GPU", "gpu")
_ARRAY_HEADS = frozenset((*range(0x90, 0xA0), 0xDC, 0xDD))


class Stored(msgspec.Struct, tag="BlockStored", gc=False):
    """A field that was not sent is UNSET. Arrays hold the fields in this order."""

    block_hashes: list[Hash]
    parent_block_hash: Hash | None
    token_ids: Annotated[list[Count | list[Count]], msgspec.Meta(max_length=MAX_TOKENS)]
    """Pairs of tokens under EAGLE. They are lists because tuples here crash msgspec 0.23."""
    block_size: Annotated[int, msgspec.Meta(ge=0, le=MAX_BLOCK_SIZE)]
    lora_id: int | None = None
    medium: Text = UNSET
    lora_name: Text | dict[str, Any] = UNSET
    """Some arrays have a map with the salt here. `read_event` moves that to `cache_salt`."""
    extra_keys: list[list[Any] | None] | UnsetType | None = UNSET
    group_idx: int | UnsetType | None = UNSET
    kv_cache_spec_kind: Text = UNSET
    kv_cache_spec_sliding_window: Any = UNSET
    locality: Any = UNSET
    ownership: Any = UNSET
    session_id: Any = UNSET
    lookahead_token_ids: list[list[Count]] | UnsetType | None = UNSET
    cache_salt: Text = UNSET
    request_cache_salt: Any = UNSET
    mm_routing_spans: Any = UNSET
    mm_keys: Any = UNSET

    def __repr__(self) -> str:
        return f"Stored({len(self.block_hashes)} blocks)"

    @property
    def tokens_fill_blocks(self) -> bool:
        """Whether each hash has a block of tokens. Placeholders and skipped blocks break that."""
        return 0 < len(self.token_ids) == len(self.block_hashes) * self.block_size


class Removed(msgspec.Struct, tag="BlockRemoved", gc=False):
    block_hashes: list[Hash]
    medium: Text = UNSET
    group_idx: int | UnsetType | None = UNSET


class Cleared(msgspec.Struct, tag="AllBlocksCleared", gc=False):
    pass


class StoredArray(Stored, tag="BlockStored", array_like=True):
    pass


class StoredWithDigests(Stored, tag="BlockStored"):
    """An event that has the digests of media inputs among its tokens."""

    token_ids: Annotated[list[Count | Digest], msgspec.Meta(max_length=MAX_TOKENS)]  # type: ignore[assignment]


class _RemovedArray(Removed, tag="BlockRemoved", array_like=True):
    pass


class _ClearedArray(Cleared, tag="AllBlocksCleared", array_like=True):
    pass


class _Payload(msgspec.Struct, array_like=True, gc=False):
    time: float
    events: Annotated[list[msgspec.Raw], msgspec.Meta(max_length=MAX_EVENTS)]
    rank: int | None = None


Event = Stored | Removed | Cleared

_PAYLOAD = msgspec.msgpack.Decoder(_Payload)
_MAP = msgspec.msgpack.Decoder(Event)
_ARRAY = msgspec.msgpack.Decoder(StoredArray | _RemovedArray | _ClearedArray)
_WITH_DIGESTS = msgspec.msgpack.Decoder(StoredWithDigests)


class Batch(msgspec.Struct, gc=False):
    line: int
    source: int
    rank: int | None
    events: list[Event | None]
    """None stands where events were lost, or one could not be read."""
    restarted: bool
    era: tuple[int, int]
    """The source, and its count of restarts and resets. One era is one engine release."""


def in_own_pool(event: Stored | Removed) -> bool:
    """Whether the event is about the engine's own memory, and not about an offload tier."""
    return event.medium in _OWN_POOL


def batches(file: EventFile, remarks: ReadingNotes) -> Iterator[Batch]:
    numbers = MessageNumbers(remarks)
    eras: dict[int, int] = {}
    for line, (source, sequence, data) in enumerate(file.messages(remarks), 1):
        step = _UNNUMBERED if sequence is None else numbers.step(source, sequence, line)
        try:
            payload = _PAYLOAD.decode(data)
            rank, events = payload.rank, list(map(read_event, payload.events))
        except PARSE_ERRORS:
            rank, events = None, [None]
        kinds = list(map(type, events))
        remarks.count(Gap.UNPARSED, line, kinds.count(NoneType))
        if step.missed:
            events.insert(0, None)
        is_new_era = step.restarted or Cleared in kinds or _ClearedArray in kinds
        eras[source] = eras.get(source, 0) + is_new_era
        yield Batch(line, source, rank, events, step.restarted, (source, eras[source]))


def read_event(raw: msgspec.Raw | bytes) -> Event | None:
    try:
        event = _decode(raw)
        if isinstance(event, Stored):
            if isinstance(event.lora_name, dict):
                event.cache_salt = msgspec.convert(event.lora_name.get("cache_salt"), str | None)
                event.lora_name = UNSET
            if not event.tokens_fill_blocks and not _has_items_for_each_hash(event):
                event.extra_keys = None  # The token count is the fault to report.
            elif not (_has_one_kind_of_token(event) and _has_items_for_each_hash(event)):
                return None
    except (*PARSE_ERRORS, TypeError):
        return None
    return event


def _decode(raw: msgspec.Raw | bytes) -> Event:
    try:
        event: Event = (_ARRAY if memoryview(raw)[0] in _ARRAY_HEADS else _MAP).decode(raw)
    except msgspec.ValidationError:
        event = _WITH_DIGESTS.decode(raw)
    return event


def _has_one_kind_of_token(event: Stored) -> bool:
    """Tokens are all pairs or all single."""
    tokens: list[Any] = event.token_ids
    if tokens and isinstance(tokens[0], list):
        pairs = all(len(token) == 2 for token in tokens)
        return pairs and all(a[1] == b[0] for a, b in pairwise(tokens))
    if not isinstance(event, StoredWithDigests):
        sum(tokens)  # The fastest way to raise TypeError if one of them is a pair.
    return True


def _has_items_for_each_hash(event: Stored) -> bool:
    blocks = len(event.block_hashes)
    return not (
        (event.extra_keys and len(event.extra_keys) != blocks)
        or (event.lookahead_token_ids and len(event.lookahead_token_ids) != blocks)
    )
