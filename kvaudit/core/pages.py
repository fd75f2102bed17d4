"""What a page's bytes mean, and what recomputing them showed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvaudit.core.request import Tokens

ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
"""The dtypes whose honest rounding has been measured."""

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
"""The files in an adapter's folder."""

_MEMORY_PAGES = (4 << 10, 16 << 10, 64 << 10)


class Unsupported(Exception):
    """These pages cannot be compared with a model. The message completes "..., as"."""


class Geometry(NamedTuple):
    """A model's KV for one token."""

    layers: int
    heads: int
    head_size: int


@dataclass(frozen=True)
class PageLayout:
    """One reading of a page's bytes."""

    axes: str
    """Outermost first, of: Rank, Layer, K or V, Block, Head, N (a block's tokens), Dimension."""
    dtype: str
    layers: tuple[int, ...]
    heads: tuple[int, ...]
    """The model's KV heads, rank after rank."""
    head_size: int
    slots: int
    """Tokens in a block."""
    blocks: int | None = 1
    """None if a page holds its whole prefix."""
    ranks: int = 1
    compact: bool = False
    """Whether a page that is not full leaves out its empty slots."""
    padded: bool = False
    """Whether the bytes may be padded to whole memory pages."""

    def start(self, end: int) -> int:
        """The first token of the page that ends before token `end`."""
        return 0 if self.blocks is None else end - 1 - (end - 1) % (self.slots * self.blocks)

    def extents(self, end: int) -> dict[str, int]:
        return {
            "L": len(self.layers),
            "K": 2,
            "R": self.ranks,
            "H": len(self.heads) // self.ranks,
            "B": self.blocks or end // self.slots,
            "N": end - self.start(end) if self.compact else self.slots,
            "D": self.head_size,
        }

    def fits(self, needed: int, size: int) -> bool:
        units = _MEMORY_PAGES if self.padded else ()
        return size == needed or any(size == needed + -needed % unit for unit in units)


class Page(NamedTuple):
    """A stored page, as one block claims it."""

    claim: int
    end: int
    """Its last token's position, plus one."""
    group: int
    """Pages of one group have one layout."""
    read: Callable[[], bytes | None]


@dataclass(frozen=True, repr=False)
class Chain:
    """The pages that one forward pass serves."""

    tokens: Tokens
    adapter: str | None
    """The folder of its weights."""
    pages: Sequence[Page]


class Mismatch(NamedTuple):
    keys: tuple[int, ...]
    """The layers whose K differs."""
    values: tuple[int, ...]
    is_blank: bool = False
    computed_by: tuple[str | None, ...] = ()
    """The adapter that gives this very page, if one was found. None is the base model."""

    @property
    def first_layer(self) -> int:
        return min(self.keys + self.values)


class Unchecked(NamedTuple):
    reason: str
    """It completes "Entries not checked, as"."""
    is_doubt: bool = False


Verdict = Mismatch | Unchecked | None
"""None for a page that is right."""
