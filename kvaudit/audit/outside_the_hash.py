"""Writes the findings for faults that occur before the store's hash.

These are a field that a request lacked or a gateway dropped, a model input that keys leave out, and
a collision in the prefix cache of the engine in front.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from kvaudit.audit import engine_pool
from kvaudit.audit.blocks import Blocks
from kvaudit.audit.claims import KV_CHANGING_FIELDS, descendants, keys_with_two_values
from kvaudit.audit.collisions import impact
from kvaudit.audit.dropped_fields import smallest_drops
from kvaudit.audit.labels import NOUNS, Labels, listing
from kvaudit.audit.statuses import Facts
from kvaudit.audit.trials import Trial
from kvaudit.core.columns import NONE, marked, tops
from kvaudit.core.findings import CONSEQUENCES, MAX_LOCATIONS, Finding, Impact
from kvaudit.core.request import Location
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Scope


def dropped_field_findings(
    facts: Facts, scheme: Scheme, label: Labels, hint: str = ""
) -> Iterator[Finding]:
    for parts, dropped in smallest_drops(facts.dropped):
        lost = listing(NOUNS.get(part, part) for part in parts)
        verb = "is" if len(parts) == 1 and parts != ("tags",) else "are"
        names = tuple(dict.fromkeys(map(label, dropped.scopes)))
        keys = marked(np.fromiter(dropped.matched, np.int32), facts.blocks.key_count)
        effect: Impact = "wrong output" if "adapter" in parts else "leak"
        yield Finding(
            "field-dropped",
            str(scheme),
            f"Stored keys match requests of {listing(names)} only when the {lost} {verb} left "
            f"out. A gateway, a connector or an API route drops the {lost} before hashing, so "
            "these requests share pages with requests that have none. Requests that may be "
            f"affected: {dropped.requests:,}. If the same prompts were also sent without the "
            f"{lost}, add those requests to the log.{hint}",
            tuple(dict.fromkeys(dropped.locations)),
            names,
            "misrouting" if scheme.kind == "event" else effect,
            int(np.count_nonzero(keys[facts.key])),
        )


def producer_conflict(
    facts: Facts, schemes: Sequence[Scheme], field: str
) -> tuple[int, tuple[Location, ...]]:
    """Looks for keys that are claimed with two values of a `Producer` field.

    Returns how many entries have or descend from such a key, and where the requests are.
    """
    blocks = facts.blocks
    keys = keys_with_two_values(blocks, schemes, field)
    if not keys.any():
        return 0, ()
    affected = (keys | descendants(blocks, schemes, keys))[facts.key]
    rows = np.flatnonzero(blocks.rows_claiming(schemes, keys))
    return int(np.count_nonzero(affected)), _locations(blocks, rows)


def producer_findings(facts: Facts, schemes: Sequence[Scheme]) -> Iterator[Finding]:
    for field in KV_CHANGING_FIELDS:
        entries, locations = producer_conflict(facts, schemes, field)
        if entries:
            message = (
                f"Requests that differ in {field} get the same key, although the model computes "
                f"different KV for each. If {field} does not change the KV on your server, pass "
                f"--field {field}=- to ignore it."
            )
            scheme = str(schemes[0])
            yield Finding(
                "field-dropped",
                scheme,
                message,
                locations,
                (),
                "wrong output",
                entries,
                cause=field,
            )


def pool_findings(
    facts: Facts, schemes: Sequence[Scheme], label: Labels, engine: str
) -> Iterator[Finding]:
    """A finding for each pair of namespaces that collide in `engine`'s own prefix cache."""
    pool = facts.blocks.pool
    if pool is None or not (collisions := list(engine_pool.pool_collisions(pool))):
        return
    blocks, stored = pool.blocks, _entries_by_pool_row(facts, schemes)
    trials = {scheme: Trial(scheme, engine_pool.POOL_BLOCK_SIZE) for scheme, _, _ in collisions}
    for scheme, ours, theirs in collisions:
        first, second = (blocks.scopes.values[blocks.scope[rows[0]]] for rows in (ours, theirs))
        names, effect = (label(first), label(second)), impact([(first, second)])
        rows = np.union1d(ours, theirs)
        reason = trials[scheme].collision_reason(first, second)
        fault = (
            f"share their first block in {engine}'s own prefix cache: {reason}. {engine} then "
            "computed chunks from that block and wrote them to this store. "
            f"{CONSEQUENCES[effect]}"
        )
        yield Finding(
            "namespace-collision",
            scheme.name,
            f"{listing(names)} {fault}",
            _locations(blocks, rows),
            names,
            effect,
            int(stored[rows].sum()),
            pattern=f"The namespaces on each line {fault}",
        )


def _entries_by_pool_row(facts: Facts, schemes: Sequence[Scheme]) -> np.ndarray:
    """For each block of the pool, how many entries have a prefix that starts with it."""
    blocks = facts.blocks
    assert blocks.pool is not None
    chunk, block = blocks.pool.links.T
    pool_row = np.full(len(blocks), NONE, np.int32)
    pool_row[chunk] = block
    by_key = np.full(blocks.key_count + 1, NONE, np.int32)
    for scheme in schemes:
        by_key[blocks.keys[scheme]] = pool_row[tops(blocks.parent)]
    of_entry = by_key[facts.key]
    return np.bincount(of_entry[of_entry != NONE], minlength=len(blocks.pool.blocks))


def _locations(blocks: Blocks, rows: np.ndarray) -> tuple[Location, ...]:
    origins = np.unique(blocks.origin(rows))[:MAX_LOCATIONS]
    return tuple(dict.fromkeys(map(blocks.location, origins.tolist())))


@dataclasses.dataclass
class Requirement:
    """Counts the requests that lack a field which `--require` names."""

    name: str
    """A field of a scope, or `adapter` for any of the adapter's."""
    lacking: int = 0
    locations: dict[Location, None] = dataclasses.field(default_factory=dict)

    def check(self, requests: Iterable[tuple[Scope, Location | None]]) -> None:
        for scope, location in requests:
            value = scope.namespace.adapter if self.name == "adapter" else scope.get(self.name)
            is_unknown = ("lora_name" if self.name == "adapter" else self.name) in scope.unknown
            if value is None and not is_unknown:  # an unknown field is the log's doubt
                self.lacking += 1
                if location and len(self.locations) < MAX_LOCATIONS:
                    self.locations[location] = None

    def findings(self) -> Iterator[Finding]:
        if self.lacking:
            noun = NOUNS.get(self.name, self.name)
            yield Finding(
                "missing-scope",
                None,
                f"Requests with no {noun}: {self.lacking:,}. Whoever sent them, they share cached "
                "pages with each other if their other fields are equal.",
                tuple(self.locations),
                fields=(self.name,),
            )
