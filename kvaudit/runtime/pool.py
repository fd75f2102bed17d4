"""The one tensor that holds every page. It knows nothing of keys or owners."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch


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
