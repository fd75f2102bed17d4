"""Writes the findings of a scan: a scheme's faults, collisions that records show, and damage."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kvaudit.audit.blocks import Scopes, distinct_pairs
from kvaudit.audit.claims import owners
from kvaudit.audit.collisions import (
    CollidingRows,
    collision_findings,
    collision_groups,
    content_findings,
    impact,
)
from kvaudit.audit.labels import Labels, listing
from kvaudit.audit.observed import Observed
from kvaudit.audit.statuses import Facts, Index
from kvaudit.audit.trials import STRONG_KEY_BYTES, Trial, fields_reversed, tags_reversed
from kvaudit.core.columns import NONE, Ids, Mask
from kvaudit.core.entries import Entries
from kvaudit.core.findings import CONSEQUENCES, MAX_LOCATIONS, Finding
from kvaudit.core.results import SchemeSummary
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Scope

_UNEXPLAINED_COLLISION = (
    "The engine holds two different blocks under the same hash, so the hash leaves out a field. "
    "To find out which, pass the full request log with --requests."
)


@dataclass(frozen=True)
class SchemeReport:
    summary: SchemeSummary
    findings: list[Finding]


def scheme_report(
    facts: Facts, trial: Trial, label: Labels, *, upgrade: str | None
) -> SchemeReport:
    """One scheme's faults, for the scopes and prompts in the evidence.

    `upgrade` is passed to `collision_findings`.
    """
    scopes, scheme = facts.blocks.scopes, trial.scheme
    colliding_rows = CollidingRows.under(facts, scheme)
    groups = collision_groups(facts, colliding_rows, trial)
    findings = [
        finding
        for group in groups
        for finding in collision_findings(facts, group, trial, label, upgrade=upgrade)
    ]
    findings += content_findings(facts, colliding_rows)
    sensitive = _order_sensitive(scopes, trial)
    for cause, members in sensitive.items():
        names = tuple(dict.fromkeys(label(scopes.values[member]) for member in members))
        seen = [at for member in members for at in scopes.sightings[member]][:MAX_LOCATIONS]
        message = (
            f"The keys of {listing(names)} depend on {cause}, so equal requests miss the cache."
        )
        findings.append(Finding("order-sensitive", str(scheme), message, tuple(seen), names))

    def count(members: Sequence[Sequence[int]]) -> int:
        return len({scopes.namespace[member] for each in members for member in each})

    colliding = count([group.members for group in groups])
    return SchemeReport(
        SchemeSummary(str(scheme), colliding, count(list(sensitive.values()))), findings
    )


def _order_sensitive(scopes: Scopes, trial: Trial) -> dict[str, list[int]]:
    """The scopes whose keys change with an irrelevant order, grouped by which order it is."""
    found: dict[str, list[int]] = {}
    for number, scope in enumerate(scopes.values):
        # Two guessed ids mean two adapters, not one adapter that was loaded twice.
        first = scope if "lora_id" in scope.unknown else scopes.spellings[scope.namespace][0]
        first_id = first.get("lora_id")
        with_first_id = Scope(
            tuple(
                (name, first_id if name == "lora_id" and first_id is not None else value)
                for name, value in scope.fields
            )
        )
        for cause, variant in (
            ("the order of the request's fields", fields_reversed(scope)),
            ("the order of the request's tags", tags_reversed(scope)),
            ("the order in which adapters were loaded", with_first_id),
        ):
            if trial.keys(scope) and trial.keys(variant) and not trial.share_a_key(scope, variant):
                found.setdefault(cause, []).append(number)
    return found


def mixed_generation_findings(
    facts: Facts, trials: Sequence[Trial], label: Labels
) -> Iterator[Finding]:
    """Collisions between generations: one block's old key equals another block's new key."""
    owner = owners(facts.blocks, [trial.scheme for trial in trials])
    for trial in trials:
        colliding_rows = CollidingRows.under(facts, trial.scheme, owner)
        yield from content_findings(facts, colliding_rows)
        for group in collision_groups(facts, colliding_rows, trial):
            yield from collision_findings(facts, group, trial, label, upgrade=None)


def weak_key_findings(scheme: Scheme) -> Iterator[Finding]:
    if scheme.key_size < STRONG_KEY_BYTES:
        message = (
            f"Keys have only {8 * scheme.key_size} bits, so a tenant can construct a collision."
        )
        yield Finding("weak-key", str(scheme), message, cause="short-key")


def observed_findings(
    observed: Observed, scheme: str | None, label: Labels, explained: Mask | bool
) -> Iterator[Finding]:
    """Findings that records show without a scheme: a foreign parent, or two blocks with one key.

    `explained` marks the records whose key a finding about the scheme already covers.
    """
    records = observed.records
    yield from _pair_findings(
        observed,
        observed.has_foreign_parent,
        records.parent,
        ("foreign-prefix", scheme, "A block of {} was stored on top of a block of {}."),
        label,
    )
    yield from _pair_findings(
        observed,
        (observed.collides_with != NONE) & np.logical_not(explained),
        observed.collides_with,
        ("namespace-collision", scheme, "{} and {} each stored a block under the same key."),
        label,
    )


def _pair_findings(
    observed: Observed, chosen: Mask, other: Ids, kind: tuple[str, str | None, str], label: Labels
) -> Iterator[Finding]:
    """A finding for each pair of namespaces among the `chosen` records and their `other` records.

    `kind` is the rule, the scheme, and a sentence with a place for each of the two labels.
    """
    records = observed.records
    rule, scheme, template = kind
    rows = np.flatnonzero(chosen)
    first: dict[object, int] = {}  # all spellings of a namespace go into one finding
    firsts = [first.setdefault((s.namespace, s.unknown), n) for n, s in enumerate(records.scopes)]
    scope = np.array(firsts, np.int32)[records.scope]
    pairs, pair_of_row = distinct_pairs(scope[rows], scope[other[rows]])
    by_pair = np.split(
        rows[np.argsort(pair_of_row, kind="stable")], np.cumsum(np.bincount(pair_of_row))[:-1]
    )
    for (ours, theirs), found in zip(pairs, by_pair, strict=False):
        scopes = records.scopes[ours], records.scopes[theirs]
        names, effect = tuple(map(label, scopes)), impact([scopes])
        locations = dict.fromkeys(map(records.location, found[:MAX_LOCATIONS].tolist()))
        if scopes[0].agrees_with(scopes[1]):
            yield Finding(
                rule,
                None,
                _UNEXPLAINED_COLLISION,
                tuple(locations),
                entries=len(found),
                cause="hidden-twins",
            )
            continue
        message = f"{template.format(*names)} {CONSEQUENCES[effect]}"
        pattern = f"{template.format('the first', 'the second')} {CONSEQUENCES[effect]}"
        pattern = f"On each line: {pattern[0].lower()}{pattern[1:]}"
        yield Finding(rule, scheme, message, tuple(locations), names, effect, len(found), pattern)


def flagged_findings(observed: Observed, scheme: str | None, label: Labels) -> Iterator[Finding]:
    """A finding for pages that are marked foreign although all their ancestors are their own."""
    records = observed.records
    if records.foreign is None:
        return
    rows = np.flatnonzero(records.foreign & ~observed.on_foreign_chain)
    if len(rows):
        scopes = np.unique(records.scope[rows]).tolist()
        names = tuple(dict.fromkeys(label(records.scopes[scope]) for scope in scopes))
        message = f"Pages of {listing(names)} were built from KV of another namespace."
        locations = tuple(map(records.location, rows[:MAX_LOCATIONS].tolist()))
        yield Finding("foreign-prefix", scheme, message, locations, names, entries=len(rows))


def damage_findings(entries: Entries, index: Index | None, scheme: str | None) -> Iterator[Finding]:
    faults = [("wrong-bytes", "pages are missing, truncated or corrupt", entries.damaged)]
    if index is not None:
        faults.append(("wrong-key", "key does not match their line in the index", index.miskeyed))
    for cause, fault, damaged in faults:
        rows = np.flatnonzero(damaged)
        if len(rows):
            lines = rows[:MAX_LOCATIONS].tolist()
            locations = map(index.observed.records.location, lines) if index else ()
            message = f"Entries whose {fault}: {len(rows):,}. Pass --entries FILE to list them."
            yield Finding(
                "damaged-entry", scheme, message, tuple(locations), entries=len(rows), cause=cause
            )
