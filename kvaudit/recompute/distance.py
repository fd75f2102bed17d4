"""How far a page is from the model's KV, and how far honest rounding takes it."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from kvaudit.core.pages import ELEMENT_BYTES, PageLayout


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
"""`python -m benchmarks.margins` measures what lies on either side of these."""

RELATED = 0.5
"""An error below this does not come of reading the wrong bytes, and none above it of rounding."""

_TIMES_OWN_ROUNDING = 2.5
_AXES = "LKRHBND"
_FAR = 1e3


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

    Each channel counts in units of its own size, so a few huge ones neither hide the rest nor
    excuse them. That size is never below what is usual for the channel: an attention sink's V is
    almost zero, and relative to itself it is all rounding.
    """
    power = torch.maximum(expected.square().mean(3, keepdim=True), usual_power)
    squares = (stored - expected).square() / power.clamp(min=1e-20)
    return squares.mean((2, 4)).sqrt().nan_to_num(_FAR, _FAR).clamp(max=_FAR)


def excess(error: torch.Tensor, dtype: str, rounding: torch.Tensor | None = None) -> torch.Tensor:
    """[layers, 2]: the error in units of the tolerance. Above 1 is wrong.

    `rounding` is the error that the dtype was seen to cause in this very page.
    """
    own = _TIMES_OWN_ROUNDING * (torch.zeros_like(error) if rounding is None else rounding)
    tolerance = TOLERANCES[dtype]
    page = own.median(2).values.clamp(tolerance.page, RELATED)
    token = own.amax(2).clamp(min=tolerance.token)
    return torch.maximum(error.median(2).values / page, error.amax(2) / token)
