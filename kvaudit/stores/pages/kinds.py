"""What a name says of a page, and the layouts that this leaves open."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from kvaudit.core.pages import ELEMENT_BYTES, Geometry, PageLayout, Unsupported


@dataclass(frozen=True)
class PageKind:
    model: str
    orders: tuple[str, ...]
    """As `PageLayout.axes`, the likeliest first."""
    dtype: str | None = None
    rank: int = 0
    ranks: int = 1
    """Of tensor parallelism."""
    may_join_ranks: bool = False
    layers: tuple[int, ...] | None = None
    blocks: int | None = 1
    """None if a page holds its whole prefix."""
    slots: int | None = None
    """Tokens in a block, unless that is the keys' block size."""
    compact: bool = False
    padded: bool = False
    payload: Callable[[bytes], bytes] = bytes
    """A file without its header."""

    def layouts(self, geometry: Geometry, block_size: int) -> list[PageLayout]:
        if self.dtype and self.dtype not in ELEMENT_BYTES:
            raise Unsupported("their dtype is 8-bit or unknown, and has no measured tolerance")
        layers = self.layers or tuple(range(geometry.layers))
        if max(layers) >= geometry.layers:
            raise Unsupported(f"they hold layer {max(layers)}, which the model does not have")
        if max(self.ranks, geometry.heads) % min(self.ranks, geometry.heads):
            raise Unsupported(f"{self.ranks} ranks cannot share {geometry.heads} KV heads")
        holders = [range(self.rank, self.rank + 1)]
        holders += [range(self.ranks)] if self.may_join_ranks and self.ranks > 1 else []
        dtypes = [self.dtype] if self.dtype else ELEMENT_BYTES
        return [
            PageLayout(
                axes=f"R{axes}",
                dtype=dtype,
                layers=layers,
                heads=tuple(head for rank in held for head in self._heads(rank, geometry.heads)),
                head_size=geometry.head_size,
                slots=self.slots or block_size,
                blocks=self.blocks,
                ranks=len(held),
                compact=self.compact,
                padded=self.padded,
            )
            for axes, dtype, held in product(self.orders, dtypes, holders)
        ]

    def _heads(self, rank: int, heads: int) -> range:
        """With more ranks than heads, neighbours hold the same one."""
        first = rank * heads // self.ranks
        return range(first, first + max(heads // self.ranks, 1))
