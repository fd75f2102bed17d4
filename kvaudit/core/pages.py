"""Types for `--model`: how a page's bytes are laid out, and the result of recomputing the page."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvaudit.core.request import Tokens

ELEMENT_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
"""The dtypes that can be compared with a model, because their rounding error has been measured."""

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
"""The files in an adapter's folder."""

_OS_PAGE_SIZES = (4 << 10, 16 << 10, 64 << 10)


class Unsupported(Exception):
    """These pages cannot be compared with a model. The message becomes an `Unchecked.reason`."""


class Geometry(NamedTuple):
    """The shape of a model's KV for one token."""

    layers: int
    heads: int
    head_size: int


@dataclass(frozen=True)
class PageLayout:
    """One way in which a page's bytes may be laid out."""

    axes: str
    """A letter for each axis, outermost first: Rank, Layer, K or V, Block, Head, N (the tokens of
    a block) and Dimension.
    """
    dtype: str
    layers: tuple[int, ...]
    heads: tuple[int, ...]
    """The model's KV heads that the page holds, in order of rank."""
    head_size: int
    slots: int
    """Tokens in a block."""
    blocks: int | None = 1
    """Blocks in a page. None if a page holds its whole prefix."""
    ranks: int = 1
    compact: bool = False
    """Whether a page that is not full leaves out its empty slots."""
    padded: bool = False
    """Whether the bytes may be padded to a multiple of the operating system's page size."""

    def start(self, end: int) -> int:
        """The first token of the page that ends before token `end`."""
        return 0 if self.blocks is None else end - 1 - (end - 1) % (self.slots * self.blocks)

    def extents(self, end: int) -> dict[str, int]:
        """The length of each axis, for the page that ends before token `end`."""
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
        """Whether an object of `size` bytes can be a page of `needed` bytes, with any padding."""
        units = _OS_PAGE_SIZES if self.padded else ()
        return size == needed or any(size == needed + -needed % unit for unit in units)


class Page(NamedTuple):
    """A stored page, to be compared with the KV of one block that has its key."""

    claim: int
    """The caller's number for this pair of a page and a block."""
    end: int
    """Its last token's position, plus one."""
    group: int
    """Pages of one group have one layout."""
    read: Callable[[], bytes | None]


@dataclass(frozen=True, repr=False)
class Chain:
    """The pages along one prompt. One forward pass recomputes them all."""

    tokens: Tokens
    adapter: str | None
    """The folder of the adapter's weights, or None for the base model."""
    pages: Sequence[Page]


class Mismatch(NamedTuple):
    """How a page differs from what the model computes."""

    keys: tuple[int, ...]
    """The layers whose K differs."""
    values: tuple[int, ...]
    """The layers whose V differs."""
    is_blank: bool = False
    computed_by: tuple[str | None, ...] = ()
    """The adapter that does reproduce the page, if one was found. None means the base model."""

    @property
    def first_layer(self) -> int:
        return min(self.keys + self.values)


class Unchecked(NamedTuple):
    """A page that was not compared with the model."""

    reason: str
    """A clause that starts in lower case. The report puts it at the end of a sentence."""
    is_doubt: bool = False


Verdict = Mismatch | Unchecked | None
"""None means that the page is correct."""
