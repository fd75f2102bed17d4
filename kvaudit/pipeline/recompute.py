"""`--model`: compares a surveyed cache's pages with what the model computes, and judges again."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib.util import find_spec

import numpy as np

from kvaudit.audit.collisions import MOST_LOCATIONS
from kvaudit.audit.keys import marked
from kvaudit.audit.statuses import judge
from kvaudit.core.columns import Ids, Mask
from kvaudit.core.entries import Status
from kvaudit.core.errors import InputError, missing_extra
from kvaudit.core.pages import Mismatch, Unchecked
from kvaudit.core.results import Recomputed
from kvaudit.pipeline.explanation import Cause, Explanation, Proof, WrongPages, describe
from kvaudit.pipeline.judge import Survey
from kvaudit.pipeline.notices import Remark
from kvaudit.pipeline.options import Options, paths
from kvaudit.pipeline.page_claims import Claims, Weights
from kvaudit.stores.pages import page_source

_NOT_SAMPLED = Unchecked("--sample left them out")


def require_means(options: Options) -> None:
    """Refuses, before any long work, what `check_content` could not do."""
    if "-" in map(str, paths(options.requests)):
        raise InputError("--model reads the log a second time: give a file, not standard input")
    if not all(map(find_spec, ("torch", "transformers", "peft"))):
        raise missing_extra("--model", "model")


def check_content(found: Survey, options: Options, *, is_migration: bool) -> None:
    from kvaudit.pipeline.recomputation import recompute

    assert options.model is not None
    model, known = os.fspath(options.model), found.explanation
    source = page_source(found.target)
    if known is None:
        found.proof = Proof(Recomputed(model), np.ones(len(found.status), np.bool_), {})
        return
    weights = Weights(options.adapter_paths, known.facts.blocks.scopes.values)
    claims = Claims(known, found.evidence, source, weights)
    if options.sample is not None:
        claims.settle(claims.beyond_sample(options.sample), _NOT_SAMPLED)
    recompute(claims, source, model, options.device, weights.names)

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
    found.notes.append(
        f"Entries compared with {model}: {summary.checked:,} of {len(found.status):,}. "
        f"Right: {summary.right:,}. Wrong: {summary.wrong:,}."
    )
    found.remark(_remarks(summary, unchecked, options.min_coverage, is_migration=is_migration))

    facts = known.facts
    failed = claims.have(Unchecked) & (claims.verdict != claims.verdicts.id(_NOT_SAMPLED))
    keys = facts.key[claims.entry[deciding[failed[deciding]]]]
    unproven = marked(keys, facts.blocks.key_count)[facts.key]
    found.proof = Proof(summary, unproven, _by_cause(known, claims, mismatched, weights.names))

    wrong: Mask = np.zeros(len(facts.key), np.bool_)
    wrong[claims.entry[mismatched]] = True
    found.explanation = replace(known, judgement=judge(facts, known.generations, wrong))
    found.status = found.explanation.judgement.status


def _remarks(
    summary: Recomputed,
    unchecked: Mapping[Unchecked, int],
    min_coverage: float,
    *,
    is_migration: bool,
) -> Iterator[Remark]:
    """A migration leaves behind what is doubtful, so only the share that was checked stops it."""
    wanted = summary.checked + sum(n for why, n in unchecked.items() if why != _NOT_SAMPLED)
    is_short = summary.checked < max(min_coverage * wanted, min(wanted, 1))
    for why, count in unchecked.items():
        is_doubt = why != _NOT_SAMPLED and (is_short or (why.is_doubt and not is_migration))
        yield Remark(f"Entries not checked, as {why.reason}: {count:,}.", is_doubt)
    if is_short and summary.checked:
        yield Remark(
            f"The model checked {summary.checked:,} of {wanted:,} entries, under --min-coverage "
            f"{min_coverage:g}." + " Lower it to leave the others behind." * is_migration,
            is_doubt=True,
        )
    if summary.wrong and not summary.right:
        yield Remark(
            f"No page is right. Confirm that {summary.model}, with its configuration and "
            "adapters, is what the engine serves." + " If so, empty the cache." * is_migration,
            is_doubt=is_migration,
        )


def _by_cause(
    known: Explanation, claims: Claims, mismatched: Ids, adapter_names: Mapping[str, str]
) -> dict[Cause, WrongPages]:
    blocks, index = known.facts.blocks, known.facts.index
    pairs = ((claim, claims.verdicts.values[claims.verdict[claim]]) for claim in mismatched)
    mismatches = [(claim, each) for claim, each in pairs if isinstance(each, Mismatch)]
    # Where a block's layers are files of their own, the first that differs speaks for them all.
    of_key: dict[int, Mismatch] = {}
    causes: dict[Cause, WrongPages] = defaultdict(WrongPages)
    for claim, own in sorted(mismatches, key=lambda pair: pair[1].first_layer):
        entry, row = int(claims.entry[claim]), claims.row[claim]
        scope = blocks.scopes.values[blocks.scope[row]]
        mismatch = of_key.setdefault(int(known.facts.key[entry]), own)
        is_tainted = known.judgement.status[entry] == Status.TAINTED
        text = describe(mismatch, adapter_names, is_tainted=is_tainted)
        pages = causes[Cause(scope.namespace.adapter, text)]
        pages.entries += 1
        pages.scopes[scope] = None
        if len(pages.locations) < MOST_LOCATIONS:
            origin = blocks.location(int(blocks.origin(row)))
            pages.locations[index.observed.records.location(entry) if index else origin] = None
    return causes
