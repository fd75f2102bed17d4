"""What engines' hash chains share: tokens as bytes, and `hash((parent, tokens, extra))`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
from xxhash import xxh3_128

from kvaudit.core.request import Request, Tokens
from kvaudit.schemes.encodings import CBOR, MAX_MESSAGE, MAX_TOKEN, PICKLE, Encoding

_FEW_TOKENS = 128
"""For this many tokens or fewer, NumPy is slower than encoding each block."""


def text_tokens(request: Request, engine: str) -> Tokens:
    """The tokens before the first media input.

    It is for engines that overwrite media placeholders with values of their own. Hashing the
    placeholders would show a false collision, so the blocks from there on get no key.
    """
    if request.digests:
        raise ValueError(f"{engine} has no digest tokens")
    if request.media:
        return request.tokens[: max(min(item.offset for item in request.media), 0)]
    return request.tokens


def whole_blocks(tokens: Tokens, block_size: int) -> Tokens:
    """One row for each whole block."""
    return tokens[: len(tokens) // block_size * block_size].reshape(-1, block_size)


def uint32_runs(tokens: Tokens, block_size: int, dtype: str, engine: str) -> list[bytes]:
    """The bytes of each whole block. `dtype` is `<u4` or `>u4`."""
    blocks = whole_blocks(tokens, block_size)
    if blocks.itemsize > 4 and blocks.max(initial=0) >= 2**32:
        raise ValueError(f"{engine} takes only tokens below 2^32")
    data, step = blocks.astype(dtype, copy=False).tobytes(), 4 * block_size
    return [data[start : start + step] for start in range(0, len(data), step)]


class _Hash(Protocol):
    def digest(self) -> bytes: ...


@dataclass(frozen=True)
class Algorithm:
    encoding: Encoding
    hasher: Callable[[bytes], _Hash]
    key_size: int
    skip: int = 0
    """Bytes of the digest that come before the key."""
    integer: bool = False
    """Whether a parent is hashed as a big-endian integer, not as bytes."""

    def hash(self, value: object) -> bytes:
        digest = self.hasher(self.encoding.dumps(value)).digest()
        return digest[self.skip : self.skip + self.key_size]

    def chain(
        self,
        root: bytes,
        tokens: Tokens,
        block_size: int,
        extra: object,
        other_extras: Mapping[int, object],
    ) -> list[bytes]:
        """The keys of the whole blocks. Each has `extra`, unless `other_extras` has its number."""
        whole = tokens[: len(tokens) // block_size * block_size]
        others = tuple(other_extras.items())
        return list(_chain(self, root, whole.tobytes(), whole.dtype, block_size, extra, others))

    def compute(
        self,
        root: bytes,
        tokens: Tokens,
        block_size: int,
        extra: object,
        other_extras: Mapping[int, object],
    ) -> list[bytes]:
        count = len(tokens) // block_size

        def link(parent: bytes, index: int) -> bytes:
            block = tuple(tokens[index * block_size : (index + 1) * block_size].tolist())
            spelled = int.from_bytes(parent, "big") if self.integer else parent
            return self.hash((spelled, block, other_extras.get(index, extra)))

        key, keys = root, []
        tail = self._tail(tokens, block_size, extra)
        if tail is None:
            return [key := link(key, index) for index in range(count)]

        runs = self.encoding.runs(tokens, block_size)
        if self.integer:
            head, end = self.encoding.integer_head, self.skip + self.key_size
            for index, run in enumerate(runs):
                if index in other_extras:
                    key = link(key, index)
                else:
                    start = head(int.from_bytes(key, "big"), block_size, len(run) + len(tail))
                    key = self.hasher(start + run + tail).digest()[self.skip : end]
                keys.append(key)
            return keys

        before, after = _heads(self.encoding, self.key_size, block_size, len(tail))
        hasher, join = self.hasher, b"".join
        irregular = sorted({0, *other_extras, count})  # A root need not be as long as a key.
        for first, stop in pairwise(irregular[: irregular.index(count) + 1]):
            keys.append(key := link(key, first))
            keys += [
                key := hasher(join((before[len(run)], key, after, run, tail))).digest()
                for run in runs[first + 1 : stop]
            ]
        return keys

    def _tail(self, tokens: Tokens, block_size: int, extra: object) -> bytes | None:
        """The end of a regular block's message, or None if blocks are to be encoded one by one."""
        if len(tokens) <= _FEW_TOKENS or tokens.max() > MAX_TOKEN:
            return None
        tail = self.encoding.tail(block_size, extra, integer=self.integer)
        longest = 48 + self.key_size + 5 * block_size + len(tail)
        return tail if longest <= MAX_MESSAGE else None


# Generations that are hashed in a row often have the same chain for a request.
@lru_cache(maxsize=1)
def _chain(
    algorithm: Algorithm,
    root: bytes,
    tokens: bytes,
    dtype: np.dtype[Any],
    block_size: int,
    extra: object,
    others: tuple[tuple[int, object], ...],
) -> list[bytes]:
    return algorithm.compute(root, np.frombuffer(tokens, dtype), block_size, extra, dict(others))


@lru_cache(maxsize=256)
def _heads(
    encoding: Encoding, key_size: int, block_size: int, tail: int
) -> tuple[list[bytes], bytes]:
    """What precedes a parent key, by the length of the run, and what follows it."""
    heads = [encoding.head(key_size, block_size, run + tail) for run in range(5 * block_size + 1)]
    return [before for before, _ in heads], heads[0][1]


ALGORITHMS = {
    "sha256": Algorithm(PICKLE, sha256, 32),
    "sha256_cbor": Algorithm(CBOR, sha256, 32),
    "xxhash": Algorithm(PICKLE, xxh3_128, 16),
    "xxhash_cbor": Algorithm(CBOR, xxh3_128, 16),
}
