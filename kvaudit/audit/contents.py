"""A number for each block that stands for its prefix, tokens and media, whatever the scheme."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash

from kvaudit.core.columns import Ids, Words
from kvaudit.core.request import Request


@dataclass(frozen=True)
class Contents:
    block_size: int
    secret: int = field(default_factory=lambda: int(np.random.default_rng().integers(2**63)))
    """So that no tenant can pick two prompts that look like one to the audit."""

    def __call__(self, batch: Sequence[Request], counts: Ids) -> Words:
        """For the first `counts` blocks of each request, request after request."""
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
        own = mix(own + mix(depths(counts).astype(np.uint64) - np.uint64(self.secret)))
        total = np.cumsum(own)
        content: Words = total - (total - own)[np.repeat(starts, counts)]
        return content

    def last(self, request: Request) -> np.uint64 | None:
        """Of the request's last full block, if it has one."""
        count = len(request.tokens) // self.block_size
        return self([request], np.array([count], np.int32))[-1] if count else None

    def _digest(self, value: object) -> np.uint64:
        return np.uint64(xxhash.xxh3_64_intdigest(ascii(value).encode(), self.secret))


def depths(counts: Ids) -> np.ndarray:
    """By row: its place in its request."""
    return np.asarray(np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts))


def mix(words: Words) -> Words:
    """SplitMix64's finaliser: every bit of a word comes to depend on every other."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))
