"""Requests to columns. This is the costly stage; it is pure, so it runs in any process."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash

from kvaudit.audit.keys import fingerprints, suffix_marks
from kvaudit.core.columns import Ids, KeyBytes, Mask, Table, Words
from kvaudit.core.request import Location, Request
from kvaudit.core.scheme import MissingField, Scheme
from kvaudit.core.scope import Scope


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


@dataclass(frozen=True)
class Hasher:
    schemes: Sequence[Scheme]
    block_size: int
    keep: Scheme | None = None
    """The scheme whose keys are wanted whole, to name entries with."""
    secret: int = field(default_factory=lambda: int(np.random.default_rng().integers(2**63)))
    """Seeds `content`, so that no tenant can pick two prompts that look like one to the audit."""

    def __call__(self, requests: Iterable[Request]) -> Hashed:
        scopes: Table[Scope] = Table()
        refusals: Refusals = {}
        joined = [bytearray() for _ in self.schemes]
        lengths: list[list[int]] = []
        batch = list(requests)
        for request in batch:
            chains = [self._keys(scheme, request, refusals) for scheme in self.schemes]
            lengths.append([len(chain) for chain in chains])
            for scheme, chain, keys in zip(self.schemes, chains, joined, strict=True):
                keys += b"".join(chain)
                keys += bytes(scheme.key_size * (max(lengths[-1]) - len(chain)))

        scope = scopes.ids(request.scope for request in batch)
        length = np.array(lengths, np.int32).reshape(len(batch), len(self.schemes))
        counts = length.max(axis=1)
        depth = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        prints, new_keys = [], None
        for scheme, keys in zip(self.schemes, joined, strict=True):
            matrix = np.frombuffer(keys, np.uint8).reshape(-1, scheme.key_size)
            prints.append(fingerprints(matrix, scheme.key_size))
            suffixes = [_suffix(scheme, each) for each in scopes.values]
            if any(suffixes):
                prints[-1] ^= np.repeat(suffix_marks(suffixes)[scope], counts, axis=0)
            if scheme == self.keep:
                new_keys = matrix
        return Hashed(
            scopes=scopes.values,
            scope=scope,
            locations=[request.location for request in batch],
            counts=counts,
            content=self._content(batch, counts, depth),
            prints=prints,
            has_key=[depth < np.repeat(column, counts) for column in length.T],
            new_keys=new_keys,
            refusals=refusals,
        )

    def last_content(self, request: Request) -> np.uint64 | None:
        """`Hashed.content` of the request's last full block, if it has one."""
        count = len(request.tokens) // self.block_size
        content = self._content([request], np.array([count], np.int32), np.arange(count))
        return content[-1] if count else None

    def _keys(self, scheme: Scheme, request: Request, refusals: Refusals) -> list[bytes]:
        try:
            return scheme.keys(request, self.block_size)
        except ValueError as error:
            missing = error.field if isinstance(error, MissingField) else None
            refusals.setdefault((scheme, missing), Refusal(request.location, str(error))).count += 1
            return []

    def _content(self, batch: list[Request], counts: Ids, depth: np.ndarray) -> Words:
        size = self.block_size
        weights = mix(np.arange(1, size + 1, dtype=np.uint64) + np.uint64(self.secret)) | 1
        own = np.zeros(len(depth), np.uint64)
        starts = np.cumsum(counts) - counts
        for request, start, count in zip(batch, starts.tolist(), counts.tolist(), strict=True):
            blocks = own[start : start + count]
            full = min(count, len(request.tokens) // size)
            blocks[:full] = request.tokens[: full * size].reshape(full, size) @ weights
            if count > full:
                blocks[full] = self._digest(request.tokens[full * size :].tolist())
            for item in request.media:
                overlap = slice(item.offset // size, -(-(item.offset + item.length) // size))
                blocks[overlap] += self._digest((item.id, item.offset))
            for position, digest in request.digests.items():
                blocks[position // size :][:1] += self._digest((digest, position))
        own = mix(own + mix(depth.astype(np.uint64) - np.uint64(self.secret)))
        total = np.cumsum(own)
        content: Words = total - (total - own)[np.repeat(starts, counts)]
        return content

    def _digest(self, value: object) -> np.uint64:
        return np.uint64(xxhash.xxh3_64_intdigest(ascii(value).encode(), self.secret))


def mix(words: Words) -> Words:
    """SplitMix64's finaliser: every bit of a word comes to depend on every other."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def _suffix(scheme: Scheme, scope: Scope) -> str:
    try:
        return scheme.suffix(scope)
    except ValueError:
        return ""  # its keys were refused too, and that is on record
