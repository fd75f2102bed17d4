"""One page, read in one layout, beside the model's KV."""

from __future__ import annotations

from typing import NamedTuple

import torch

from kvaudit.core.pages import Mismatch, PageLayout
from kvaudit.recompute.distance import RELATED, decode, errors, excess
from kvaudit.recompute.model import Reference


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
    def is_gross(self) -> bool:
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
    """Against the reference's last run. None if the page's size is not the layout's."""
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
    if seen.is_right or seen.is_gross or layout.dtype == "float32":
        return seen
    # Some models and prompts amplify rounding. A second pass shows how much this one does.
    rounding = errors(part(reference.rounded_kv(start, end, layout.dtype)), expected, usual_power)
    return seen._replace(excess=excess(error, layout.dtype, rounding))
