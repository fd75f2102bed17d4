"""One pass over a cache and its evidence: the facts, the schemes, and each entry's status."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from kvaudit.api.choice import Choice, Chooser
from kvaudit.api.evidence import Evidence
from kvaudit.api.options import Options
from kvaudit.audit.detection import fit_miskeyed, generations_shown
from kvaudit.audit.hashing import Hasher
from kvaudit.audit.keys import Numbering, number_entries
from kvaudit.audit.statuses import Facts, Judgement, judge
from kvaudit.audit.trials import Trial
from kvaudit.core.entries import Codes, Status
from kvaudit.core.errors import InputError
from kvaudit.core.scheme import Scheme
from kvaudit.schemes import lineage
from kvaudit.stores.target import Target


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """The cache under the schemes that fit it."""

    old: Scheme
    new: Scheme
    generations: list[Scheme]
    """From the old scheme to the new. The cache may hold keys of each."""
    block_size: int
    facts: Facts
    judgement: Judgement

    @cached_property
    def trials(self) -> dict[Scheme, Trial]:
        return {scheme: Trial(scheme, self.block_size) for scheme in self.generations}


@dataclass(repr=False, eq=False)
class Survey:
    target: Target
    evidence: Evidence
    explanation: Explanation | None = None
    """None if no scheme fits."""
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    """Why the cache cannot be called clean, or be migrated."""
    ambiguity: str | None = None
    """Why a migration needs `--from`."""

    @property
    def status(self) -> Codes:
        if self.explanation:
            return self.explanation.judgement.status
        damaged = self.target.entries.damaged
        return np.where(damaged, Status.DAMAGED, Status.UNKNOWN).astype(np.int8)


def survey(target: Target, options: Options, *, name_entries: bool) -> Survey:
    """With `name_entries`, the new keys are kept whole, at 32 bytes a block."""
    evidence = Evidence(target, options)
    found = Survey(target, evidence, notes=[*target.notes], doubts=[*target.doubts])
    keys = Numbering()
    key = number_entries(target.entries, keys)
    chooser = Chooser(target, options, evidence, keys)
    found.notes += [f"{s.warning}." for s in (chooser.stated, chooser.asked) if s and s.warning]
    choice = chooser.choose()
    if choice is None:
        for _ in evidence.read_through():  # a broken log is an error, whatever else is wrong
            pass
    else:
        hasher = Hasher(choice.line, choice.block_size, choice.new if name_entries else None)
        facts = evidence.facts(hasher, keys, key, _index_schemes(chooser, choice))
        found.explanation = _explain(found, choice, facts)
    if found.explanation:
        _account_for_refusals(found, found.explanation)
    elif len(target.entries):
        stored = Numbering()
        number_entries(target.entries, stored)
        found.doubts.append(_why_nothing_fits(Chooser(target, options, evidence, stored), evidence))
    return found


def _index_schemes(chooser: Chooser, choice: Choice) -> list[Scheme]:
    """From the stated scheme to the one in the manifest."""
    if chooser.recorded is None or choice.stated is None:
        return []
    line = choice.since(choice.stated)
    names = [scheme.name for scheme in line]
    return line[: names.index(chooser.recorded.name) + 1]


def _explain(found: Survey, choice: Choice, facts: Facts) -> Explanation | None:
    shown = generations_shown(facts, choice.line)
    if choice.stated and (facts.index is not None or not len(facts.entries)):
        old = choice.stated
    elif shown.oldest is None:
        return None
    else:
        old = choice.stated or shown.oldest
        if shown.oldest not in choice.since(old):
            found.doubts.append(_older_writer(shown.oldest, old))
    if facts.index is not None:
        # An index is hashed from its stated scheme on, so only a failed line can show an older one.
        line = lineage(old)
        if fit := fit_miskeyed(facts.index, line[: line.index(old)][::-1], choice.block_size):
            found.doubts.append(_older_writer(fit.scheme, old))
    generations = list(dict.fromkeys([*choice.since(old), choice.new]))
    judgement = judge(facts, generations)

    older = [scheme for scheme in shown.fitting if scheme not in generations]
    if older and not choice.stated:
        changed = np.count_nonzero(judge(facts, choice.since(older[0])).status != judgement.status)
        if changed:
            found.ambiguity = (
                f"The entries fit {old}, but {older[0]} gives some of them the same names, and "
                f"{changed:,} would have another status if it ever wrote here. Pass --from with "
                "the oldest release that did."
            )
    return Explanation(old, choice.new, generations, choice.block_size, facts, judgement)


def _older_writer(shown: Scheme, stated: Scheme) -> str:
    return (
        f"Some entries were written under {shown}, which is older than {stated}. "
        f"Pass --from {shown}."
    )


def _account_for_refusals(found: Survey, explanation: Explanation) -> None:
    """A request that cannot be hashed claims nothing, so it may hide a collision."""
    index = found.target.index
    for (scheme, missing), refusal in explanation.facts.blocks.refusals.items():
        # The engine had the field that the record lacks, and its value may have met another's.
        trial = explanation.trials.get(scheme)
        may_have_met = missing is not None and trial is not None and trial.can_merge()
        if not (may_have_met or scheme in (explanation.old, explanation.new)):
            continue
        cause = f"{refusal.location}: {refusal.reason}"
        is_logged = not (index and refusal.location and refusal.location.file == index.file)
        if scheme == explanation.old and missing is None and is_logged:
            raise InputError(f"{cause} ({scheme.name})")
        advice = " Pass --adapter-path NAME=PATH." if missing == "lora_path" else ""
        message = f"Requests that {scheme.name} cannot hash: {refusal.count:,} ({cause}).{advice}"
        (found.doubts if may_have_met or scheme == explanation.old else found.notes).append(message)


def _why_nothing_fits(chooser: Chooser, evidence: Evidence) -> str:
    stated = chooser.stated
    if not evidence.has_history and not evidence.observed:
        return (
            "A stored key says nothing of its owner, and there is no evidence. "
            "Pass the request log with --requests."
        )
    if chooser.contradicts_manifest():
        return (
            f"The manifest says that {chooser.recorded} wrote here, and {stated} is not an older "
            f"generation of it. Pass --from {chooser.recorded}, or leave --from out."
        )
    if stated and stated.unstable:
        return f"{stated}: {stated.unstable}. Give that in --from."
    if (stated or chooser.block_size) and (fit := chooser.detect(None)):
        return (
            "The options given explain no entry, and others do: "
            f"pass --from {fit.scheme} --block-size {fit.block_size}."
        )
    return (
        "No known scheme explains any entry from this evidence. If the engine ran with "
        "PYTHONHASHSEED or another algorithm, pass --from SCHEME:seed=...,algo=... and "
        "--block-size; with a random root, the keys cannot be recomputed."
    )
