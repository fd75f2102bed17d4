"""Turns an audit and its plan into the result that reports show."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from kvaudit.audit import outside_the_hash, rules
from kvaudit.audit.labels import Labels, listing
from kvaudit.audit.observed import mismatch_findings
from kvaudit.audit.pictures import fates, holdings, meetings, prefix_trees
from kvaudit.audit.trials import Trial
from kvaudit.core.columns import Mask
from kvaudit.core.entries import Action, Codes, Status, tally
from kvaudit.core.findings import Finding, worst_first
from kvaudit.core.request import Location
from kvaudit.core.results import Pictures, ScanResult, SchemeSummary
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Scope
from kvaudit.engines.catalog import newest, storage_beside
from kvaudit.evidence.requests import Reordering
from kvaudit.migration.plan import PARTIAL
from kvaudit.pipeline.explanation import Explanation
from kvaudit.pipeline.judge import Survey
from kvaudit.pipeline.notices import still_served, text_caveat
from kvaudit.pipeline.options import Options
from kvaudit.pipeline.plan import Migration, objections
from kvaudit.schemes.views import in_full
from kvaudit.stores.target import Destination, Target

_POSITION = re.compile(r"(messages|tool_calls|content|documents)\[\d+\]")
"""Where in a conversation a client does it is no part of the cause."""


def key_order_findings(found: Sequence[Reordering], label: Labels) -> Iterator[Finding]:
    """One for each path. The template has the fault, whatever the scheme."""
    causes: dict[str, list[Reordering]] = {}
    for each in found:
        causes.setdefault(_POSITION.sub(r"\1", each.paths[0]), []).append(each)
    for alike in causes.values():
        worst = max(alike, key=lambda each: each.recomputed)
        earlier, later = worst.locations
        others = len({each.locations[1] for each in alike}) - 1
        message = (
            f"Two requests of {label(worst.scope)} spell the keys of {listing(worst.paths)} in "
            "different orders, and the chat template keeps the order. "
            f"Tokens recomputed for {later}, which it could have shared with {earlier}: "
            f"{worst.recomputed:,}. "
            + f"At least {others:,} more of the requests missed in the same way. " * bool(others)
            + "Their pages differ, and are never merged. Have clients send the keys in one order."
        )
        names = tuple(dict.fromkeys(label(each.scope) for each in alike))
        yield Finding("order-sensitive", None, message, worst.locations, names)


def pictures(
    found: Survey,
    action: Codes,
    by_scheme: Mapping[str, Sequence[Finding]],
    findings: Sequence[Finding],
    label: Labels,
) -> Pictures:
    """`by_scheme` are those of the findings that come from trying the old and the new scheme."""
    flows, met = fates(found.status, action), meetings(by_scheme, findings)
    if (known := found.explanation or found.presumed) is None:
        return Pictures(flows, (), *met)
    if found.explanation is None:
        return Pictures(flows, (), *met, *prefix_trees(known.facts, found.status, (), label))
    held = tuple(holdings(known.facts, known.judgement, action, label))
    trees = prefix_trees(known.facts, found.status, known.generations, label)
    return Pictures(flows, held, *met, *trees)


STATUS_ORDER = ("sound", "shared", "tainted", "unknown", "damaged")
_NO_NAME_HOLDS_A_SALT = (
    " No stored name holds a salt, as under LMCache's TensorRT-LLM connector, which sends none. If "
    "salts do arrive and these tenants' files are just gone, add connector=vllm to --from."
)


def summarise(command: str, found: Survey, migration: Migration, options: Options) -> ScanResult:
    explanation, status, plan = found.explanation, found.status, migration.plan
    seen = list(_scopes_seen(found))
    label = Labels(seen, options.reveal)
    scheme = str(explanation.old) if explanation else None
    known = explanation or found.presumed
    summaries, findings = _by_scheme(known, label) if known else ([], [])
    tried = {each.scheme: [f for f in findings if f.scheme == each.scheme] for each in summaries}
    collides = any(finding.rule == "namespace-collision" for finding in findings)
    if explanation and found.target.stream is not None:
        findings += _storage_findings(found.target, explanation, label)
    findings += _findings_outside_the_hash(found, label)
    findings += _observed_findings(found, scheme, label)
    findings += mismatch_findings(found.evidence.streams)
    findings += key_order_findings(found.evidence.key_order.found, label)
    index = explanation.facts.index if explanation else None
    findings += rules.damage_findings(found.target.entries, index, scheme)
    findings += found.proof.findings(scheme, label) if found.proof else ()

    counts = tally(status, Status)
    dropped = [
        f"Sound entries not carried, as {why}: {count:,}."
        for why, count in plan.dropped.items()
        if why != PARTIAL  # the survey has said so, with the remedy
    ]
    is_at_rest = command == "scan" and found.target.stream is None
    survivors = still_served(explanation, label) if explanation and is_at_rest else ()
    result = ScanResult(
        command=command,
        target=str(found.target.path),
        kind=found.target.kind,
        from_scheme=scheme,
        to_scheme=str(explanation.new) if explanation else None,
        block_size=explanation.block_size if explanation else None,
        entries={"total": len(status)} | {name: counts[name] for name in STATUS_ORDER},
        actions=tally(plan.action, Action),
        findings=worst_first(findings),
        requests=found.evidence.requests,
        namespaces=_count_namespaces(seen, is_logged=found.evidence.requests > 0),
        schemes=tuple(summaries),
        notes=(*survivors, *found.notes, *dropped),
        needs_trust=explanation is not None and _needs_trust(explanation, collides),
        can_migrate=_is_of_use(migration.destination, is_asked_for=command == "migrate"),
        recomputed=found.proof.summary if found.proof else None,
        pictures=pictures(found, plan.action, tried, findings, label) if options.pictures else None,
    )
    result = replace(result, doubts=(*found.doubts, *_shortfall(result, found, options)))
    if command == "invalidate":
        return result
    return replace(result, obstacles=objections(found, plan, result, trust_log=True))


def _is_of_use(destination: Destination | None, *, is_asked_for: bool) -> bool:
    if destination is None:
        return True
    return not destination.refusals and (is_asked_for or not destination.futile)


def _scopes_seen(found: Survey) -> Iterator[tuple[Scope, Location | None]]:
    yield from found.evidence.logged.items()
    if known := found.explanation or found.presumed:
        scopes = known.facts.blocks.scopes
        for scope, sightings in zip(scopes.values, scopes.sightings, strict=True):
            yield scope, next(iter(sightings), None)
    for observed in found.evidence.observed:
        records = observed.records
        for scope_id, row in zip(*np.unique(records.scope, return_index=True), strict=True):
            yield records.scopes[scope_id], records.location(row)


def _count_namespaces(seen: Sequence[tuple[Scope, Location | None]], *, is_logged: bool) -> int:
    """Beside a log, what events show in part is most likely a namespace of the log again."""
    return len({scope.namespace for scope, _ in seen if not (is_logged and scope.unknown)})


def _findings_outside_the_hash(found: Survey, label: Labels) -> Iterator[Finding]:
    if (known := found.explanation) is None:
        return
    hint = _NO_NAME_HOLDS_A_SALT * ("salt" in found.target.hints.never_spelled)
    yield from outside_the_hash.dropped_field_findings(known.facts, known.old, label, hint)
    yield from outside_the_hash.producer_findings(known.facts, known.generations)
    yield from outside_the_hash.pool_findings(known.facts.as_sent, known.generations, label)


def _observed_findings(found: Survey, scheme: str | None, label: Labels) -> Iterator[Finding]:
    explained: list[Mask | bool] = [False] * len(found.evidence.observed)
    if found.explanation:
        shared, streams = found.explanation.judgement.claims.shared, found.explanation.facts.streams
        explained[: len(streams)] = (shared[stream.key] for stream in streams)
    for observed, is_explained in zip(found.evidence.observed, explained, strict=True):
        yield from rules.observed_findings(observed, scheme, label, is_explained)
        yield from rules.flagged_findings(observed, scheme, label)


def _storage_findings(pool: Target, explanation: Explanation, label: Labels) -> Iterator[Finding]:
    """Event hashes can keep apart what the same release's pages share."""
    old = explanation.old
    assert pool.stream is not None
    for scheme in storage_beside(old, pool.stream.senders[old.engine]):
        trial = Trial(scheme, explanation.block_size)
        move = _move(scheme, scheme) if newest(scheme) == scheme else None
        yield from rules.scheme_report(explanation.facts.as_sent, trial, label, move=move).findings


def _move(old: Scheme, new: Scheme) -> str:
    if old != new:
        return f"Upgrading to {new.name}"
    if newest(in_full(new)) == new:
        return "Upgrading"
    return f"Staying on {new.name}"


def _by_scheme(
    explanation: Explanation, label: Labels
) -> tuple[list[SchemeSummary], list[Finding]]:
    facts, old, new = explanation.facts.as_sent, explanation.old, explanation.new
    summaries: list[SchemeSummary] = []
    findings: list[Finding] = []
    for scheme in dict.fromkeys((old, new, *explanation.generations)):
        trial = explanation.trials[scheme]
        move = _move(old, new) if scheme == new else None
        report = rules.scheme_report(facts, trial, label, move=move)
        if scheme in (old, new):
            summaries.append(report.summary)
            findings += report.findings
            if scheme.kind == "storage":
                findings += rules.weak_key_findings(in_full(scheme))
        else:
            known = {(finding.rule, finding.namespaces) for finding in findings}
            findings += (
                finding
                for finding in report.findings
                if finding.entries and (finding.rule, finding.namespaces) not in known
            )
    if explanation.judgement.claims.shared.any() and not any(f.impact for f in findings):
        trials = list(explanation.trials.values())
        findings += rules.mixed_generation_findings(facts, trials, label)
    return summaries, findings


def _needs_trust(explanation: Explanation, collides: bool) -> bool:
    if explanation.facts.records_writers:
        return False
    return collides or any(trial.can_merge() for trial in explanation.trials.values())


def _shortfall(result: ScanResult, found: Survey, options: Options) -> Iterator[str]:
    if not result.entries["total"]:
        yield f"No entry was found in {result.target}."
    elif found.explanation and result.coverage < options.min_coverage:
        yield (
            f"The evidence explains {result.entries['total'] - result.entries['unknown']:,} of "
            f"{result.entries['total']:,} entries, under --min-coverage {options.min_coverage:g}. "
            "Add the missing requests, with their output tokens." + text_caveat(found.evidence)
        )
