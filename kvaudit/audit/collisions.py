"""Writes the findings for keys that two blocks share.

Two namespaces collide if they get one key for the same tokens, on a prompt in the evidence or on
the made-up prompt of a `Trial`. Each group of colliding namespaces is one finding.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from kvaudit.audit.blocks import distinct_pairs
from kvaudit.audit.claims import colliding_rows, owners
from kvaudit.audit.labels import NOUNS, Labels, listing
from kvaudit.audit.statuses import Facts
from kvaudit.audit.trials import Trial
from kvaudit.core.columns import Ids, Mask, marked
from kvaudit.core.findings import CONSEQUENCES, MAX_LOCATIONS, Finding, Impact
from kvaudit.core.request import Location
from kvaudit.core.scheme import Kind, Scheme
from kvaudit.core.scope import Scope

MAX_PAIRS_EXPLAINED = 50


@dataclass
class CollisionGroup:
    """Scopes that collide under one scheme, directly or through another member."""

    members: list[int]
    """Scope ids, like those in `pairs`."""
    pairs: list[tuple[int, int]] = field(default_factory=list)
    entries: int = 0
    locations: list[Location] = field(default_factory=list)


@dataclass(frozen=True)
class CollidingRows:
    """The rows whose key under a scheme belongs to a different block too."""

    scheme: Scheme
    rows: np.ndarray
    others: Ids
    """For each of `rows`, the row of that other block."""
    same_content: Mask
    """Whether the two have the same tokens and media, so that only their namespaces differ."""

    @classmethod
    def under(cls, facts: Facts, scheme: Scheme, owner: Ids | None = None) -> CollidingRows:
        blocks = facts.blocks
        if scheme not in blocks.keys:  # only a trial has used this scheme
            nothing = np.empty(0, np.int32)
            return cls(scheme, nothing, nothing, nothing.astype(np.bool_))
        owner = owners(blocks, [scheme]) if owner is None else owner
        rows = colliding_rows(blocks, scheme, owner)
        others = owner[blocks.keys[scheme][rows]]
        return cls(scheme, rows, others, blocks.content[rows] == blocks.content[others])


def collision_groups(facts: Facts, colliding: CollidingRows, trial: Trial) -> list[CollisionGroup]:
    """Groups the scopes that collide, on the trial's prompt or on a prompt in the evidence."""
    blocks, scopes = facts.blocks, facts.blocks.scopes
    rows, others = colliding.rows[colliding.same_content], colliding.others[colliding.same_content]
    tried = dict.fromkeys(trial.colliding_pairs(scopes.values))
    pairs = [(a, b) for a, b in tried if not scopes.agree(scopes.values[a], scopes.values[b])]
    pairs += distinct_pairs(blocks.scope[others], blocks.scope[rows])[0]
    found, group_of = _connected_components(sorted(set(pairs)), scopes.namespace.tolist())

    group = np.array(group_of, np.int32)[blocks.scope[rows]]
    stored = np.zeros(len(found), np.int64)
    if len(rows):
        keys = blocks.keys[colliding.scheme][rows]
        group_of_key = np.zeros(blocks.key_count, np.int32)  # unwritten zeros take no memory
        group_of_key[keys] = group
        colliding_entries = facts.key[marked(keys, blocks.key_count)[facts.key]]
        stored = np.bincount(group_of_key[colliding_entries], minlength=len(found))
    origins = blocks.origin(np.concatenate((rows, others))).astype(np.int32)
    for number, origin in distinct_pairs(np.tile(group, 2), origins)[0]:
        if len(found[number].locations) < MAX_LOCATIONS:
            found[number].locations.append(blocks.location(origin))
    for each, count in zip(found, stored.tolist(), strict=True):
        each.entries = count
        each.locations += [at for member in each.members for at in scopes.sightings[member]]
    return found


def _connected_components(
    pairs: list[tuple[int, int]], namespace: list[int]
) -> tuple[list[CollisionGroup], list[int]]:
    """Joins the pairs' namespaces into groups. Also returns each scope's group, or -1."""
    leader = list(range(len(namespace)))

    def find(scope: int) -> int:
        node = namespace[scope]
        while leader[node] != node:
            leader[node] = leader[leader[node]]
            node = leader[node]
        return node

    for first, second in pairs:
        leader[find(second)] = find(first)
    number: dict[int, int] = {}
    for first, _ in pairs:
        number.setdefault(find(first), len(number))
    found = [CollisionGroup([]) for _ in number]
    group_of = [number.get(find(scope), -1) for scope in range(len(namespace))]
    for scope, group in enumerate(group_of):
        if group >= 0:
            found[group].members.append(scope)
    for pair in pairs:
        found[group_of[pair[0]]].pairs.append(pair)
    return found, group_of


def impact(pairs: Sequence[tuple[Scope, Scope]], kind: Kind = "storage") -> Impact:
    """What a cache hit between these colliding scopes would cause."""
    if kind == "event":
        return "misrouting"
    return "leak" if all(a.may_share_adapter_with(b) for a, b in pairs) else "wrong output"


def collision_findings(
    facts: Facts, group: CollisionGroup, trial: Trial, label: Labels, *, upgrade: str | None
) -> Iterator[Finding]:
    """The group's `namespace-collision`, and an `order-blind` if two members swap values.

    `upgrade` is set if the cache ends up under this scheme. It is the subject of the sentence
    "... does not fix it", such as "Upgrading".
    """
    values = facts.blocks.scopes.values
    pairs = [(values[a], values[b]) for a, b in group.pairs]
    names = tuple(dict.fromkeys(label(values[member]) for member in group.members))
    reasons = dict.fromkeys(trial.collision_reason(*pair) for pair in pairs[:MAX_PAIRS_EXPLAINED])
    # Drop "the key leaves out the adapter" if "... the adapter and salt" is there too.
    reasons = {a: None for a in reasons if not any(_says_more(b, a) for b in reasons)}
    effect = impact(pairs, trial.scheme.kind)
    fault = f"get the same key for the same tokens: {'; '.join(list(reasons)[:3])}."
    fault += f" {CONSEQUENCES[effect]}"
    if upgrade:
        fault += f" {upgrade} does not fix it"
        separator = trial.separating_field(*pairs[0])
        # Tags are not escaped, so punctuation in them can still collide.
        caveat = ", using only letters and digits" if separator == "tags" else ""
        fault += f". Give each of them its own {NOUNS[separator]}{caveat}." if separator else "."
    locations = tuple(dict.fromkeys(group.locations))[:MAX_LOCATIONS]
    scheme = str(trial.scheme)
    yield Finding(
        "namespace-collision",
        scheme,
        f"{listing(names)} {fault}",
        locations,
        names,
        effect,
        group.entries,
        pattern=f"The namespaces on each line {fault}",
    )

    swapped = [pair for pair in pairs if trial.swapped(*pair) and _hashes_both(trial, *pair)]
    if swapped:
        names = tuple(map(label, swapped[0]))
        message = (
            f"{listing(names)} have the same two values in swapped fields, and get the same key."
        )
        effect = impact(swapped, trial.scheme.kind)
        yield Finding("order-blind", scheme, message, locations, names, effect)


def _says_more(reason: str, other: str) -> bool:
    return set(reason.replace(",", "").split()) > set(other.replace(",", "").split())


def _hashes_both(trial: Trial, first: Scope, second: Scope) -> bool:
    """Whether the scheme hashes these values at all. If not, their order is not the fault."""
    return not (trial.share_a_key(first, Scope()) or trial.share_a_key(second, Scope()))


def content_findings(facts: Facts, colliding: CollidingRows) -> Iterator[Finding]:
    """A `content-blind` finding, if blocks with different tokens or media share a key."""
    blocks, differs = facts.blocks, ~colliding.same_content
    if not differs.any():
        return
    rows = colliding.rows[differs]
    keys = blocks.keys_of([colliding.scheme], rows)
    origins = np.unique(blocks.origin(np.concatenate((rows, colliding.others[differs]))))
    reason = "" if colliding.scheme.chained else " A block's key ignores the blocks before it."
    yield Finding(
        "content-blind",
        str(colliding.scheme),
        "Prefixes with different tokens or media get the same key. "
        f"Keys affected: {np.count_nonzero(keys):,}." + reason,
        tuple(blocks.location(origin) for origin in origins[:MAX_LOCATIONS].tolist()),
        impact="misrouting" if colliding.scheme.kind == "event" else "wrong output",
        entries=int(np.count_nonzero(keys[facts.key])),
        cause="other-content" if colliding.scheme.chained else "unchained",
    )
