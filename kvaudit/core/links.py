"""Hashed blocks without their tokens. All evidence reaches the audit in this form."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple, Protocol

import numpy as np

from kvaudit.core.columns import Ids, KeyBytes, Mask, Words
from kvaudit.core.request import Location, Producer, Serving
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Parts, Scope


@dataclass
class Refusal:
    """Counts the requests that a scheme could not hash for one reason, and locates the first."""

    location: Location | None
    reason: str
    count: int = 0


Refusals = dict[tuple[Scheme, str | None], Refusal]
"""Keyed by scheme and missing field. The field is None if the engine would reject a value."""


@dataclass(frozen=True, repr=False)
class Links:
    """A batch of hashed requests. Each row is a block: one link in a request's hash chain."""

    scopes: list[Scope]
    scope: Ids
    """For each request, its index into `scopes`."""
    locations: list[Location | None]
    producers: list[Producer]
    servings: list[Serving]
    prompt_lengths: Ids
    """For each request, its number of tokens without the output."""
    counts: Ids
    """For each request, its number of rows."""
    content: Words
    """For each row, a hash of its whole prefix that no scheme affects. See `hasher.Contents`."""
    fingerprints: list[Words]
    """For each scheme, the fingerprint of each row's key. See `numbering.fingerprints`."""
    has_key: list[Mask]
    """For each scheme, the rows that it gives a key."""
    new_keys: KeyBytes | None
    """Each row's full key under the scheme that entries are migrated to."""
    refusals: Refusals
    pool: Links | None = None
    """Each request's first block in the prefix cache of the engine in front, if there is one."""
    lost: Sequence[tuple[int, Parts]] = ()
    """From `Hasher.stripped`: for each request, the index of its original and the parts lost."""
    unconfirmed: Mask | None = None
    """From a ledger: the requests to which the engine gave other keys than kvaudit computes."""

    def of_requests(self, chosen: Mask) -> Links:
        """The same batch with only the chosen requests."""
        rows = np.repeat(chosen, self.counts)
        return replace(
            self,
            scope=self.scope[chosen],
            locations=list(compress(self.locations, chosen)),
            producers=list(compress(self.producers, chosen)),
            servings=list(compress(self.servings, chosen)),
            prompt_lengths=self.prompt_lengths[chosen],
            counts=self.counts[chosen],
            content=self.content[rows],
            fingerprints=[each[rows] for each in self.fingerprints],
            has_key=[each[rows] for each in self.has_key],
            new_keys=None if self.new_keys is None else self.new_keys[rows],
            refusals={},
            pool=self.pool and self.pool.of_requests(chosen),
            lost=list(compress(self.lost, chosen)),
        )

    def by_request(self, rows: Ids) -> list[Ids]:
        """Splits a column that has a value for each row into one array for each request."""
        return np.split(rows, np.cumsum(self.counts)[:-1])[: len(self.counts)]


class SampledKeys(NamedTuple):
    """The keys that one scheme gives a sample."""

    keys: set[tuple[bytes, str]]
    """Pairs of a hash and its suffix."""
    refused_tokens: int
    """The total length of the requests that the scheme could not hash."""


class Sample(Protocol):
    """A small part of the evidence, on which detection tries schemes and block sizes."""

    def keys(self, schemes: Sequence[Scheme], block_size: int, depth: int) -> list[SampledKeys]:
        """For each scheme, the keys of each request's first `depth` blocks."""

    def stripped(self) -> Sample:
        """The sample's requests, once for every combination of fields that a gateway could drop."""

    def salted(self) -> Sample:
        """The sample's requests that have a salt."""
