"""One page, read in one layout, beside the model's KV."""

from __future__ import annotations

from typing import NamedTuple

import torch

from kvaudit.core.pages import Mismatch, PageLayout
from kvaudit.recompute.distance import decode, errors, excess
from kvaudit.recompute.model import Reference


class Comparison(NamedTuple):
    stored: torch.Tensor
    expected: torch.Tensor
    usual_power: torch.Tensor
    error: torch.Tensor
    differs: torch.Tensor
    """[layers, 2]"""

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
    expected, usual_power = (
        whole[list(layout.layers)][:, :, list(layout.heads)]
        for whole in (reference.kv(layout.start(end), end), reference.usual_power)
    )
    stored = stored.to(reference.device)
    error = errors(stored, expected, usual_power)
    return Comparison(stored, expected, usual_power, error, excess(error, layout.dtype) > 1)
