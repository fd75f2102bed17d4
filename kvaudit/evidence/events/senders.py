"""Tells which engine and release sent a stream, from how its events are spelled."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import reduce
from itertools import compress
from typing import NamedTuple

from msgspec import UnsetType
from msgspec.structs import astuple

from kvaudit.core.records import Releases
from kvaudit.evidence.events.wire import Batch, Stored, StoredArray, StoredWithDigests, in_own_pool
from kvaudit.schemes.spec import Release

Traits = frozenset[str]
"""How a store event is spelled: its fields, `_TRAITS`, and terms like `map without medium`."""
Era = tuple[int, int]

_TRAITS = (
    *("array", "map", "negative", "above 2^63", "bytes", "merged", "bigrams", "digests"),
    *("adapter id", "adapter name"),
)


class Dialect(NamedTuple):
    """How one engine spells its store events."""

    releases: Mapping[str, Releases]
    """The releases that send each trait. An unlisted trait fits every release."""
    never: Traits
    """Traits that rule this engine out."""
    foreign: Traits
    """Other engines' fields. They count only if another engine fits: a release may add one."""
    typical: tuple[Traits, ...] = ()
    """Sets of traits that make it the likeliest of the engines that fit. A larger set wins."""

    def likelihood(self, traits: Traits) -> int:
        return max((len(each) for each in self.typical if each <= traits), default=0)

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
        """The releases that can have sent the era's events. None if the engine cannot have."""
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
    """All that `_traits` needs, in a form that is cheap to compute for every event."""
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
