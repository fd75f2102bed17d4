"""Stage 4, with `--model`: compares pages with what the model computes, and judges again."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np

from kvaudit.audit.statuses import judge
from kvaudit.core.columns import Ids, Mask, marked
from kvaudit.core.entries import Status
from kvaudit.core.errors import InputError, missing_extra
from kvaudit.core.findings import MAX_LOCATIONS, Notice
from kvaudit.core.pages import Mismatch, Unchecked
from kvaudit.core.results import Recomputed
from kvaudit.pipeline.audit import Audit, Explanation, ModelCheck, WrongPageCause, WrongPages
from kvaudit.pipeline.options import ModelOptions, paths

if TYPE_CHECKING:
    from kvaudit.pipeline.page_checks import PageClaims

_NOT_SAMPLED = Unchecked("--sample left them out")


def check_model_options(options: ModelOptions) -> None:
    """Refuses, before any long work, what `recompute` could not do."""
    if options.model is None:
        return
    if "-" in map(str, paths(options.requests)):
        raise InputError("--model reads the log twice, so it needs a file, not standard input")
    if not all(map(find_spec, ("torch", "transformers", "peft"))):
        raise missing_extra("--model", "model")


def recompute(
    audit: Audit, options: ModelOptions, *, sample: int | None = None, is_migration: bool = False
) -> Audit:
    """The audit, with each page that is not what the model computes marked as damaged."""
    if options.model is None:
        return audit
    from kvaudit.pipeline.page_checks import AdapterWeights, PageClaims, settle_claims
    from kvaudit.stores.pages import page_source

    model, known, source = os.fspath(options.model), audit.explanation, page_source(audit.target)
    if known is None:
        unproven = np.ones(len(audit.status), np.bool_)
        return replace(audit, model_check=ModelCheck(Recomputed(model), unproven, {}))
    weights = AdapterWeights(options.adapter_paths, known.facts.blocks.scopes.values)
    claims = PageClaims(known, audit.inputs, source, weights)
    if sample is not None:
        claims.settle(claims.beyond_sample(sample), _NOT_SAMPLED)
    settle_claims(claims, source, model, options.device, weights.names)

    deciding, verdicts = claims.deciding(), claims.verdicts.values
    counts = np.bincount(claims.verdict[deciding], minlength=len(verdicts)).tolist()
    tally = {verdict: count for verdict, count in zip(verdicts, counts, strict=True) if count}
    unchecked = {why: count for why, count in tally.items() if isinstance(why, Unchecked)}
    mismatched = deciding[claims.have(Mismatch)[deciding]]
    summary = Recomputed(
        model,
        right=tally.get(None, 0),
        wrong=len(mismatched),
        unchecked={why.reason: count for why, count in unchecked.items()},
    )
    compared = (
        f"Entries compared with {model}: {summary.checked:,} of {len(audit.status):,}. "
        f"Right: {summary.right:,}. Wrong: {summary.wrong:,}."
    )
    notices = _notices(summary, unchecked, options.min_coverage, is_migration=is_migration)

    facts = known.facts
    failed = claims.have(Unchecked) & (claims.verdict != claims.verdicts.id(_NOT_SAMPLED))
    keys = facts.key[claims.entry[deciding[failed[deciding]]]]
    unproven = marked(keys, facts.blocks.key_count)[facts.key]
    model_check = ModelCheck(summary, unproven, _by_cause(known, claims, mismatched, weights.names))

    wrong: Mask = np.zeros(len(facts.key), np.bool_)
    wrong[claims.entry[mismatched]] = True
    judgement = judge(facts, known.generations, wrong)
    return replace(
        audit,
        status=judgement.status,
        notices=(*audit.notices, Notice("recomputed", compared), *notices),
        explanation=replace(known, judgement=judgement),
        model_check=model_check,
    )


def _notices(
    summary: Recomputed,
    unchecked: Mapping[Unchecked, int],
    min_coverage: float,
    *,
    is_migration: bool,
) -> Iterator[Notice]:
    """A migration drops unchecked entries, so they stop it only if too few were checked."""
    wanted = summary.checked + sum(n for why, n in unchecked.items() if why != _NOT_SAMPLED)
    is_short = summary.checked < max(min_coverage * wanted, min(wanted, 1))
    for why, count in unchecked.items():
        is_doubt = why != _NOT_SAMPLED and (is_short or (why.is_doubt and not is_migration))
        yield Notice(
            "recomputed", f"Entries not checked because {why.reason}: {count:,}.", is_doubt
        )
    if is_short and summary.checked:
        advice = " Lower it to migrate without the others." if is_migration else ""
        yield Notice(
            "recomputed",
            f"Only {summary.checked:,} of {wanted:,} entries were compared with the model, which "
            f"is below --min-coverage {min_coverage:g}.{advice}",
            is_doubt=True,
        )
    if summary.wrong and not summary.right:
        yield Notice(
            "recomputed",
            f"No page matches the model. Check that the engine serves {summary.model}, with the "
            "same configuration and adapters." + " If it does, empty the cache." * is_migration,
            is_doubt=is_migration,
        )


def _by_cause(
    known: Explanation, claims: PageClaims, mismatched: Ids, adapter_names: Mapping[str, str]
) -> dict[WrongPageCause, WrongPages]:
    blocks, index = known.facts.blocks, known.facts.index
    pairs = ((claim, claims.verdicts.values[claims.verdict[claim]]) for claim in mismatched)
    mismatches = [(claim, each) for claim, each in pairs if isinstance(each, Mismatch)]
    # If each layer of a block is a file, describe them all by the first layer that differs.
    of_key: dict[int, Mismatch] = {}
    causes: dict[WrongPageCause, WrongPages] = defaultdict(WrongPages)
    for claim, own in sorted(mismatches, key=lambda pair: pair[1].first_layer):
        entry, row = int(claims.entry[claim]), claims.row[claim]
        scope = blocks.scopes.values[blocks.scope[row]]
        mismatch = of_key.setdefault(int(known.facts.key[entry]), own)
        is_tainted = known.judgement.status[entry] == Status.TAINTED
        text = _describe(mismatch, adapter_names, is_tainted=is_tainted)
        pages = causes[WrongPageCause(scope.namespace.adapter, text)]
        pages.entries += 1
        pages.scopes[scope] = None
        if len(pages.locations) < MAX_LOCATIONS:
            origin = blocks.location(int(blocks.origin(row)))
            pages.locations[index.observed.records.location(entry) if index else origin] = None
    return causes


def _describe(mismatch: Mismatch, adapter_names: Mapping[str, str], *, is_tainted: bool) -> str:
    if mismatch.is_blank:
        return "hold only zeros."
    for folder in mismatch.computed_by:
        writer = "the base model" if folder is None else f"adapter {adapter_names[folder]}"
        return f"hold what {writer} computes for their tokens."
    first = mismatch.first_layer
    text = f"differ from what the model computes, first in layer {first}."
    if is_tainted:
        return f"{text} They were built on a shared, damaged or other namespace's block."
    if first == 0 and first not in mismatch.values:
        return f"{text} Only K differs in that layer, which points to another RoPE setting."
    return text
