"""Keys and token prefixes as integers, so that the audit is arithmetic on columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import xxhash

from kvaudit.core.columns import NONE, Ids, Mask, Words, key_bytes
from kvaudit.core.entries import Entries
from kvaudit.core.numbering import PRINT_WORDS, SLICE, Numbering, fingerprints
from kvaudit.core.request import Request


def suffix_marks(suffixes: Sequence[str]) -> Words:
    """What to XOR into a fingerprint so that it covers the key's suffix too."""
    marks = (
        xxhash.xxh3_128_digest(suffix.encode(errors="surrogatepass")) if suffix else b""
        for suffix in suffixes
    )
    return key_bytes(marks, 8 * PRINT_WORDS).view(np.uint64)


def number_entries(entries: Entries, keys: Numbering) -> Ids:
    """The key number of each entry."""
    sizes = np.array([form.key_size for form in entries.forms])
    marks = suffix_marks([form.suffix for form in entries.forms])
    numbers = np.empty(len(entries), np.int32)
    for start in range(0, len(entries), SLICE):
        part = slice(start, start + SLICE)
        form = entries.form[part]
        prints = marks.take(form, axis=0)
        for size in set(sizes.tolist()):
            prints ^= fingerprints(entries.keys[part], size) * (sizes[form] == size)[:, None]
        numbers[part] = keys.number(prints)
    return numbers


def marked(numbers: Ids, count: int) -> Mask:
    """A column over keys, with a spare last row so that indexing it with NONE gives False."""
    column = np.zeros(count + 1, np.bool_)
    column[numbers] = True
    column[NONE] = False
    return column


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
