"""The msgpack batches that engines publish, and which engine and release spells them so."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from itertools import compress, pairwise
from types import NoneType
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import astuple

from kvaudit.core.records import Releases
from kvaudit.evidence.events.framing import Container, Gap, Remarks, Sequences, Step
from kvaudit.files.errors import PARSE_ERRORS
from kvaudit.files.limits import MAX_BLOCK_SIZE, MAX_EVENTS, MAX_TOKENS
from kvaudit.schemes.table import Release

Count = Annotated[int, msgspec.Meta(ge=0)]
Hash = int | Annotated[bytes, msgspec.Meta(min_length=8)]
Digest = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-fA-F]{64}\Z")]
Text = str | None | UnsetType

_UNNUMBERED = Step()
_OWN_POOL = (UNSET, None, "GPU", "gpu")
_ARRAY_HEADS = frozenset((*range(0x90, 0xA0), 0xDC, 0xDD))


class Stored(msgspec.Struct, tag="BlockStored", gc=False):
    """A field that was not sent is UNSET. Arrays hold the fields in this order."""

    block_hashes: list[Hash]
    parent_block_hash: Hash | None
    token_ids: Annotated[list[Count | list[Count]], msgspec.Meta(max_length=MAX_TOKENS)]
    """Pairs under EAGLE. As a tuple beside a bounded integer, they crash msgspec 0.23."""
    block_size: Annotated[int, msgspec.Meta(ge=0, le=MAX_BLOCK_SIZE)]
    lora_id: int | None = None
    medium: Text = UNSET
    lora_name: Text | dict[str, Any] = UNSET
    """In SGLang's arrays this place holds a map with the salt, which is moved to `cache_salt`."""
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
    def lines_up(self) -> bool:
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
    """TensorRT-LLM puts a media input's digest among the tokens."""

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
    """The source, and its restarts and resets so far. Within an era the release cannot change."""


def in_own_pool(event: Stored | Removed) -> bool:
    return event.medium in _OWN_POOL


def batches(container: Container, remarks: Remarks) -> Iterator[Batch]:
    sequences = Sequences(remarks)
    eras: dict[int, int] = {}
    for line, (source, sequence, data) in enumerate(container.messages(remarks), 1):
        step = _UNNUMBERED if sequence is None else sequences.step(source, sequence, line)
        try:
            payload = _PAYLOAD.decode(data)
            rank, events = payload.rank, list(map(read_event, payload.events))
        except PARSE_ERRORS:
            rank, events = None, [None]
        kinds = list(map(type, events))
        remarks.count(Gap.UNFIT, line, kinds.count(NoneType))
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
            if not event.lines_up and not _has_items_for_each_hash(event):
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
        sum(tokens)  # The quickest pass that trips on a pair.
    return True


def _has_items_for_each_hash(event: Stored) -> bool:
    blocks = len(event.block_hashes)
    return not (
        (event.extra_keys and len(event.extra_keys) != blocks)
        or (event.lookahead_token_ids and len(event.lookahead_token_ids) != blocks)
    )


Traits = frozenset[str]
"""Of one store event: its fields, `_TRAITS`, and such as `map without medium`."""
Era = tuple[int, int]

_TRAITS = (
    *("array", "map", "negative", "above 2^63", "bytes", "merged", "bigrams", "digests"),
    *("adapter id", "adapter name"),
)


class Dialect(NamedTuple):
    """How one engine spells its stores."""

    releases: Mapping[str, Releases]
    """The releases that send each trait. One that is not listed says nothing."""
    never: Traits
    foreign: Traits
    """Another engine's fields. A later release may well add one."""

    def window(self, traits: Traits) -> Releases | None:
        windows = [self.releases[trait] for trait in traits if trait in self.releases]
        return None if traits & self.never else _shared(windows)


class Survey:
    """A first pass over a stream, since what an event leaves out depends on who sent it."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        self.batches = self.events = 0
        self.shapes: Counter[tuple[int, int]] = Counter()
        """How many stores in the engine's own pool have each hash width and block size."""
        self.kinds: set[str | None] = set()
        """The kinds of attention among them."""
        own: defaultdict[Era, set[tuple[object, ...]]] = defaultdict(set)
        offloaded: defaultdict[Era, set[tuple[object, ...]]] = defaultdict(set)
        for batch in batches:
            self.batches += 1
            self.events += len(batch.events) - batch.events.count(None)
            for event in batch.events:
                if isinstance(event, Stored) and event.block_hashes:
                    is_own = in_own_pool(event) and event.block_size > 0
                    (own if is_own else offloaded)[batch.era].add(_signature(event))
                    if is_own:
                        first = event.block_hashes[0]
                        width = len(first) if isinstance(first, bytes) else 8
                        self.shapes[width, event.block_size] += 1
                        self.kinds.add(event.kv_cache_spec_kind or None)
        self.eras: dict[Era, set[Traits]] = {
            era: {_traits(signature, True) for signature in own[era]}
            or {_traits(signature, False) for signature in offloaded[era]}
            for era in [*own, *offloaded]
        }
        self.traits: Traits = frozenset().union(*(t for era in self.eras.values() for t in era))

    def window(self, dialect: Dialect, era: Era) -> Releases | None:
        """None if the engine cannot have sent these events."""
        windows = [dialect.window(traits) for traits in self.eras.get(era, ())]
        possible = [window for window in windows if window is not None]
        if len(possible) < len(windows):
            return None
        return _shared(possible) or _span(possible)

    def shows(self, era: Era, trait: str) -> bool:
        return any(trait in traits for traits in self.eras[era])

    def senders(self, dialects: Mapping[str, Dialect]) -> dict[str, Releases]:
        """The engines that fit. Each window spans all eras, since an engine may be upgraded."""
        fitting = {}
        for engine, dialect in dialects.items():
            windows = [self.window(dialect, era) for era in self.eras]
            if None not in windows:
                fitting[engine] = _span([window for window in windows if window is not None])
        native = {e: w for e, w in fitting.items() if not self.traits & dialects[e].foreign}
        return native or fitting


def _signature(event: Stored) -> tuple[object, ...]:
    """All that `_traits` needs, cheap enough to take of every event."""
    hashes, is_array = event.block_hashes, isinstance(event, StoredArray)
    numbers = [value for value in hashes if isinstance(value, int)]
    return (
        is_array,
        not is_array,
        min(numbers, default=0) < 0,
        max(numbers, default=0) >= 1 << 63,
        len(numbers) < len(hashes),
        len(hashes) > 1,
        bool(event.token_ids) and isinstance(event.token_ids[0], list),
        isinstance(event, StoredWithDigests),
        event.lora_id is not None,
        isinstance(event.lora_name, str),
        *map(type, astuple(event)),
    )


def _traits(signature: tuple[object, ...], is_own: bool) -> Traits:
    traits = set(compress(_TRAITS, signature))
    form = "array" if "array" in traits else "map"
    if "adapter id" in traits and "adapter name" not in traits:
        traits.add(f"{form} with an unnamed adapter")
    for field, kind in zip(Stored.__struct_fields__, signature[len(_TRAITS) :], strict=True):
        if kind is not UnsetType:
            traits |= {field, f"{form} with {field}"}
        elif is_own:
            traits.add(f"{form} without {field}")
    return frozenset(traits)


def starts_from(window: Releases | None, release: str) -> bool:
    return bool(window and window.first and _number(window.first) >= _number(release))


def _shared(windows: list[Releases]) -> Releases | None:
    first = max(filter(None, (w.first for w in windows)), key=_number, default=None)
    before = min(filter(None, (w.before for w in windows)), key=_number, default=None)
    if first and before and _number(first) >= _number(before):
        return None
    return Releases(first, before)


def _span(windows: list[Releases]) -> Releases:
    def both(a: Releases, b: Releases) -> Releases:
        return Releases(
            a.first and b.first and min(a.first, b.first, key=_number),
            a.before and b.before and max(a.before, b.before, key=_number),
        )

    return reduce(both, windows) if windows else Releases()


def _number(release: str) -> tuple[int, int, int]:
    return Release.parse(release).number
