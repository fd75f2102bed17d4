"""What engines' hash chains share. A chain returns its keys end to end, in one `bytes`."""

from __future__ import annotations

import threading
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from hashlib import sha256

import numpy as np
from xxhash import xxh3_128_digest

from kvaudit.core import kernel
from kvaudit.core.columns import KeyBytes
from kvaudit.core.request import Request, Tokens
from kvaudit.schemes.encodings import CBOR, PICKLE, Encoding, as_decoded
from kvaudit.schemes.table import BuiltIn

_MAX_MESSAGE = 60_000
"""Pickle cuts a message of 64 KiB into frames, and the C extension does not."""
_last = threading.local()


class ChainScheme(BuiltIn):
    """A scheme that computes its keys end to end, so that an audit makes no object for each."""

    @abstractmethod
    def chain(self, request: Request, block_size: int, parent: bytes | None) -> bytes:
        """As `keys`, but concatenated."""

    def keys(self, request: Request, block_size: int, parent: bytes | None = None) -> list[bytes]:
        return split(self.chain(request, block_size, parent), self.key_size)

    def key_matrix(
        self, request: Request, block_size: int, parent: bytes | None = None
    ) -> KeyBytes:
        keys = self.chain(request, block_size, parent)
        return np.frombuffer(keys, np.uint8).reshape(-1, self.key_size)


def split(data: bytes, step: int) -> list[bytes]:
    return [data[start : start + step] for start in range(0, len(data), step)]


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


def uint32_blocks(tokens: Tokens, block_size: int, engine: str, order: str = "<") -> Tokens:
    """`whole_blocks`, with four bytes a token. `order` is `<` for little-endian, or `>`."""
    blocks = whole_blocks(tokens, block_size)
    if blocks.itemsize > 4 and blocks.max(initial=0) >= 2**32:
        raise ValueError(f"{engine} takes only tokens below 2^32")
    return blocks.astype(f"{order}u4", copy=False)


def sha256_chain(key: bytes, tokens: Tokens, block_size: int, *, in_hex: bool = False) -> bytes:
    """`SHA-256(parent + block)`, with the parent `in_hex` or not. The last block may be short."""
    step = block_size * tokens.itemsize
    if kernel.IN_USE and len(key) <= 32:
        return kernel.native.sha256_chain(key, np.ascontiguousarray(tokens), step, in_hex)
    runs = split(tokens.tobytes(), step)
    return b"".join(
        [key := sha256((key.hex().encode() if in_hex else key) + run).digest() for run in runs]
    )


def sha256_digest(message: bytes) -> bytes:
    return sha256(message).digest()


@dataclass(frozen=True)
class Algorithm:
    """A chain of `hash((parent, tokens, extra))`."""

    encoding: Encoding
    digest: Callable[[bytes], bytes]
    key_size: int
    skip: int = 0
    """Bytes of the digest that come before the key."""
    integer: bool = False
    """Whether a parent is hashed as a big-endian integer, not as bytes."""

    def hash(self, value: object) -> bytes:
        return self._hash(as_decoded(value))

    def chain(
        self,
        root: bytes,
        tokens: Tokens,
        block_size: int,
        extra: object,
        other_extras: Mapping[int, object],
    ) -> bytes:
        """The keys of the whole blocks. Each has `extra`, unless `other_extras` has its number."""
        blocks = whole_blocks(tokens, block_size)
        # Generations that are hashed in a row often have the same chain for a request.
        asked = self, root, extra, other_extras, blocks.shape, blocks.tobytes()
        if getattr(_last, "asked", None) != asked:
            _last.keys, _last.asked = self._chain(root, blocks, extra, other_extras), asked
        keys: bytes = _last.keys
        return keys

    def _chain(
        self, key: bytes, blocks: Tokens, extra: object, other_extras: Mapping[int, object]
    ) -> bytes:
        parts, start = [], 0
        for index in sorted(index for index in other_extras if index < len(blocks)):
            for run, own in (blocks[start:index], extra), (blocks[index:][:1], other_extras[index]):
                if len(run):
                    parts.append(self._run(key, run, as_decoded(own)))
                    key = parts[-1][-self.key_size :]
            start = index + 1
        return b"".join([*parts, self._run(key, blocks[start:], as_decoded(extra))])

    def _run(self, key: bytes, blocks: Tokens, extra: object) -> bytes:
        """The keys of blocks that have the same `extra`."""
        count, block_size = blocks.shape
        if len(key) != self.key_size and count > 1:  # a root need not be as long as a key
            first = self._run(key, blocks[:1], extra)
            return first + self._run(first, blocks[1:], extra)
        if kernel.IN_USE and count > 1 and blocks.dtype == np.uint32:
            tail = self.encoding.tail(block_size, extra, integer=self.integer)
            if 7 * block_size + len(tail) <= _MAX_MESSAGE:
                digest = None if self.digest is sha256_digest else self.digest
                form = self.encoding.is_cbor, self.integer, self.skip
                tokens = np.ascontiguousarray(blocks)
                return kernel.native.tuple_chain(key, tokens, block_size, tail, *form, digest)
        keys = []
        for block in blocks.tolist():
            parent = int.from_bytes(key, "big") if self.integer else key
            keys.append(key := self._hash((parent, tuple(block), extra)))
        return b"".join(keys)

    def _hash(self, value: object) -> bytes:
        return self.digest(self.encoding.dumps(value))[self.skip : self.skip + self.key_size]


ALGORITHMS = {
    "sha256": Algorithm(PICKLE, sha256_digest, 32),
    "sha256_cbor": Algorithm(CBOR, sha256_digest, 32),
    "xxhash": Algorithm(PICKLE, xxh3_128_digest, 16),
    "xxhash_cbor": Algorithm(CBOR, xxh3_128_digest, 16),
}
