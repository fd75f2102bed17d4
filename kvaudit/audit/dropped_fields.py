"""Finds fields that a request carried and that never reached its keys.

A gateway, a connector or one route of a server can drop a salt or an adapter. So if some stored
keys are unexplained, each request is hashed again without each combination of its fields. If that
matches an unexplained key, the request claims that whole chain of keys, for its own namespace.
A key becomes shared if a request that really had no such field claims it too. A migration carries
none of the chain, shared or not.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kvaudit.audit.blocks import Blocks, BlocksBuilder
from kvaudit.audit.exposures import Traffic
from kvaudit.core.columns import NONE, Ids, Mask, marked
from kvaudit.core.entries import StoredKeys
from kvaudit.core.findings import MAX_LOCATIONS
from kvaudit.core.links import Links
from kvaudit.core.request import Location
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Parts, Scope


@dataclass(repr=False, eq=False)
class Dropped:
    """The requests that lost the same parts of their scope."""

    matched: set[int] = field(default_factory=set)
    """The stored keys that match only without those parts."""
    requests: int = 0
    scopes: dict[Scope, None] = field(default_factory=dict)
    locations: list[Location] = field(default_factory=list)
    rows: list[Ids] = field(default_factory=list)
    """For each request, the rows of its chain without those parts."""


class WantedKeys(NamedTuple):
    """The stored keys for which a match would show a dropped field."""

    unexplained: Mask
    """A mask over the stored keys, with an extra row for NONE."""
    never_spelled: list[Parts]
    """Parts that names have a place for, but that no name contains. For these, any key counts."""


def wanted_keys(
    stored: StoredKeys,
    blocks: Blocks,
    scopes: Iterable[Scope],
    stated: Sequence[Scheme],
    never_spelled: Sequence[str],
) -> WantedKeys | None:
    """The keys to look for, or None if requests of these scopes cannot have lost a field.

    `stated` are the generations from `--from` on, if that option was given.
    """
    choices = {parts for scope in scopes for parts in scope.stripped}
    if not choices:
        return None
    older, since = np.zeros((2, stored.held), np.bool_)
    for scheme in blocks.keys:
        explained = since if scheme in stated else older
        explained |= _explained(stored, blocks, scheme)
    # An older generation that ignored salts gives the same keys as a dropped salt. If it explains
    # every key that the stated ones do, the more likely cause is that `--from` is too new.
    unexplained = ~since if (since & ~older).any() else ~(since | older)
    unspelled: list[Parts] = [(field,) for field in never_spelled if (field,) in choices]
    if not (unexplained.any() or unspelled):
        return None
    return WantedKeys(np.append(unexplained, False), unspelled)


def _explained(stored: StoredKeys, blocks: Blocks, scheme: Scheme) -> Mask:
    """The stored keys that a block claims under the scheme, if the scheme writes such names."""
    entries = stored.entries
    could_write = np.full(stored.held, any(form.allows(scheme) for form in entries.forms))
    could_write[stored.key] = False
    could_write[stored.key[entries.allowed_by(scheme)]] = True
    explained: Mask = could_write & marked(blocks.keys[scheme], blocks.key_count)[: stored.held]
    return explained


class DropFinder:
    """Finds the requests that lost a part of their scope, and adds their blocks to a builder."""

    def __init__(self, builder: BlocksBuilder) -> None:
        self._builder = builder
        self.found: dict[Parts, Dropped] = {}

    def claim(
        self, stripped: Links, wanted: WantedKeys, traffic: Traffic | None = None
    ) -> list[tuple[Location | None, Ids]]:
        """Adds the whole chain of each stripped request that matches a wanted key.

        Returns the location and the rows of each. Logged requests are added to `traffic` too.
        """
        matches = self._matches(stripped, wanted)
        links = stripped.of_requests(np.isin(np.arange(len(stripped.lost)), list(matches)))
        rows = self._builder.add(links)
        if traffic is not None:
            traffic.add(links, rows)
        chains = links.by_request(rows)
        for number, (matched, chain) in enumerate(zip(matches.values(), chains, strict=True)):
            dropped = self.found.setdefault(links.lost[number][1], Dropped())
            dropped.matched |= matched
            dropped.requests += 1
            dropped.scopes[links.scopes[links.scope[number]]] = None
            dropped.rows.append(chain)
            if (location := links.locations[number]) and len(dropped.locations) < MAX_LOCATIONS:
                dropped.locations.append(location)
        return list(zip(links.locations, chains, strict=True))

    def _matches(self, stripped: Links, wanted: WantedKeys) -> dict[int, set[int]]:
        """For each stripped request, the wanted keys that it matches.

        It is left out if the same request matches all of them with fewer parts dropped.
        """
        request = np.repeat(np.arange(len(stripped.counts)), stripped.counts)
        any_key = np.array([parts in wanted.never_spelled for _, parts in stripped.lost], np.bool_)
        hits: dict[int, set[int]] = defaultdict(set)
        for words, has_key in zip(stripped.fingerprints, stripped.has_key, strict=True):
            key = self._builder.keys.find(words)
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


def smallest_drops(found: Mapping[Parts, Dropped]) -> Iterator[tuple[Parts, Dropped]]:
    """Skips each combination of parts whose keys are all explained by dropping fewer parts."""
    for parts, dropped in found.items():
        fewer = (other.matched for each, other in found.items() if len(each) < len(parts))
        if dropped.matched.difference(*fewer):
            yield parts, dropped
