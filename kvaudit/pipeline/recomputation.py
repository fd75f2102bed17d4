"""Settles each claim against the model. Importing this loads torch."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from kvaudit.core.pages import PageLayout, Unchecked, Unsupported
from kvaudit.core.progress import Stage, tracked
from kvaudit.pipeline.page_claims import Claims
from kvaudit.recompute.checker import Checker
from kvaudit.recompute.model import Reference
from kvaudit.stores.pages import PageSource

_WITNESSES = 16
"""Pages of each group that establish its layout."""


def settle_claims(
    claims: Claims, source: PageSource, model: str, device: str, adapters: Iterable[str]
) -> None:
    try:
        reference = Reference(model, device)
    except Unsupported as reason:
        claims.settle(claims.open(), Unchecked(str(reason), is_doubt=True))
        return
    candidates: dict[int, list[PageLayout]] = {}
    for group in np.unique(claims.group[claims.open()]).tolist():
        try:
            candidates[group] = source.layouts(group, reference.geometry, claims.block_size)
        except Unsupported as reason:
            claims.settle(claims.open(group), Unchecked(str(reason), is_doubt=True))

    checker = Checker(reference, adapters, is_stated=source.is_stated)
    layouts = _establish(checker, claims, candidates)
    stage = Stage("Recomputing", "blocks", len(claims.open()))
    for chain in tracked(claims.chains(claims.open()), stage, lambda chain: len(chain.pages)):
        for claim, verdict in checker.check(chain, layouts).items():
            claims.settle(claim, verdict)


def _establish(
    checker: Checker, claims: Claims, candidates: dict[int, list[PageLayout]]
) -> dict[int, list[PageLayout]]:
    """Tries first blocks, which are cheap, and then pages from all over the cache."""
    found: dict[int, list[PageLayout] | Unchecked] = {}
    for choose in (claims.earliest, claims.scattered):
        left = {g: each for g, each in candidates.items() if not isinstance(found.get(g), list)}
        if left:
            witnesses = np.concatenate([choose(claims.open(g), _WITNESSES) for g in left])
            found |= checker.establish(list(claims.chains(witnesses)), left)
    for group, outcome in found.items():
        if isinstance(outcome, Unchecked):
            claims.settle(claims.open(group), outcome)
    return {group: outcome for group, outcome in found.items() if isinstance(outcome, list)}
