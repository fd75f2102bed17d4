"""From a survey to a plan, and from a plan to a new cache."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from kvaudit.core.entries import Action, Codes, Entries, Status
from kvaudit.core.errors import InputError, NotEnoughEvidence
from kvaudit.core.results import ScanResult
from kvaudit.migration.plan import UNHASHABLE, UNNAMED, Plan, carry_nothing, plan_migration
from kvaudit.pipeline.judge import Survey
from kvaudit.pipeline.notices import event_limits
from kvaudit.pipeline.options import Options
from kvaudit.stores.target import Destination, Renaming, Upgrade

FLUSH = "or empty the cache and start cold, which is always safe"


@dataclass(frozen=True, repr=False, eq=False)
class Migration:
    plan: Plan
    destination: Destination | None = None
    renaming: Renaming | None = None
    """None if no scheme fits, or if the new keys were not kept."""


def prepare(found: Survey, options: Options) -> Migration:
    explanation = found.explanation
    if explanation is None:
        return Migration(carry_nothing(len(found.target.entries)))
    old, new, facts = explanation.old, explanation.new, explanation.facts
    if old.reach != new.reach:
        raise InputError(
            f"--to {new}: its pages depend on other tokens than those of {old}, so none can be "
            "carried. Start that release on an empty cache"
        )
    found.remark(event_limits(explanation, found.evidence))
    like = Path(options.like) if options.like else None
    destination = found.target.destination(Upgrade(old, new, like, options.same_layout))
    writers = [scheme for scheme in explanation.generations if scheme != new] or [new]
    unproven = found.proof.unproven if found.proof else False
    judgement, moved = explanation.judgement, explanation.moved
    plan = plan_migration(facts, judgement, writers, moved or new, destination.reform, unproven)
    if destination.unnamed_refusal and UNNAMED in plan.dropped:
        refusals = (*destination.refusals, destination.unnamed_refusal)
        destination = replace(destination, refusals=refusals)
    found.notes += (*(destination.warnings if options.to_scheme else ()), *destination.refusals)
    keys = facts.blocks.new_keys
    if keys is None:
        return Migration(plan, destination)
    keys = keys.take(plan.block, axis=0) if len(keys) else found.target.entries.keys
    new_scope = moved.move if moved else None
    renaming = Renaming(new, plan.carried, keys, plan.form, plan.forms, new_scope)
    return Migration(plan, destination, renaming)


def require_usable(migration: Migration) -> None:
    """Refuses, in a dry run too, pages that the new release could not use."""
    if migration.destination and migration.destination.refusals:
        raise InputError(" ".join(migration.destination.refusals))


def require_evidence(
    found: Survey, migration: Migration, result: ScanResult, *, trust_log: bool
) -> None:
    """Refuses a migration that could carry a poisoned page, or lose sound ones for no reason."""
    if reasons := objections(found, migration.plan, result, trust_log=trust_log):
        raise NotEnoughEvidence("\n".join(["nothing was migrated.", *reasons]))


def objections(
    found: Survey, plan: Plan, result: ScanResult, *, trust_log: bool
) -> tuple[str, ...]:
    """Why a migration is refused. Empty if it may go ahead."""
    return tuple(_objections(found, plan, result, trust_log))


def _objections(found: Survey, plan: Plan, result: ScanResult, trust_log: bool) -> Iterator[str]:
    if found.explanation and not result.entries["total"] and not found.doubts:
        return
    yield from result.doubts
    if found.explanation is None:
        return
    if len(result.doubts) > len(found.doubts):
        yield f"You can also lower --min-coverage, which drops the unknown entries, {FLUSH}."
    new = found.explanation.moved or found.explanation.new
    refusal = found.explanation.facts.blocks.refusals.get((new, "lora_path"))
    if refusal and UNHASHABLE in plan.dropped:
        yield (
            f"{refusal.location}: {refusal.reason} under {result.to_scheme}, so the adapter's "
            "pages would be lost. Pass --adapter-path NAME=PATH, as the engine is given it."
        )
    if result.needs_trust and not (trust_log and found.evidence.has_history):
        remedy = (
            "Pass --trust-log if the evidence holds every request since the cache was empty"
            if found.evidence.has_history
            else "An index holds only what was not evicted. Pass every request since the cache "
            "was empty with --requests, and --trust-log"
        )
        yield (
            f"{result.from_scheme} can give two namespaces one key, and nothing records who wrote "
            "each page, so a request that is missing from the evidence may have written any of "
            f"them. {remedy}; {FLUSH}."
        )


def entry_lines(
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
