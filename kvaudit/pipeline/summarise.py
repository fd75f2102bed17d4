"""Stage 6: turns an audit and its plan into the result that reports show."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timezone

import numpy as np

from kvaudit.audit import outside_the_hash, rules
from kvaudit.audit.exposures import Exposures, find_exposures
from kvaudit.audit.labels import Labels, listing
from kvaudit.audit.observed import mismatch_findings
from kvaudit.audit.pictures import fates, holdings, meetings, prefix_trees
from kvaudit.audit.trials import Trial
from kvaudit.core.columns import Mask, marked
from kvaudit.core.entries import Action, Codes, Status, tally
from kvaudit.core.findings import Finding, Notice, worst_first
from kvaudit.core.records import Releases
from kvaudit.core.request import Location
from kvaudit.core.results import Inventory, Pictures, ScanResult, SchemeSummary
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Scope
from kvaudit.engines.catalog import get_engine, newest, scheme_label, storage_beside
from kvaudit.evidence.requests import Reordering
from kvaudit.pipeline.adapters import front_title
from kvaudit.pipeline.audit import Audit, Explanation
from kvaudit.pipeline.options import ScanOptions
from kvaudit.pipeline.plan import Planned, obstacles
from kvaudit.schemes.views import in_full
from kvaudit.stores.target import Destination

STATUS_ORDER = ("sound", "shared", "tainted", "unknown", "damaged")
_EXPOSURES_CUT = (
    "So many namespaces share keys that not every inferred exposure is listed. Each reader has "
    "only the first {:,} of the namespaces that may have written a page. Observed exposures are "
    "all listed."
)
_POSITION = re.compile(r"(messages|tool_calls|content|documents)\[\d+\]")
"""List indexes in a JSON path. Faults that differ only in these go into one finding."""


def summarise(command: str, audit: Audit, planned: Planned, options: ScanOptions) -> ScanResult:
    explanation, target = audit.explanation, audit.target
    seen = list(_scopes_seen(audit))
    label = Labels(seen, options.reveal)
    known = explanation or audit.presumed
    summaries, tried = _try_schemes(known, label) if known else ([], [])
    findings = [*tried, *_other_findings(audit, label)]
    collides = any(finding.rule == "namespace-collision" for finding in tried)
    needs_trust = explanation is not None and _needs_trust(explanation, collides)

    has_cache = target.kind != "evidence"
    outlives_upgrade = command == "scan" and has_cache and target.hints.one_writer is None
    served = _still_served(explanation, label) if explanation and outlives_upgrade else ()
    notices = *(Notice("still-served", text) for text in served), *audit.notices, *planned.notices
    exposures = _exposures(audit, seen, label) if command in ("scan", "verify") else None
    if exposures and exposures.cut_at:
        notices += (Notice("exposures-cut", _EXPOSURES_CUT.format(exposures.cut_at)),)
    blockers = obstacles(audit, planned, lacks_trust=needs_trust and not audit.has_history)
    counts, action = tally(audit.status, Status), planned.plan.action
    by_scheme = {each.scheme: [f for f in tried if f.scheme == each.scheme] for each in summaries}
    return ScanResult(
        command=command,
        target=target.label if has_cache else None,
        kind=target.kind,
        from_scheme=str(explanation.old) if explanation else None,
        to_scheme=str(explanation.new) if explanation else None,
        block_size=explanation.block_size if explanation else None,
        entries={"total": len(audit.status)} | {name: counts[name] for name in STATUS_ORDER},
        actions=tally(action, Action),
        findings=worst_first(findings),
        requests=audit.evidence.requests,
        namespaces=_count_namespaces(seen, is_logged=audit.evidence.requests > 0),
        schemes=tuple(summaries),
        doubts=tuple(each.text for each in notices if each.is_doubt),
        notes=tuple(each.text for each in notices if not each.is_doubt),
        needs_trust=needs_trust,
        can_migrate=_can_migrate(planned.destination, is_asked_for=command == "migrate")
        and not (explanation and explanation.new.unstable),
        unattributed=planned.unattributed,
        inventory=_inventory(audit) if command in ("scan", "verify") else None,
        prompts=audit.evidence.prompt_tally.requests,
        recomputed=audit.model_check.summary if audit.model_check else None,
        pictures=_pictures(audit, action, by_scheme, findings, label) if options.pictures else None,
        obstacles=() if command == "invalidate" else tuple(blockers),
        exposures=exposures.found if exposures else None,
    )


def _exposures(
    audit: Audit, seen: Sequence[tuple[Scope, Location | None]], label: Labels
) -> Exposures:
    known = audit.explanation or audit.presumed
    if known is None or in_full(known.old).kind == "event":  # no page is found by an event hash
        return Exposures(())
    return find_exposures(
        audit.evidence.traffic,
        known.facts.blocks,
        known.judgement.claims.shared,
        known.old,
        known.block_size,
        label,
        (secret for scope, _ in seen for secret in scope.secrets),
    )


def _other_findings(audit: Audit, label: Labels) -> Iterator[Finding]:
    """All findings but those from trying the old and the new scheme."""
    known, releases = audit.explanation, audit.target.hints.one_writer
    scheme = str(known.old) if known else None
    if known and releases is not None:
        yield from _storage_findings(releases, known, label)
    yield from _findings_outside_the_hash(audit, label)
    yield from _observed_findings(audit, scheme, label)
    yield from (finding for each in audit.evidence.required for finding in each.findings())
    yield from mismatch_findings(audit.inputs.streams)
    yield from _key_order_findings(audit.evidence.key_order.found, label)
    entries, index = (
        (known.facts.entries, known.facts.index) if known else (audit.target.entries, None)
    )
    yield from rules.damage_findings(entries, index, scheme)
    yield from audit.model_check.findings(scheme, label) if audit.model_check else ()


def _can_migrate(destination: Destination | None, *, is_asked_for: bool) -> bool:
    if destination is None:
        return True
    return not destination.refusals and (is_asked_for or not destination.futile)


def _scopes_seen(audit: Audit) -> Iterator[tuple[Scope, Location | None]]:
    yield from audit.evidence.logged.items()
    if known := audit.explanation or audit.presumed:
        scopes = known.facts.blocks.scopes
        for scope, sightings in zip(scopes.values, scopes.sightings, strict=True):
            yield scope, next(iter(sightings), None)
    for observed in audit.evidence.observed:
        records = observed.records
        for scope_id, row in zip(*np.unique(records.scope, return_index=True), strict=True):
            yield records.scopes[scope_id], records.location(row)


def _count_namespaces(seen: Sequence[tuple[Scope, Location | None]], *, is_logged: bool) -> int:
    """With a log, a scope that events show only in part is not counted: the log likely has it."""
    return len({scope.namespace for scope, _ in seen if not (is_logged and scope.unknown)})


def _findings_outside_the_hash(audit: Audit, label: Labels) -> Iterator[Finding]:
    if (known := audit.explanation) is None:
        return
    hint = f" {lost.advice}" if (lost := audit.inputs.lost_salts) else ""
    yield from outside_the_hash.dropped_field_findings(known.facts, known.old, label, hint)
    yield from outside_the_hash.producer_findings(known.facts, known.generations)
    front = front_title(known.old)
    yield from outside_the_hash.pool_findings(known.facts.as_sent, known.generations, label, front)


def _observed_findings(audit: Audit, scheme: str | None, label: Labels) -> Iterator[Finding]:
    explained: list[Mask | bool] = [False] * len(audit.evidence.observed)
    if audit.explanation:
        shared, streams = audit.explanation.judgement.claims.shared, audit.explanation.facts.streams
        explained[: len(streams)] = (shared[stream.key] for stream in streams)
    for observed, is_explained in zip(audit.evidence.observed, explained, strict=True):
        yield from rules.observed_findings(observed, scheme, label, is_explained)
        yield from rules.flagged_findings(observed, scheme, label)


def _storage_findings(
    releases: Releases, explanation: Explanation, label: Labels
) -> Iterator[Finding]:
    """Tries the release's storage keys too, which can collide where its event hashes do not."""
    old = explanation.old
    for scheme in storage_beside(old, releases):
        trial = Trial(scheme, explanation.block_size, explanation.recorded)
        upgrade = _upgrade_phrase(scheme, scheme) if newest(scheme) == scheme else None
        report = rules.scheme_report(explanation.facts.as_sent, trial, label, upgrade=upgrade)
        yield from report.findings


def _upgrade_phrase(old: Scheme, new: Scheme) -> str:
    """The subject of "... does not fix it" in a finding."""
    if old != new:
        return f"Upgrading to {scheme_label(new.name)}"
    if newest(in_full(new)) == new:
        return "Upgrading"
    return f"Staying on {scheme_label(new.name)}"


def _try_schemes(
    explanation: Explanation, label: Labels
) -> tuple[list[SchemeSummary], list[Finding]]:
    facts, old, new = explanation.facts.as_sent, explanation.old, explanation.new
    summaries: list[SchemeSummary] = []
    findings: list[Finding] = []
    for scheme in dict.fromkeys((old, new, *explanation.generations)):
        trial = explanation.trials[scheme]
        upgrade = _upgrade_phrase(old, new) if scheme == new else None
        report = rules.scheme_report(facts, trial, label, upgrade=upgrade)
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


def _key_order_findings(found: Sequence[Reordering], label: Labels) -> Iterator[Finding]:
    """A finding for each JSON path. The chat template causes this, so it has no scheme."""
    causes: dict[str, list[Reordering]] = {}
    for each in found:
        causes.setdefault(_POSITION.sub(r"\1", each.paths[0]), []).append(each)
    for alike in causes.values():
        worst = max(alike, key=lambda each: each.recomputed)
        earlier, later = worst.locations
        others = len({each.locations[1] for each in alike}) - 1
        message = (
            f"Two requests of {label(worst.scope)} list the JSON keys of {listing(worst.paths)} in "
            "different orders. The chat template keeps that order, so the later one misses the "
            f"cache. Tokens that {later} could have reused from {earlier}: {worst.recomputed:,}. "
            + f"At least {others:,} more of the requests missed in the same way. " * bool(others)
            + "Have clients send the keys in one order. A migration cannot merge these pages."
        )
        names = tuple(dict.fromkeys(label(each.scope) for each in alike))
        yield Finding("order-sensitive", None, message, worst.locations, names)


def _still_served(explanation: Explanation, label: Labels) -> Iterator[str]:
    facts, new, status = explanation.facts, explanation.new, explanation.judgement.status
    if explanation.old == new:
        return
    blocks, new_keys = facts.blocks, facts.blocks.keys[new]
    unsafe = (status == Status.SHARED) | (status == Status.TAINTED)
    reached = unsafe & facts.entries.allowed_by(new) & marked(new_keys, blocks.key_count)[facts.key]
    if reached.any():
        rows = marked(facts.key[reached], blocks.key_count)[new_keys]
        scopes, counts = np.unique(blocks.scope[rows], return_counts=True)
        most_first = scopes[np.argsort(-counts, kind="stable")]
        readers = dict.fromkeys(label(blocks.scopes.values[scope]) for scope in most_first)
        yield (
            f"Upgrading alone does not clean this cache: {scheme_label(new.name)} would still "
            f"serve {np.count_nonzero(reached):,} of the unsafe entries to {listing(readers)}. "
            "A migration removes them."
        )


def _pictures(
    audit: Audit,
    action: Codes,
    by_scheme: Mapping[str, Sequence[Finding]],
    findings: Sequence[Finding],
    label: Labels,
) -> Pictures:
    """`by_scheme` has the findings from trying the old scheme and the new one."""
    flows, met = fates(audit.status, action), meetings(by_scheme, findings)
    if (known := audit.explanation or audit.presumed) is None:
        return Pictures(flows, (), *met)
    if audit.explanation is None:
        return Pictures(flows, (), *met, *prefix_trees(known.facts, audit.status, (), label))
    held = tuple(holdings(known.facts, known.judgement, action, label))
    trees = prefix_trees(known.facts, audit.status, known.generations, label)
    return Pictures(flows, held, *met, *trees)


def _inventory(audit: Audit) -> Inventory | None:
    """What a store's names show without evidence, and how to get some."""
    target = audit.target
    if audit.has_history or not len(target.entries) or (store := target.summary()) is None:
        return None
    engine = get_engine(target.hints.engines[0])
    oldest, latest = map(_as_time, store.modified) if store.modified else (None, None)
    # A suffix has `@` before its salt or each of its tags. The order of tags means nothing.
    spelled = {frozenset(form.suffix.split("@")) for form in target.entries.forms if form.suffix}
    return Inventory(
        engine=engine.name,
        store=store.title,
        models=store.models,
        entries=len(target.entries),
        bytes=store.bytes,
        oldest=oldest,
        newest=latest,
        namespaces=len(spelled),
        next=engine.evidence_advice,
    )


def _as_time(seconds: float) -> datetime:
    """A file's time can be set to anything, and `datetime` has a narrower range."""
    return datetime.fromtimestamp(min(max(int(seconds), 0), 2**37), timezone.utc)
