"""Finds fields that a request carried and that never reached its keys.

A gateway, a connector or one route of a server can lose a salt. The stored keys then match the
request only when that field is left out.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

from kvaudit.audit.blocks import Blocks, BlocksBuilder
from kvaudit.audit.hashing import Hasher
from kvaudit.audit.keys import marked
from kvaudit.core.columns import NONE, Ids, Mask, Words
from kvaudit.core.entries import Entries
from kvaudit.core.request import Location, Request
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import ADAPTER_FIELDS, SECRET_FIELDS, Scope

Parts = tuple[str, ...]
"""What a request lost: some of `adapter`, `salt`, `extra_key` and `tags`."""

_FIELDS_OF = {"adapter": ADAPTER_FIELDS} | {name: (name,) for name in SECRET_FIELDS}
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


@dataclass(frozen=True, repr=False, eq=False)
class Stripped:
    """The keys of a batch of requests, each with every choice of its parts left out."""

    choices: list[tuple[int, Parts]]
    """A request's place in the batch, and what was left out. Fewer parts come first."""
    choice: Ids
    """By key."""
    prints: Words


class Wanted(NamedTuple):
    """The stored keys that would show a dropped field. Masks have a spare last row."""

    unexplained: Mask
    never_spelled: list[Parts]
    """Parts that names would spell and that none does. For these, every stored key counts."""


@dataclass(frozen=True, repr=False, eq=False)
class StoredKeys:
    entries: Entries
    key: Ids
    """By entry."""
    count: int
    """The keys that the target is known to have held are the first so many."""
    never_spelled: Sequence[str]

    def wanted(
        self, blocks: Blocks, scopes: Sequence[Scope], stated: Sequence[Scheme]
    ) -> Wanted | None:
        """None if there is nothing that requests of these scopes could have lost.

        `stated` are the generations from `--from` on, if that was given.
        """
        choices = {parts for scope in scopes for parts in _choices(scope)}
        if not choices:
            return None
        older, since = np.zeros((2, self.count), np.bool_)
        for scheme in blocks.keys:
            explained = since if scheme in stated else older
            explained |= self._explained(blocks, scheme)
        # A generation without salts has the keys of a dropped salt. If it explains all that the
        # stated one does, the likelier cause is that `--from` is too new.
        unexplained = ~since if (since & ~older).any() else ~(since | older)
        never_spelled: list[Parts] = [(f,) for f in self.never_spelled if (f,) in choices]
        if not (unexplained.any() or never_spelled):
            return None
        return Wanted(np.append(unexplained, False), never_spelled)

    def _explained(self, blocks: Blocks, scheme: Scheme) -> Mask:
        """A generation that writes other names explains nothing here, even with equal keys."""
        could_write = np.full(self.count, any(form.allows(scheme) for form in self.entries.forms))
        could_write[self.key] = False
        could_write[self.key[self.entries.allowed_by(scheme)]] = True
        explained: Mask = could_write & marked(blocks.keys[scheme], blocks.key_count)[: self.count]
        return explained


def stripped_requests(requests: Sequence[Request]) -> list[Request]:
    return [_strip(request, parts) for request in requests for parts in _choices(request.scope)]


def hash_stripped(hasher: Hasher, requests: Sequence[Request]) -> Stripped:
    """This is the costly step. It is pure, so it runs in any process."""
    choices = [(n, parts) for n, each in enumerate(requests) for parts in _choices(each.scope)]
    hashed = Hasher(hasher.schemes, hasher.block_size)(stripped_requests(requests))
    choice = np.repeat(np.arange(len(choices), dtype=np.int32), hashed.counts)
    return Stripped(
        choices,
        np.concatenate([choice[has_key] for has_key in hashed.has_key]),
        np.concatenate([p[has] for p, has in zip(hashed.prints, hashed.has_key, strict=True)]),
    )


class DropFinder:
    """Adds to a builder the claims of the requests that lost a part of their scope."""

    def __init__(self, builder: BlocksBuilder) -> None:
        self._builder = builder
        self.found: dict[Parts, Dropped] = {}

    def matches(self, stripped: Stripped, wanted: Wanted) -> list[tuple[int, Parts, set[int]]]:
        """The choices that explain a key which no smaller choice of the same request does."""
        key = self._builder.keys.find(stripped.prints)
        key[key >= len(wanted.unexplained) - 1] = NONE
        any_key = np.array([each in wanted.never_spelled for _, each in stripped.choices], np.bool_)
        is_match = wanted.unexplained[key] | (any_key[stripped.choice] & (key != NONE))
        order = np.flatnonzero(is_match)[np.argsort(stripped.choice[is_match], kind="stable")]
        choices, starts = np.unique(stripped.choice[order], return_index=True)
        matches, explained = [], dict[int, set[int]]()
        for choice, matched in zip(choices, np.split(key[order], starts[1:]), strict=False):
            (number, parts), keys = stripped.choices[choice], set(matched.tolist())
            if not keys <= explained.setdefault(number, set()):
                explained[number] |= keys
                matches.append((number, parts, keys))
        return matches

    def claim(self, requests: Sequence[Request], matches: list[tuple[int, Parts, set[int]]]) -> Ids:
        """Each matching request claims its whole chain without the parts. Returns the rows."""
        lost = (_strip(requests[number], parts) for number, parts, _ in matches)
        hashed = self._builder.hasher(lost, [requests[number].scope for number, _, _ in matches])
        rows = self._builder.add(replace(hashed, refusals={}))
        chains = np.split(rows, np.cumsum(hashed.counts)[:-1])
        for (number, parts, keys), chain in zip(matches, chains, strict=False):
            request, dropped = requests[number], self.found.setdefault(parts, Dropped())
            dropped.matched |= keys
            dropped.requests += 1
            dropped.scopes[request.scope] = None
            dropped.rows.append(chain)
            if request.location and len(dropped.locations) < _LOCATIONS_KEPT:
                dropped.locations.append(request.location)
        return rows


def simplest(found: Mapping[Parts, Dropped]) -> Iterator[tuple[Parts, Dropped]]:
    """Those that explain a key which fewer lost parts do not."""
    for parts, dropped in found.items():
        fewer = (other.matched for each, other in found.items() if len(each) < len(parts))
        if dropped.matched.difference(*fewer):
            yield parts, dropped


@lru_cache(maxsize=1 << 16)
def _choices(scope: Scope) -> list[Parts]:
    parts = [part for part in _FIELDS_OF if getattr(scope.namespace, part) is not None]
    return [each for count in range(len(parts)) for each in combinations(parts, count + 1)]


def _strip(request: Request, parts: Parts) -> Request:
    names = (name for part in parts for name in _FIELDS_OF[part])
    return replace(request, scope=request.scope.without(*names))
