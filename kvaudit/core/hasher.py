"""Hashes batches of requests into `Links`.

This is the slowest step of an audit. It has no side effects, so worker processes can run it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import xxhash

from kvaudit.core.columns import Ids, Table, Words
from kvaudit.core.links import Links, Refusal, Refusals, SampledKeys
from kvaudit.core.numbering import fingerprints, suffix_marks
from kvaudit.core.request import Request, common_length
from kvaudit.core.scheme import MissingField, Scheme
from kvaudit.core.scope import Scope

_MIN_REUSED_BLOCKS = 8
"""Most requests share a prefix with the previous one of their scope. If that prefix has at least
this many blocks, its keys are reused instead of computed again.
"""


class Hasher:
    """Computes each request's keys under all of `schemes`."""

    def __init__(
        self,
        schemes: Sequence[Scheme],
        block_size: int,
        keep: Scheme | None = None,
        pool: Hasher | None = None,
        contents: Contents | None = None,
    ) -> None:
        self.schemes, self.block_size = schemes, block_size
        self.keep = keep
        """The scheme whose full keys are kept, to give migrated entries their new names."""
        self.pool = pool
        """The hasher for the prefix cache of the engine in front of the store, if there is one."""
        self.contents = contents or Contents(block_size)

    def __call__(self, requests: Iterable[Request]) -> Links:
        batch = list(requests)
        return self._links(batch, [request.scope for request in batch])

    def stripped(self, requests: Sequence[Request]) -> Links:
        """Hashes each request once for every combination of fields that a gateway could drop."""
        lost = [(n, parts) for n, each in enumerate(requests) for parts in each.scope.stripped]
        senders = [requests[number].scope for number, _ in lost]
        return replace(self._links(_stripped(requests), senders), lost=lost)

    def _links(self, batch: list[Request], senders: list[Scope]) -> Links:
        """The blocks belong to `senders`, the original scopes, even if `batch` lacks fields."""
        scopes: Table[Scope] = Table()
        links = replace(self._hash(batch), scope=scopes.ids(senders), scopes=scopes.values)
        if self.pool is None:
            return links
        # Only the store gets a request's tags. The engine in front never sees them.
        heads = (request.head(self.pool.block_size) for request in batch)
        seen = [replace(head, scope=head.scope.without("tags")) for head in heads]
        pool = self.pool._links(seen, [scope.without("tags") for scope in senders])
        return replace(links, pool=pool)

    def _hash(self, batch: list[Request]) -> Links:
        refusals: Refusals = {}
        last: dict[Scope, _Chains] = {}
        chains: list[list[bytes]] = []
        for request in batch:
            last[request.scope] = found = self._chains(request, last.get(request.scope), refusals)
            chains.append(found.keys)
        return self.linked(batch, chains, refusals, partial(self.contents, batch))

    def linked(
        self,
        batch: list[Request],
        chains: list[list[bytes]],
        refusals: Refusals,
        content: Callable[[Ids], Words],
    ) -> Links:
        """`chains` has each request's keys under each scheme. `content` takes their counts."""
        scopes: Table[Scope] = Table()
        scope = scopes.ids(request.scope for request in batch)
        sizes = np.array([scheme.key_size for scheme in self.schemes], np.int32)
        length = np.array([list(map(len, each)) for each in chains], np.int32).reshape(
            -1, len(sizes)
        )
        length //= sizes
        counts = length.max(axis=1)
        key_words, new_keys = [], None
        for column, scheme in enumerate(self.schemes):
            widths = (counts * scheme.key_size).tolist()
            keys = b"".join(c[column].ljust(w, b"\0") for c, w in zip(chains, widths, strict=True))
            matrix = np.frombuffer(keys, np.uint8).reshape(-1, scheme.key_size)
            key_words.append(fingerprints(matrix, scheme.key_size))
            suffixes = [suffix_of(scheme, each) for each in scopes.values]
            if any(suffixes):
                key_words[-1] ^= np.repeat(suffix_marks(suffixes)[scope], counts, axis=0)
            if scheme == self.keep:
                new_keys = matrix
        depth = _depths(counts)
        return Links(
            scopes=scopes.values,
            scope=scope,
            locations=[request.location for request in batch],
            counts=counts,
            content=content(counts),
            fingerprints=key_words,
            has_key=[depth < np.repeat(column, counts) for column in length.T],
            new_keys=new_keys,
            refusals=refusals,
            producers=[request.producer for request in batch],
            servings=[request.serving for request in batch],
            prompt_lengths=np.array([request.prompt_length for request in batch], np.int32),
        )

    def _chains(self, request: Request, earlier: _Chains | None, refusals: Refusals) -> _Chains:
        shared, keys = _shared_blocks(earlier, request, self.block_size), []
        for column, scheme in enumerate(self.schemes):
            known = earlier.keys[column][: shared * scheme.key_size] if earlier else b""
            try:
                keys.append(_chain(scheme, request, self.block_size, known))
            except ValueError as error:
                missing = error.field if isinstance(error, MissingField) else None
                first = Refusal(request.location, str(error))
                refusals.setdefault((scheme, missing), first).count += 1
                keys.append(b"")
        return _Chains(request, keys)


def suffix_of(scheme: Scheme, scope: Scope) -> str:
    try:
        return scheme.suffix(scope)
    except ValueError:
        return ""  # `keys` refused this scope too, and that refusal has been recorded


@dataclass(frozen=True, repr=False)
class RequestSample:
    """A `Sample` that is made of requests, with their tokens."""

    requests: Sequence[Request]

    def keys(self, schemes: Sequence[Scheme], block_size: int, depth: int) -> list[SampledKeys]:
        keys: list[set[tuple[bytes, str]]] = [set() for _ in schemes]
        refused = [0] * len(schemes)
        needs_whole = any(scheme.last_only for scheme in schemes)
        for whole in self.requests:
            request = whole if needs_whole else whole.head(block_size * depth)
            for number, scheme in enumerate(schemes):
                try:
                    suffix = scheme.suffix(request.scope)
                    keys[number].update((key, suffix) for key in scheme.keys(request, block_size))
                except ValueError:
                    refused[number] += len(request.tokens)
        return list(map(SampledKeys, keys, refused))

    def stripped(self) -> RequestSample:
        return RequestSample(_stripped(self.requests))

    def salted(self) -> RequestSample:
        return RequestSample([each for each in self.requests if each.scope.get("salt") is not None])

    @classmethod
    def of_each_scope(cls, requests: Iterable[Request], length: int) -> RequestSample:
        """Samples the first `length` tokens of each scope's last request."""
        last: dict[Scope, Request] = {}
        for request in requests:
            head = request.head(length)
            last[request.scope] = replace(head, tokens=head.tokens.copy())  # frees the prompt
        return cls(list(last.values()))


def _stripped(requests: Sequence[Request]) -> list[Request]:
    return [replace(each, scope=left) for each in requests for left in each.scope.stripped.values()]


class _Chains(NamedTuple):
    request: Request
    keys: list[bytes]
    """For each scheme, the request's keys, concatenated."""


def _shared_blocks(earlier: _Chains | None, request: Request, block_size: int) -> int:
    """How many leading keys the request can reuse from an earlier request of its scope."""
    if earlier is None or any(each.media or each.digests for each in (earlier.request, request)):
        return 0
    count = common_length(request.tokens, earlier.request.tokens) // block_size
    return count if count >= _MIN_REUSED_BLOCKS else 0


def _chain(scheme: Scheme, request: Request, block_size: int, known: bytes) -> bytes:
    """The request's keys, concatenated. `known` are its leading keys, if any are known."""
    if not (known and scheme.resumable) or scheme.reach:
        return scheme.key_matrix(request, block_size).tobytes()
    rest = Request(request.tokens[len(known) // scheme.key_size * block_size :], request.scope)
    return known + scheme.key_matrix(rest, block_size, known[-scheme.key_size :]).tobytes()


@dataclass(frozen=True)
class Contents:
    """Hashes each block's whole prefix (tokens and media) to 64 bits, independently of any scheme.

    The audit compares these hashes instead of tokens, so tokens need not stay in memory. Ledgers
    store digests of them, so they must not change.
    """

    block_size: int
    secret: int = field(default_factory=lambda: int(np.random.default_rng().integers(2**63)))
    """Random for each run, so that no tenant can craft two prompts with the same content hash."""

    def __call__(self, batch: Sequence[Request], counts: Ids) -> Words:
        """The hashes of the first `counts` blocks of each request, concatenated."""
        size = self.block_size
        weights = mix(np.arange(1, size + 1, dtype=np.uint64) + np.uint64(self.secret)) | 1
        own = np.zeros(counts.sum(), np.uint64)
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
        own = mix(own + mix(_depths(counts).astype(np.uint64) - np.uint64(self.secret)))
        total = np.cumsum(own)
        content: Words = total - (total - own)[np.repeat(starts, counts)]
        return content

    def last(self, request: Request) -> np.uint64 | None:
        """The hash of the request's last full block, if it has one."""
        count = len(request.tokens) // self.block_size
        return self([request], np.array([count], np.int32))[-1] if count else None

    def _digest(self, value: object) -> np.uint64:
        return np.uint64(xxhash.xxh3_64_intdigest(ascii(value).encode(), self.secret))


def _depths(counts: Ids) -> np.ndarray:
    """For each block of a batch, its index within its request."""
    return np.asarray(np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts))


def mix(words: Words) -> Words:
    """SplitMix64's finaliser: each output bit depends on every input bit."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
