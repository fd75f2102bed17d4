"""Findings about keys that two blocks claim, or would."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from kvaudit.audit.blocks import distinct_pairs
from kvaudit.audit.claims import owners, rivals
from kvaudit.audit.labels import NOUNS, Labels, listing
from kvaudit.audit.statuses import Facts
from kvaudit.audit.trials import Trial
from kvaudit.core.columns import Ids, Mask, marked
from kvaudit.core.findings import CONSEQUENCES, Finding, Impact
from kvaudit.core.request import Location
from kvaudit.core.scheme import Kind, Scheme
from kvaudit.core.scope import Scope

MOST_LOCATIONS = 200
PAIRS_EXPLAINED = 50


@dataclass
class Group:
    """Scopes that meet under one scheme, directly or through each other."""

    members: list[int]
    pairs: list[tuple[int, int]] = field(default_factory=list)
    entries: int = 0
    locations: list[Location] = field(default_factory=list)


@dataclass(frozen=True)
class Contests:
    """Rows whose key under a scheme is also another block's, and that other block's row."""

    scheme: Scheme
    rows: np.ndarray
    others: Ids
    same_content: Mask

    @classmethod
    def none(cls, scheme: Scheme) -> Contests:
        nothing = np.empty(0, np.int32)
        return cls(scheme, nothing, nothing, nothing.astype(np.bool_))

    @classmethod
    def under(cls, facts: Facts, scheme: Scheme, owner: Ids | None = None) -> Contests:
        blocks = facts.blocks
        owner = owners(blocks, [scheme]) if owner is None else owner
        rows = rivals(blocks, scheme, owner)
        others = owner[blocks.keys[scheme][rows]]
        return cls(scheme, rows, others, blocks.content[rows] == blocks.content[others])


def groups(facts: Facts, contests: Contests, trial: Trial) -> list[Group]:
    """Who meets whom: on a made-up prompt, or on the prompts in the evidence."""
    blocks, scopes = facts.blocks, facts.blocks.scopes
    rows, others = contests.rows[contests.same_content], contests.others[contests.same_content]
    tried = dict.fromkeys(trial.meetings(scopes.values))
    pairs = [(a, b) for a, b in tried if not scopes.agree(scopes.values[a], scopes.values[b])]
    pairs += distinct_pairs(blocks.scope[others], blocks.scope[rows])[0]
    found, group_of = _connect(sorted(set(pairs)), scopes.namespace.tolist())

    group = np.array(group_of, np.int32)[blocks.scope[rows]]
    group_of_key = np.full(blocks.key_count, len(found), np.int32)
    if len(rows):
        group_of_key[blocks.keys[contests.scheme][rows]] = group
    stored = np.bincount(group_of_key[facts.key], minlength=len(found))
    origins = blocks.origin(np.concatenate((rows, others))).astype(np.int32)
    for number, origin in distinct_pairs(np.tile(group, 2), origins)[0]:
        if len(found[number].locations) < MOST_LOCATIONS:
            found[number].locations.append(blocks.location(origin))
    for each, count in zip(found, stored.tolist(), strict=False):
        each.entries = count
        each.locations += [at for member in each.members for at in scopes.sightings[member]]
    return found


def _connect(pairs: list[tuple[int, int]], namespace: list[int]) -> tuple[list[Group], list[int]]:
    """Connected components over namespaces, and the component of each scope (-1 for none)."""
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
    found = [Group([]) for _ in number]
    group_of = [number.get(find(scope), -1) for scope in range(len(namespace))]
    for scope, group in enumerate(group_of):
        if group >= 0:
            found[group].members.append(scope)
    for pair in pairs:
        found[group_of[pair[0]]].pairs.append(pair)
    return found, group_of


def impact(pairs: Sequence[tuple[Scope, Scope]], kind: Kind = "storage") -> Impact:
    if kind == "event":
        return "misrouting"
    return "leak" if all(a.may_share_adapter_with(b) for a, b in pairs) else "wrong output"


def collision_findings(
    facts: Facts, group: Group, trial: Trial, label: Labels, *, move: str | None
) -> Iterator[Finding]:
    """`move` is how the cache comes to be under this scheme, if it is the last one."""
    values = facts.blocks.scopes.values
    pairs = [(values[a], values[b]) for a, b in group.pairs]
    names = tuple(dict.fromkeys(label(values[member]) for member in group.members))
    causes = dict.fromkeys(trial.why(*pair) for pair in pairs[:PAIRS_EXPLAINED])
    # "The key leaves out the adapter" says nothing beside "... the adapter and salt".
    causes = {a: None for a in causes if not any(_says_more(b, a) for b in causes)}
    effect = impact(pairs, trial.scheme.kind)
    fault = f"get one key for the same tokens: {'; '.join(list(causes)[:3])}."
    fault += f" {CONSEQUENCES[effect]}"
    if move:
        fault += f" {move} does not fix it"
        separator = trial.separator(*pairs[0])
        plainly = ", in letters and digits" if separator == "tags" else ""  # they are not escaped
        fault += f": give each its own {NOUNS[separator]}{plainly}." if separator else "."
    locations = tuple(dict.fromkeys(group.locations))[:MOST_LOCATIONS]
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

    swapped = [pair for pair in pairs if trial.swapped(*pair) and _told_apart(trial, *pair)]
    if swapped:
        names = tuple(map(label, swapped[0]))
        message = f"{listing(names)} hold the same two values in swapped fields, and get one key."
        effect = impact(swapped, trial.scheme.kind)
        yield Finding("order-blind", scheme, message, locations, names, effect)


def _says_more(cause: str, other: str) -> bool:
    return set(cause.replace(",", "").split()) > set(other.replace(",", "").split())


def _told_apart(trial: Trial, first: Scope, second: Scope) -> bool:
    """Whether the values are hashed at all. If not, their order is beside the point."""
    return not (trial.meet(first, Scope()) or trial.meet(second, Scope()))


def content_findings(facts: Facts, contests: Contests) -> Iterator[Finding]:
    blocks, differs = facts.blocks, ~contests.same_content
    if not differs.any():
        return
    rows = contests.rows[differs]
    keys = marked(blocks.keys[contests.scheme][rows], blocks.key_count)
    origins = np.unique(blocks.origin(np.concatenate((rows, contests.others[differs]))))
    reason = "" if contests.scheme.chained else " The key leaves out the blocks before its own."
    yield Finding(
        "content-blind",
        str(contests.scheme),
        f"Prefixes with other tokens or media share a key ({np.count_nonzero(keys):,} keys)."
        + reason,
        tuple(blocks.location(origin) for origin in origins[:MOST_LOCATIONS].tolist()),
        impact="misrouting" if contests.scheme.kind == "event" else "wrong output",
        entries=int(np.count_nonzero(keys[facts.key])),
        cause="other-content" if contests.scheme.chained else "unchained",
    )
