"""Blocks without their tokens: the form in which all evidence reaches the audit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple, Protocol

import numpy as np

from kvaudit.core.columns import Ids, KeyBytes, Mask, Words
from kvaudit.core.request import Location, Producer
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Parts, Scope


@dataclass
class Refusal:
    """The requests that one scheme could not hash for one kind of reason, and the first of them."""

    location: Location | None
    reason: str
    count: int = 0


Refusals = dict[tuple[Scheme, str | None], Refusal]
"""By scheme and missing field. None stands for a value that the engine would not accept."""


@dataclass(frozen=True, repr=False)
class Links:
    """A batch of requests as columns, with one row for each block, request after request."""

    scopes: list[Scope]
    scope: Ids
    """By request: its place in `scopes`."""
    locations: list[Location | None]
    producers: list[Producer]
    counts: Ids
    """By request: how many rows it has."""
    content: Words
    """By row: a number for its whole prefix, tokens and media, whatever the scheme."""
    prints: list[Words]
    """By scheme: the fingerprint of each row's key."""
    has_key: list[Mask]
    new_keys: KeyBytes | None
    """The whole keys of the one scheme that entries will be named under."""
    refusals: Refusals
    pool: Links | None = None
    """Each request's first block in the pool of the engine in front, if there is one."""
    lost: Sequence[tuple[int, Parts]] = ()
    """If fields were left out: by request, the one that it was made from, and what it lost."""

    def of_requests(self, chosen: Mask) -> Links:
        rows = np.repeat(chosen, self.counts)
        return replace(
            self,
            scope=self.scope[chosen],
            locations=list(compress(self.locations, chosen)),
            producers=list(compress(self.producers, chosen)),
            counts=self.counts[chosen],
            content=self.content[rows],
            prints=[each[rows] for each in self.prints],
            has_key=[each[rows] for each in self.has_key],
            new_keys=None if self.new_keys is None else self.new_keys[rows],
            refusals={},
            pool=self.pool and self.pool.of_requests(chosen),
            lost=list(compress(self.lost, chosen)),
        )

    def by_request(self, rows: Ids) -> list[Ids]:
        """Splits a column over the rows into one for each request."""
        return np.split(rows, np.cumsum(self.counts)[:-1])[: len(self.counts)]


class SampledKeys(NamedTuple):
    keys: set[tuple[bytes, str]]
    """Each with its suffix."""
    refused_tokens: int
    """The length of the requests that the scheme could not hash."""


class Sample(Protocol):
    """A small part of the evidence, on which detection tries schemes and block sizes."""

    def keys(self, schemes: Sequence[Scheme], block_size: int, depth: int) -> list[SampledKeys]:
        """By scheme: the keys of each request's first `depth` blocks."""

    def stripped(self) -> Sample:
        """Its requests with every choice of their scope's parts left out."""

    def salted(self) -> Sample:
        """Its requests that have a salt."""
