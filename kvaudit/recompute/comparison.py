"""Compares a page with the model's KV, and finds out which layout the pages are in."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from kvaudit.core.pages import ELEMENT_BYTES, Mismatch, PageLayout, Unsupported
from kvaudit.recompute.model import Reference


class Tolerance(NamedTuple):
    page: float
    """For the median token of a layer's K or V. It catches a small error in many tokens."""
    token: float
    """For the worst token, which rounding alone can take much further."""


TOLERANCES = {
    "float32": Tolerance(0.001, 0.01),
    "float16": Tolerance(0.015, 0.15),
    "bfloat16": Tolerance(0.06, 0.5),
}
"""`python -m benchmarks.margins` measures the errors of right and of wrong pages."""

RELATED = 0.5
"""Rounding never causes an error above this, and a wrong layout never one below it."""

_TIMES_OWN_ROUNDING = 2.5
_AXES = "LKRHBND"
_MAX_ERROR = 1e3


def decode(data: bytes, layout: PageLayout, end: int) -> torch.Tensor | None:
    """[layers, 2, heads, tokens, head size], or None if the bytes are too many or too few."""
    extents = layout.extents(end)
    count = math.prod(extents.values())
    if not layout.fits(count * ELEMENT_BYTES[layout.dtype], len(data)):
        return None
    axes = "".join(axis for axis in _AXES if axis not in layout.axes) + layout.axes
    flat = torch.frombuffer(bytearray(data), dtype=getattr(torch, layout.dtype), count=count)
    page = flat.view([extents[axis] for axis in axes]).permute([*map(axes.index, _AXES)])
    return page.flatten(4, 5).flatten(2, 3)[..., : end - layout.start(end), :].float()


def errors(stored: torch.Tensor, expected: torch.Tensor, usual_power: torch.Tensor) -> torch.Tensor:
    """[layers, 2, tokens]: 0 for equal vectors, and about 1 for unrelated ones.

    Each channel counts in units of its own size, so a few huge channels do not dominate the
    result. That size is never below what is usual for the channel: an attention sink's V is
    almost zero, and relative to itself it is all rounding.
    """
    power = torch.maximum(expected.square().mean(3, keepdim=True), usual_power)
    squares = (stored - expected).square() / power.clamp(min=1e-20)
    return squares.mean((2, 4)).sqrt().nan_to_num(_MAX_ERROR, _MAX_ERROR).clamp(max=_MAX_ERROR)


def excess(error: torch.Tensor, dtype: str, rounding: torch.Tensor | None = None) -> torch.Tensor:
    """[layers, 2]: the error in units of the tolerance. Above 1 is wrong.

    `rounding` is the error that the dtype was seen to cause in this very page.
    """
    own = _TIMES_OWN_ROUNDING * (torch.zeros_like(error) if rounding is None else rounding)
    tolerance = TOLERANCES[dtype]
    page = own.median(2).values.clamp(tolerance.page, RELATED)
    token = own.amax(2).clamp(min=tolerance.token)
    return torch.maximum(error.median(2).values / page, error.amax(2) / token)


class Comparison(NamedTuple):
    stored: torch.Tensor
    expected: torch.Tensor
    usual_power: torch.Tensor
    error: torch.Tensor
    excess: torch.Tensor

    @property
    def differs(self) -> torch.Tensor:
        """[layers, 2]"""
        return self.excess > 1

    @property
    def is_unrelated(self) -> bool:
        return bool((self.error.median(2).values > RELATED).any())

    @property
    def is_right(self) -> bool:
        return not self.differs.any()

    def mismatch(self, layout: PageLayout) -> Mismatch:
        keys, values = (
            tuple(layer for layer, differs in zip(layout.layers, part, strict=True) if differs)
            for part in self.differs.T.tolist()
        )
        return Mismatch(keys, values, is_blank=not self.stored.any())


def compare(reference: Reference, data: bytes, layout: PageLayout, end: int) -> Comparison | None:
    """Compares with the model's last run. None if the page's size is not the layout's."""
    stored = decode(data, layout, end)
    if stored is None:
        return None

    def part(whole: torch.Tensor) -> torch.Tensor:
        return whole[list(layout.layers)][:, :, list(layout.heads)]

    start = layout.start(end)
    expected, usual_power = part(reference.kv(start, end)), part(reference.usual_power)
    stored = stored.to(reference.device)
    error = errors(stored, expected, usual_power)
    seen = Comparison(stored, expected, usual_power, error, excess(error, layout.dtype))
    if seen.is_right or seen.is_unrelated or layout.dtype == "float32":
        return seen
    # Some models and prompts amplify rounding. A second pass shows how much this one does.
    rounding = errors(part(reference.rounded_kv(start, end, layout.dtype)), expected, usual_power)
    return seen._replace(excess=excess(error, layout.dtype, rounding))


@dataclass
class _Score:
    """How well one layout has fitted the pages so far."""

    right: int = 0
    closeness: float = 0
    is_recognised: bool = False
    is_misread: bool = False


class LayoutSearch:
    """Scores the candidate layouts of one group of pages."""

    def __init__(self, candidates: Sequence[PageLayout]) -> None:
        self._scores = {layout: _Score() for layout in candidates}
        self._size_has_matched = False
        self.obstacle = "their size does not match this model's KV in 16 or 32 bits"
        """Why no page could be compared, if none was."""

    @property
    def has_no_match(self) -> bool:
        """Whether pages of the right size were seen, and no layout makes sense of them."""
        best = self._scores[self._ranked()[0]]
        return self._size_has_matched and not (
            best.right or (best.is_recognised and not best.is_misread)
        )

    def score_page(self, reference: Reference, data: bytes, end: int) -> None:
        for layout, score in self._scores.items():
            if (seen := compare(reference, data, layout, end)) is not None:
                self._size_has_matched = True
                score.right += seen.is_right
                score.closeness += float((1 - seen.error.clamp(max=1)).mean())
                score.is_recognised |= bool((seen.error.amax(2) < RELATED).any())
                score.is_misread |= _is_misread(seen, layout)

    def ranking(self) -> list[PageLayout]:
        """The established layout, and then the others."""
        if not self._size_has_matched:
            raise Unsupported(self.obstacle)
        if self.has_no_match:
            raise Unsupported(
                "they match this model's KV in no known layout (they are from another model, or in "
                "an unknown layout)"
            )
        return self._ranked()

    def _ranked(self) -> list[PageLayout]:
        scores = self._scores
        return sorted(scores, key=lambda each: (-scores[each].right, -scores[each].closeness))


def _is_misread(seen: Comparison, layout: PageLayout) -> bool:
    """If the last layer is right, the earlier ones were too, so the layout misreads them."""
    unrelated = seen.error.median(2).values > RELATED
    has_gap = bool(unrelated[:-1].any() and not seen.differs[-1].all())
    return has_gap or is_rearranged(seen, layout)


def is_rearranged(seen: Comparison, layout: PageLayout) -> bool:
    """Whether the last layer's V is not where the layout has it, and is somewhere in the page."""
    last_value = (slice(-1, None), slice(1, 2), slice(1), slice(-1, None))
    expected, power = seen.expected[last_value], seen.usual_power[last_value]
    tolerance = TOLERANCES[layout.dtype].page
    anywhere = errors(seen.stored.reshape(1, 1, 1, -1, layout.head_size), expected, power)
    return bool(seen.error[-1, 1].median() > RELATED and torch.min(anywhere) < tolerance)
