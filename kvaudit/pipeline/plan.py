"""Stage 5: decides what becomes of each entry, and whether a migration may go ahead."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kvaudit.core.changes import Changes
from kvaudit.core.entries import Action, Codes, Entries, Status
from kvaudit.core.errors import InputError, NotEnoughEvidence
from kvaudit.core.findings import Notice
from kvaudit.core.results import ScanResult
from kvaudit.engines.catalog import scheme_label
from kvaudit.files.output import write_output
from kvaudit.migration.plan import PARTIAL, UNHASHABLE, UNNAMED, Plan, carry_nothing, plan_rekeying
from kvaudit.pipeline.audit import Audit
from kvaudit.pipeline.notices import event_limits, text_caveat
from kvaudit.pipeline.options import MigrateOptions, PathLike, ScanOptions
from kvaudit.stores.target import Destination, Renaming, Upgrade

_START_COLD = "Or start the new release on an empty cache, which is always safe."


@dataclass(frozen=True, repr=False, eq=False)
class Planned:
    plan: Plan
    notices: tuple[Notice, ...] = ()
    destination: Destination | None = None
    renaming: Renaming | None = None
    """None if no scheme fits, or if the new keys were not kept."""
    unattributed: int | None = None
    """From `invalidate`: how many entries stay although they may match a selector."""


def plan_migration(
    audit: Audit,
    options: ScanOptions,
    like: PathLike | None = None,
    same_layout: bool = False,
    model_name: str | None = None,
) -> Planned:
    explanation, coverage = audit.explanation, tuple(_coverage_notices(audit, options))
    if explanation is None:
        return Planned(carry_nothing(len(audit.status)), coverage)
    old, new, facts, moved = explanation.old, explanation.new, explanation.facts, explanation.moved
    if old.reach != new.reach:
        raise InputError(
            f"--to {new}: its lookahead differs from that of {scheme_label(str(old))}, so its "
            "pages depend on other tokens and none can be migrated. Start that release on an "
            "empty cache"
        )
    upgrade = Upgrade(old, new, Path(like) if like else None, same_layout, model_name)
    destination = audit.target.destination(upgrade)
    writers = [scheme for scheme in explanation.generations if scheme != new] or [new]
    unproven = audit.model_check.unproven if audit.model_check else False
    plan = plan_rekeying(
        facts,
        explanation.judgement,
        writers,
        moved or new,
        destination.reform,
        unproven,
        audit.target.halves,
    )
    if destination.unnamed_refusal and UNNAMED in plan.dropped:
        refusals = (*destination.refusals, destination.unnamed_refusal)
        destination = replace(destination, refusals=refusals)
    notices = (
        *event_limits(audit, explanation),
        *(Notice("new-names", text) for text in destination.warnings if options.to_scheme),
        *(Notice("new-names", text) for text in destination.refusals),
        *_not_carried(plan),
        *coverage,
    )
    if (keys := facts.blocks.new_keys) is None:
        return Planned(plan, notices, destination)
    keys = keys.take(plan.block, axis=0) if len(keys) else audit.target.entries.keys
    renaming = Renaming(
        new, plan.carried, keys, plan.form, plan.forms, moved.move if moved else None
    )
    return Planned(plan, notices, destination, renaming)


def _not_carried(plan: Plan) -> Iterator[Notice]:
    for why, count in plan.dropped.items():
        if why != PARTIAL:  # `event_limits` says so, with the remedy
            yield Notice(
                "not-carried", f"Sound entries that a migration drops because {why}: {count:,}."
            )


def _coverage_notices(audit: Audit, options: ScanOptions) -> Iterator[Notice]:
    total, explained = len(audit.status), np.count_nonzero(audit.status != Status.UNKNOWN)
    if not total and not any(each.code == "no-scheme" for each in audit.notices):
        yield Notice("no-entries", f"No entry was found in {audit.target.label}.", is_doubt=True)
    elif audit.explanation and explained / total < options.min_coverage:
        text = (
            f"The evidence explains {explained:,} of {total:,} entries, which is below "
            f"--min-coverage {options.min_coverage:g}. Add the missing requests to the log, with "
            "their output tokens."
        )
        yield Notice("low-coverage", text + text_caveat(audit.evidence), is_doubt=True)


def obstacles(audit: Audit, planned: Planned, *, lacks_trust: bool) -> Iterator[str]:
    """Why a migration could carry a poisoned page, or lose sound ones for no reason."""
    doubts = [each for each in (*audit.notices, *planned.notices) if each.is_doubt]
    codes, explanation = {doubt.code for doubt in doubts}, audit.explanation
    if explanation and codes == {"no-entries"}:
        return
    yield from (doubt.text for doubt in doubts)
    if explanation is None:
        return
    yield from planned.destination.obstacles if planned.destination else ()
    if "low-coverage" in codes:
        yield f"To migrate anyway and drop the unknown entries, lower --min-coverage. {_START_COLD}"
    new = explanation.moved or explanation.new
    refusal = explanation.facts.blocks.refusals.get((new, "lora_path"))
    if refusal and UNHASHABLE in planned.plan.dropped:
        yield (
            f"{refusal.location}: {refusal.reason} under {scheme_label(str(explanation.new))}, so "
            "the adapter's pages would be lost. Pass --adapter-path NAME=PATH, with the path that "
            "the engine loads it from."
        )
    if lacks_trust:
        remedy = (
            "Pass --trust-log if the evidence has every request since the cache was empty"
            if audit.has_history
            else "A snapshot's index does not list evicted entries. Pass a log of every request "
            "since the cache was empty with --requests, and add --trust-log"
        )
        yield (
            f"{scheme_label(str(explanation.old))} can give two namespaces the same key, and the "
            "cache does not record who wrote each page. A request that is missing from the "
            f"evidence could have poisoned any of them. {remedy}. {_START_COLD}"
        )


def refuse_if_unsafe(
    audit: Audit, planned: Planned, result: ScanResult, options: MigrateOptions
) -> None:
    """A dry run only reports obstacles. It still fails if the new release can use no page."""
    if planned.destination and planned.destination.refusals:
        raise InputError(" ".join(planned.destination.refusals))
    lacks_trust = result.needs_trust and not (options.trust_log and audit.has_history)
    reasons = list(obstacles(audit, planned, lacks_trust=lacks_trust))
    if reasons and not options.dry_run:
        raise NotEnoughEvidence("\n".join(["nothing was migrated.", *reasons]))


def changes_of(audit: Audit, planned: Planned) -> Changes | None:
    """None if the target is read-only, or if no scheme fits."""
    if not (planned.renaming and planned.destination):
        return None
    return audit.target.changes(planned.renaming, planned.destination)


def write_entries(audit: Audit, planned: Planned, options: ScanOptions) -> None:
    """Writes `--entries`. Names can contain salts, so only the owner may read the file."""
    if options.entries is not None:
        lines = _entry_lines(
            audit.target.entries, audit.status, planned.plan.action, planned.renaming
        )
        write_output(Path(options.entries), lines, private=True)


def _entry_lines(
    entries: Entries, status: Codes, action: Codes, renaming: Renaming | None
) -> Iterator[bytes]:
    statuses, actions = ([kind.name.lower() for kind in kinds] for kinds in (Status, Action))
    for entry, (its_status, its_action) in enumerate(zip(status, action, strict=True)):
        line: dict[str, str | None] = {
            "key": entries.key(entry).hex(),
            "name": entries.name_as_given(entry),
            "status": statuses[its_status],
            "action": actions[its_action],
            "new_key": None,
            "new_name": None,
        }
        if renaming and renaming.carried[entry]:
            new_name = line["name"] if its_action == Action.KEEP else renaming.name(entry)
            line |= {"new_key": renaming.key(entry).hex(), "new_name": new_name}
        yield json.dumps(line).encode() + b"\n"
