"""Establishes from a few pages which of several layouts they are in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kvaudit.core.pages import PageLayout, Unsupported
from kvaudit.recompute.comparison import Comparison, compare
from kvaudit.recompute.distance import RELATED, TOLERANCES, errors
from kvaudit.recompute.model import Reference


@dataclass
class _Record:
    """How one layout has done."""

    right: int = 0
    closeness: float = 0
    is_recognised: bool = False
    is_misread: bool = False


class Trial:
    def __init__(self, candidates: Sequence[PageLayout]) -> None:
        self._records = {layout: _Record() for layout in candidates}
        self._has_fitted = False
        self.obstacle = "their size is not that of this model's KV in 16 or 32 bits"
        """Why no page could be compared, if none was."""

    @property
    def is_lost(self) -> bool:
        """Whether pages of the right size were seen, and no layout makes sense of them."""
        best = self._records[self._ranked()[0]]
        return self._has_fitted and not (best.right or (best.is_recognised and not best.is_misread))

    def see(self, reference: Reference, data: bytes, end: int) -> None:
        for layout, record in self._records.items():
            if (seen := compare(reference, data, layout, end)) is not None:
                self._has_fitted = True
                record.right += seen.is_right
                record.closeness += float((1 - seen.error.clamp(max=1)).mean())
                record.is_recognised |= bool((seen.error.amax(2) < RELATED).any())
                record.is_misread |= _is_misread(seen, layout)

    def ranking(self) -> list[PageLayout]:
        """The established layout, and then the others."""
        if not self._has_fitted:
            raise Unsupported(self.obstacle)
        if self.is_lost:
            raise Unsupported(
                "no known layout makes them this model's KV: they are another model's, or in "
                "another layout"
            )
        return self._ranked()

    def _ranked(self) -> list[PageLayout]:
        records = self._records
        return sorted(records, key=lambda each: (-records[each].right, -records[each].closeness))


def _is_misread(seen: Comparison, layout: PageLayout) -> bool:
    """The last layer is computed from all before it. If it is in the page, those were right too."""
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
