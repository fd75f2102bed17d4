"""The tensor that holds every page, and the allocator that counts references and evicts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any, NamedTuple

import torch

from kvaudit.core.scheme import Scheme
from kvaudit.engines.catalog import get_scheme
from kvaudit.runtime.tree import Block, Keyer, RadixTree


class PageShape(NamedTuple):
    """What a model stores for each token."""

    layers: int
    heads: int
    head_dim: int


class PagePool:
    def __init__(
        self,
        pages: int,
        block_size: int,
        shape: PageShape,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> None:
        if min(pages, block_size, *shape) < 1:
            raise ValueError("the number of pages, the block size and the shape must be positive")
        self.block_size = block_size
        size = (pages, shape.layers, 2, shape.heads, block_size, shape.head_dim)
        self.tensor = torch.zeros(size, dtype=dtype, device=device)

    def write(self, table: Sequence[int], layer: int, start: int, kv: torch.Tensor) -> None:
        """Stores `kv`, [tokens, 2, heads, head_dim], at a sequence's positions from `start`."""
        pages, slots = self._locate(table, start, start + len(kv))
        self.tensor[:, layer][pages, :, :, slots] = kv.to(self.tensor.dtype)

    def read(self, table: Sequence[int], layer: int, length: int) -> torch.Tensor:
        """A sequence's first `length` positions, as [tokens, 2, heads, head_dim]."""
        pages, slots = self._locate(table, 0, length)
        return self.tensor[:, layer][pages, :, :, slots]

    def copy(self, source: int, target: int, slots: int) -> None:
        self.tensor[target, ..., :slots, :] = self.tensor[source, ..., :slots, :]

    def load(self, page: int, raw: bytes) -> None:
        values = torch.frombuffer(bytearray(raw), dtype=self.tensor.dtype)
        self.tensor[page] = values.reshape(self.tensor.shape[1:])

    def erase(self, pages: Sequence[int]) -> None:
        self.tensor[list(pages)] = 0

    def _locate(
        self, table: Sequence[int], start: int, stop: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        positions = torch.arange(start, stop, device=self.tensor.device)
        pages = torch.tensor(table, dtype=torch.long, device=self.tensor.device)
        return pages[positions // self.block_size], positions % self.block_size


class Usage(NamedTuple):
    """Counts of pages. They add up to the size of the pool."""

    free: int
    held: int
    """In use by an open sequence."""
    cached: int
    """Reusable, and evicted when pages run out."""


class PageAllocator:
    """A page is free once no sequence holds it and no block of the tree uses it."""

    def __init__(self, pool: PagePool, tree: RadixTree) -> None:
        self._pool = pool
        self._tree = tree
        self._free = list(reversed(range(len(pool.tensor))))
        self._holders: Counter[int] = Counter()
        self._published: dict[int, Block] = {}
        self._clock = count(1)  # Unlike a time, a count replays exactly.

    @property
    def usage(self) -> Usage:
        cached = sum(page not in self._holders for page in self._published)
        return Usage(len(self._free), len(self._holders), cached)

    def allocate(self, wanted: int) -> list[int] | None:
        """Holds `wanted` blank pages. If there are too few, returns None and evicts nothing."""
        if wanted > len(self._pool.tensor) - len(self._holders):
            return None
        while len(self._free) < wanted:
            # A sequence holds its whole path, so nothing below an idle block is held either.
            idle = (block for page, block in self._published.items() if page not in self._holders)
            self.drop(min(idle, key=lambda block: (block.priority, block.last_used)))
        pages = [self._free.pop() for _ in range(wanted)]
        # Or a short block's unused slots would leak the last owner's KV into a snapshot.
        self._pool.erase(pages)
        self.hold(pages)
        return pages

    def hold(self, pages: Iterable[int]) -> None:
        self._holders.update(pages)

    def release(self, pages: Sequence[int]) -> None:
        """Releases the last page first, so that a prefix is evicted after what follows it."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._published:
                self._published[page].last_used = next(self._clock)
            else:
                self._free.append(page)

    def publish(self, block: Block) -> None:
        self._published[block.page] = block
        self._forget(self._tree.insert(block))

    def drop(self, block: Block) -> None:
        self._forget(self._tree.remove(block))

    def _forget(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            del self._published[block.page]
            if block.page not in self._holders:
                self._free.append(block.page)


class CacheState:
    """The pool and the tree of one cache, which sequences and snapshots work on."""

    def __init__(
        self,
        scheme: Scheme | str,
        shape: PageShape,
        *,
        pages: int,
        block_size: int,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
        enable_block_reuse: bool = True,
        enable_partial_reuse: bool = True,
    ) -> None:
        self.scheme = get_scheme(scheme) if isinstance(scheme, str) else scheme
        self.block_size = block_size
        self.enable_block_reuse = enable_block_reuse
        self.enable_partial_reuse = enable_partial_reuse
        self.keyer = Keyer(self.scheme, block_size)
        self.pool = PagePool(pages, block_size, shape, dtype, device)
        self.tree = RadixTree(block_size)
        self.allocator = PageAllocator(self.pool, self.tree)
        self.open_sequences: set[Any] = set()
        self.records_writers = True
        """False after restoring a snapshot that did not say which pages are foreign."""
