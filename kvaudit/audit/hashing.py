"""Requests to columns. This is the costly stage; it is pure, so it runs in any process."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kvaudit.audit.keys import Contents, depths, suffix_marks
from kvaudit.core.columns import Ids, KeyBytes, Mask, Table, Words
from kvaudit.core.numbering import fingerprints
from kvaudit.core.request import Location, Producer, Request, common_length
from kvaudit.core.scheme import MissingField, Scheme
from kvaudit.core.scope import Scope

_WORTH_REUSING = 8
"""Blocks."""


class Chains(NamedTuple):
    request: Request
    keys: list[bytes]
    """By scheme: its keys end to end."""


def shared_blocks(earlier: Chains | None, request: Request, block_size: int) -> int:
    """How many leading blocks the request can take over from an earlier one of its scope."""
    if earlier is None or any(each.media or each.digests for each in (earlier.request, request)):
        return 0
    count = common_length(request.tokens, earlier.request.tokens) // block_size
    return count if count >= _WORTH_REUSING else 0


def chain(scheme: Scheme, request: Request, block_size: int, known: bytes) -> bytes:
    """The request's keys end to end, given the first of them."""
    if not (known and scheme.resumable) or scheme.reach:
        return b"".join(scheme.keys(request, block_size))
    rest = Request(request.tokens[len(known) // scheme.key_size * block_size :], request.scope)
    return known + b"".join(scheme.keys(rest, block_size, known[-scheme.key_size :]))


@dataclass
class Refusal:
    """The requests that one scheme could not hash for one kind of reason, and the first of them."""

    location: Location | None
    reason: str
    count: int = 0


Refusals = dict[tuple[Scheme, str | None], Refusal]
"""By scheme and missing field. None stands for a value that the engine would not accept."""


@dataclass(frozen=True, repr=False)
class Hashed:
    """Some requests without their tokens: one row a block, request after request."""

    scopes: list[Scope]
    scope: Ids
    """By request."""
    locations: list[Location | None]
    counts: Ids
    """By request: its rows."""
    content: Words
    """Stands for the row's whole prefix, tokens and media, whatever the scheme."""
    prints: list[Words]
    """By scheme: the fingerprint of each row's key."""
    has_key: list[Mask]
    new_keys: KeyBytes | None
    refusals: Refusals
    producers: list[Producer]
    """By request."""
    pool: Hashed | None = None
    """Each request's first block in the pool of the engine in front, if there is one."""


class Hasher:
    def __init__(
        self,
        schemes: Sequence[Scheme],
        block_size: int,
        keep: Scheme | None = None,
        pool: Hasher | None = None,
    ) -> None:
        self.schemes, self.block_size = schemes, block_size
        self.keep = keep
        """The scheme whose keys are wanted whole, to name entries with."""
        self.pool = pool
        """Hashes as the engine in front of the store does."""
        self.contents = Contents(block_size)

    def __call__(
        self, requests: Iterable[Request], senders: Sequence[Scope] | None = None
    ) -> Hashed:
        """With `senders`, each request's keys are claimed for that scope in place of its own."""
        batch = list(requests)
        hashed = self._hash(batch)
        if senders is not None:
            scopes: Table[Scope] = Table()
            hashed = replace(hashed, scope=scopes.ids(senders), scopes=scopes.values)
        if self.pool is None:
            return hashed
        heads = (request.head(self.pool.block_size) for request in batch)
        seen = [replace(head, scope=_seen_by_engine(head.scope)) for head in heads]
        return replace(hashed, pool=self.pool(seen, senders and [*map(_seen_by_engine, senders)]))

    def _hash(self, batch: list[Request]) -> Hashed:
        scopes: Table[Scope] = Table()
        refusals: Refusals = {}
        scope = scopes.ids(request.scope for request in batch)
        last: dict[int, Chains] = {}
        chains: list[list[bytes]] = []
        for request, number in zip(batch, scope.tolist(), strict=True):
            last[number] = self._chains(request, last.get(number), refusals)
            chains.append(last[number].keys)

        sizes = np.array([scheme.key_size for scheme in self.schemes], np.int32)
        length = np.array([list(map(len, each)) for each in chains], np.int32).reshape(
            -1, len(sizes)
        )
        length //= sizes
        counts = length.max(axis=1)
        prints, new_keys = [], None
        for column, scheme in enumerate(self.schemes):
            widths = (counts * scheme.key_size).tolist()
            keys = b"".join(c[column].ljust(w, b"\0") for c, w in zip(chains, widths, strict=True))
            matrix = np.frombuffer(keys, np.uint8).reshape(-1, scheme.key_size)
            prints.append(fingerprints(matrix, scheme.key_size))
            suffixes = [_suffix(scheme, each) for each in scopes.values]
            if any(suffixes):
                prints[-1] ^= np.repeat(suffix_marks(suffixes)[scope], counts, axis=0)
            if scheme == self.keep:
                new_keys = matrix
        depth = depths(counts)
        return Hashed(
            scopes=scopes.values,
            scope=scope,
            locations=[request.location for request in batch],
            counts=counts,
            content=self.contents(batch, counts),
            prints=prints,
            has_key=[depth < np.repeat(column, counts) for column in length.T],
            new_keys=new_keys,
            refusals=refusals,
            producers=[request.producer for request in batch],
        )

    def _chains(self, request: Request, earlier: Chains | None, refusals: Refusals) -> Chains:
        shared, keys = shared_blocks(earlier, request, self.block_size), []
        for column, scheme in enumerate(self.schemes):
            known = earlier.keys[column][: shared * scheme.key_size] if earlier else b""
            try:
                keys.append(chain(scheme, request, self.block_size, known))
            except ValueError as error:
                missing = error.field if isinstance(error, MissingField) else None
                first = Refusal(request.location, str(error))
                refusals.setdefault((scheme, missing), first).count += 1
                keys.append(b"")
        return Chains(request, keys)


def _suffix(scheme: Scheme, scope: Scope) -> str:
    try:
        return scheme.suffix(scope)
    except ValueError:
        return ""  # its keys were refused too, and that is on record


def _seen_by_engine(scope: Scope) -> Scope:
    """Tags go to the store alone."""
    return scope.without("tags")
