"""Finds fields that a request carried and that never reached its keys.

A gateway, a connector or one route of a server can lose a salt. The stored keys then match the
request only when that field is left out.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kvaudit.audit.blocks import Blocks, BlocksBuilder
from kvaudit.core.columns import NONE, Ids, Mask, marked
from kvaudit.core.entries import StoredKeys
from kvaudit.core.links import Links
from kvaudit.core.request import Location
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Parts, Scope

_LOCATIONS_KEPT = 200


@dataclass(repr=False, eq=False)
class Dropped:
    """The requests that lost the same parts."""

    matched: set[int] = field(default_factory=set)
    """The stored keys that show it."""
    requests: int = 0
    scopes: dict[Scope, None] = field(default_factory=dict)
    locations: list[Location] = field(default_factory=list)
    rows: list[Ids] = field(default_factory=list)
    """The blocks that those requests claim without the parts."""


class Wanted(NamedTuple):
    """The stored keys that would show a dropped field. Masks have a spare last row."""

    unexplained: Mask
    never_spelled: list[Parts]
    """Parts that names would spell and that none does. For these, every stored key counts."""


def wanted_keys(
    stored: StoredKeys,
    blocks: Blocks,
    scopes: Iterable[Scope],
    stated: Sequence[Scheme],
    never_spelled: Sequence[str],
) -> Wanted | None:
    """None if requests of these scopes cannot have lost anything.

    `stated` are the generations from `--from` on, if that was given.
    """
    choices = {parts for scope in scopes for parts in scope.stripped}
    if not choices:
        return None
    older, since = np.zeros((2, stored.held), np.bool_)
    for scheme in blocks.keys:
        explained = since if scheme in stated else older
        explained |= _explained(stored, blocks, scheme)
    # A generation without salts has the keys of a dropped salt. If it explains all that the
    # stated one does, the likelier cause is that `--from` is too new.
    unexplained = ~since if (since & ~older).any() else ~(since | older)
    unspelled: list[Parts] = [(field,) for field in never_spelled if (field,) in choices]
    if not (unexplained.any() or unspelled):
        return None
    return Wanted(np.append(unexplained, False), unspelled)


def _explained(stored: StoredKeys, blocks: Blocks, scheme: Scheme) -> Mask:
    """A generation that writes other names explains nothing here, even with equal keys."""
    entries = stored.entries
    could_write = np.full(stored.held, any(form.allows(scheme) for form in entries.forms))
    could_write[stored.key] = False
    could_write[stored.key[entries.allowed_by(scheme)]] = True
    explained: Mask = could_write & marked(blocks.keys[scheme], blocks.key_count)[: stored.held]
    return explained


class DropFinder:
    """Adds to a builder the claims of the requests that lost a part of their scope."""

    def __init__(self, builder: BlocksBuilder) -> None:
        self._builder = builder
        self.found: dict[Parts, Dropped] = {}

    def claim(self, stripped: Links, wanted: Wanted) -> list[tuple[Location | None, Ids]]:
        """Each request that matches a wanted key claims its whole chain. Returns those chains."""
        matches = self._matches(stripped, wanted)
        links = stripped.of_requests(np.isin(np.arange(len(stripped.lost)), list(matches)))
        chains = links.by_request(self._builder.add(links))
        for number, (matched, chain) in enumerate(zip(matches.values(), chains, strict=True)):
            dropped = self.found.setdefault(links.lost[number][1], Dropped())
            dropped.matched |= matched
            dropped.requests += 1
            dropped.scopes[links.scopes[links.scope[number]]] = None
            dropped.rows.append(chain)
            if (location := links.locations[number]) and len(dropped.locations) < _LOCATIONS_KEPT:
                dropped.locations.append(location)
        return list(zip(links.locations, chains, strict=True))

    def _matches(self, stripped: Links, wanted: Wanted) -> dict[int, set[int]]:
        """The stripped requests that explain a key which fewer lost parts do not, with the keys."""
        request = np.repeat(np.arange(len(stripped.counts)), stripped.counts)
        any_key = np.array([parts in wanted.never_spelled for _, parts in stripped.lost], np.bool_)
        hits: dict[int, set[int]] = defaultdict(set)
        for prints, has_key in zip(stripped.prints, stripped.has_key, strict=True):
            key = self._builder.keys.find(prints)
            key[~has_key | (key >= len(wanted.unexplained) - 1)] = NONE
            is_match = wanted.unexplained[key] | (any_key[request] & (key != NONE))
            for number, each in zip(
                request[is_match].tolist(), key[is_match].tolist(), strict=True
            ):
                hits[number].add(each)
        matches, explained = {}, defaultdict[int, set[int]](set)
        for number in sorted(hits):
            source, _ = stripped.lost[number]
            if not hits[number] <= explained[source]:
                explained[source] |= hits[number]
                matches[number] = hits[number]
        return matches


def simplest(found: Mapping[Parts, Dropped]) -> Iterator[tuple[Parts, Dropped]]:
    """Those that explain a key which fewer lost parts do not."""
    for parts, dropped in found.items():
        fewer = (other.matched for each, other in found.items() if len(each) < len(parts))
        if dropped.matched.difference(*fewer):
            yield parts, dropped
