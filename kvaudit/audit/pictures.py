"""Computes the HTML report's charts: entry counts, colliding groups and prefix trees."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kvaudit.audit.blocks import Scopes
from kvaudit.audit.labels import Labels
from kvaudit.audit.statuses import Facts, Judgement
from kvaudit.core.columns import NONE, Ids, Mask, below, marked, subtree_sums, tops
from kvaudit.core.entries import UNSAFE, Action, Codes, Status
from kvaudit.core.findings import Finding
from kvaudit.core.results import Branch, Holding, Meeting, Member, Rest, Tree
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Scope

NAMESPACES_SHOWN = 10
MEETINGS_SHOWN = 5
MEMBERS_SHOWN = 5
TREES_SHOWN = 3
LEVELS_SHOWN = 3
LEAVES_SHOWN = 3
NAMES_SHOWN = 3

GroupNumbers = Mapping[str, int]
"""For each namespace that collides under a scheme, the number of its group."""


def fates(status: Codes, action: Codes) -> dict[str, dict[str, int]]:
    """Entry counts by status, and then by action."""
    table = _cross_table(status, len(Status), action, len(Action))
    return {s.name.lower(): {a.name.lower(): int(table[s, a]) for a in Action} for s in Status}


def holdings(facts: Facts, judgement: Judgement, action: Codes, label: Labels) -> Iterator[Holding]:
    """Entry counts for the namespaces that lose the most entries, and then for all the rest."""
    scopes, scope = _entry_scopes(facts, judgement)
    firsts = np.unique(scopes.namespace, return_index=True)[1]
    several, nobody = len(firsts), len(firsts) + 1
    holder = np.append(scopes.namespace, nobody)[scope]
    holder[judgement.status == Status.SHARED] = several
    entries = _cross_table(holder, nobody + 1, judgement.status, len(Status))
    lost = np.bincount(holder[action == Action.INVALIDATE], minlength=nobody + 1)

    total = entries.sum(axis=1)
    order = np.lexsort((-total, -entries[:, UNSAFE].sum(axis=1), -lost))
    order = order[(order < several) & (total[order] > 0)]
    named = len(order) if len(order) <= NAMESPACES_SHOWN else NAMESPACES_SHOWN - 1
    rows = [(label(scopes.values[firsts[each]]), [each]) for each in order[:named]]
    rows += [
        (f"{len(order) - named:,} more namespaces", order[named:].tolist()),
        ("keys that two blocks share", [several]),
        ("no known namespace", [nobody]),
    ]
    for name, holders in rows:
        if (counts := entries[holders].sum(axis=0)).any():
            by_status = {status.name.lower(): int(counts[status]) for status in Status}
            yield Holding(name, by_status, int(lost[holders].sum()))


def _entry_scopes(facts: Facts, judgement: Judgement) -> tuple[Scopes, Ids]:
    """A table of scopes, and each entry's index into it, or NONE."""
    if facts.index is not None:
        records = facts.index.observed.records
        return Scopes(records.scopes, ()), records.scope
    blocks = facts.blocks
    return blocks.scopes, np.append(blocks.scope, np.int32(NONE))[judgement.block]


def _cross_table(row: np.ndarray, rows: int, column: Codes, columns: int) -> np.ndarray:
    cell = row.astype(np.intp) * columns + column
    return np.bincount(cell, minlength=rows * columns).reshape(rows, columns)


def meetings(
    computed: Mapping[str, Sequence[Finding]], others: Iterable[Finding]
) -> tuple[tuple[Meeting, ...], int]:
    """The groups of colliding namespaces with the most entries, and how many more there are.

    `computed` are the findings of the old scheme, and of the new one if it differs. `others` may
    add groups that only events, an index or the engine in front show.
    """
    groups = {scheme: list(_collision_findings(findings)) for scheme, findings in computed.items()}
    group_numbers = {
        scheme: {name: number for number, group in enumerate(each) for name in group.namespaces}
        for scheme, each in groups.items()
    }
    found: list[Finding] = []
    drawn: dict[str, set[int]] = defaultdict(set)

    def add(group: Finding) -> None:
        # Draw a group once, even if it collides under both schemes and in the events too.
        if containing := set.intersection(*(drawn[name] for name in group.namespaces)):
            known = found[min(containing)]
            found[min(containing)] = replace(known, entries=max(known.entries, group.entries))
            return
        for name in group.namespaces:
            drawn[name].add(len(found))
        found.append(group)

    for each in groups.values():
        for group in each:
            add(group)
    tried = len(found)
    for group in _collision_findings(others):
        add(group)

    def drawing(number: int) -> Meeting:
        group = found[number]
        if number < tried:
            return _meeting(group, *group_numbers.items())
        return _meeting(group, (group.scheme, dict.fromkeys(group.namespaces, 0)))

    worst = sorted(range(len(found)), key=lambda n: (-found[n].entries, -len(found[n].namespaces)))
    return tuple(map(drawing, worst[:MEETINGS_SHOWN])), len(worst[MEETINGS_SHOWN:])


def _collision_findings(findings: Iterable[Finding]) -> Iterator[Finding]:
    for finding in findings:
        is_collision = finding.rule in ("namespace-collision", "foreign-prefix") and finding.impact
        if is_collision and len(finding.namespaces) > 1:
            yield finding


def _meeting(
    group: Finding,
    old: tuple[str | None, GroupNumbers],
    new: tuple[str | None, GroupNumbers] = (None, {}),
) -> Meeting:
    (old_scheme, before), (new_scheme, after) = old, new
    names = group.namespaces
    named = len(names) if len(names) <= MEMBERS_SHOWN else MEMBERS_SHOWN - 1
    members = [Member(name, before.get(name), after.get(name)) for name in names[:named]]
    if rest := names[named:]:
        met = (next((side[n] for n in rest if n in side), None) for side in (before, after))
        members.append(Member(f"and {len(rest):,} more", *met))
    return Meeting(tuple(members), len(names), group.entries, group.impact, old_scheme, new_scheme)


def prefix_trees(
    facts: Facts, status: Codes, schemes: Sequence[Scheme], label: Labels
) -> tuple[tuple[Tree, ...], int]:
    """The prefix trees with the most unsafe entries, and how many more there are."""
    if not ((schemes or facts.recorded) and np.isin(status, UNSAFE).any()):
        return (), 0
    rows = _Rows.of(facts, status, schemes)
    runs = _Runs.of(rows, facts, status)
    # A shared key is the cause even if its entry has been evicted since.
    is_bad = (runs.is_unsafe | runs.is_shared) & (runs.unsafe_below > 0)
    causes = np.flatnonzero(is_bad & ~below(runs.parent, is_bad))
    top = np.where(runs.parent[causes] == NONE, causes, runs.parent[causes])
    unsafe = np.bincount(top, runs.unsafe_below[causes])
    worst = np.argsort(-unsafe, kind="stable")[: np.count_nonzero(unsafe)].tolist()
    builder = _TreeBuilder(rows, runs, label)
    trees = (
        Tree(builder.branch(run), _blocks_before(runs, run), int(runs.unsafe_below[run]))
        for run in worst[:TREES_SHOWN]
    )
    return tuple(trees), len(worst[TREES_SHOWN:])


def _blocks_before(runs: _Runs, run: int) -> int:
    count = 0
    while (run := runs.parent[run]) != NONE:
        count += int(runs.blocks[run])
    return count


@dataclass(frozen=True, eq=False)
class _Rows:
    """The blocks or records to draw. Rows with the same key become one node of a tree."""

    parent: Ids
    key: Ids
    scope: Ids
    scopes: Scopes

    @classmethod
    def of(cls, facts: Facts, status: Codes, schemes: Sequence[Scheme]) -> _Rows:
        """`schemes` are those that explain the entries. Without any, records give the tree."""
        blocks = facts.blocks
        if facts.records_writers or not schemes:
            observed, key = facts.recorded[-1]
            records, key = observed.records, np.where(observed.whole, key, NONE)
            return cls(records.parent, key, records.scope, Scopes(records.scopes, ()))
        # A store may hold several generations, but a tree can show the keys of only one.
        unsafe = marked(facts.key[np.isin(status, UNSAFE)], blocks.key_count)
        scheme = max(schemes, key=lambda each: np.count_nonzero(unsafe[blocks.keys[each]]))
        return cls(blocks.parent, blocks.keys[scheme], blocks.scope, blocks.scopes)

    def scopes_with_key(self, key: int) -> list[Scope]:
        """One scope for each namespace that has a row with this key."""
        scope = self.scope[self.key == key]
        firsts = np.unique(self.scopes.namespace[scope], return_index=True)[1]
        return [self.scopes.values[each] for each in scope[firsts].tolist()]


@dataclass(frozen=True, eq=False)
class _Runs:
    """Chains of blocks that are drawn as one box, with a row for each such run.

    A run ends at a fork, and where the status or the namespaces change.
    """

    parent: Ids
    key: Ids
    """The key of the run's first block."""
    status: Codes
    """NONE if its blocks are not stored."""
    is_shared: Mask
    blocks: np.ndarray
    entries: np.ndarray

    @classmethod
    def of(cls, rows: _Rows, facts: Facts, entry_status: Codes) -> _Runs:
        keys = facts.blocks.key_count + 1
        numbers = np.arange(len(rows.key), dtype=np.int32)
        first = np.full(keys, NONE, np.int32)
        first[rows.key[::-1]] = numbers[::-1]
        is_first = (first[rows.key] == numbers) & (rows.key != NONE)
        key, above = rows.key[is_first], rows.parent[is_first]

        block_of_key = np.full(keys, NONE, np.int32)
        block_of_key[key] = numbers[: len(key)]
        parent = np.where(above < 0, NONE, block_of_key[rows.key[above.clip(0)]])
        status_of_key = np.full(keys, NONE, np.int8)
        status_of_key[facts.key] = entry_status
        status = status_of_key[key]

        namespace = rows.scopes.namespace[rows.scope]
        owner = namespace[is_first]
        later = rows.key[~is_first & (rows.key != NONE) & (namespace != namespace[first[rows.key]])]
        other_claims = np.bincount(block_of_key[later], minlength=len(key))

        children = np.bincount(parent + 1, minlength=len(key) + 1)[parent + 1]
        is_start = (parent == NONE) | (children > 1)
        for column in (status, owner, other_claims):
            is_start |= column != column[parent]
        starts = np.flatnonzero(is_start)
        run = (np.cumsum(is_start, dtype=np.int32) - 1)[tops(np.where(is_start, NONE, parent))]
        stored = block_of_key[facts.key]
        return cls(
            parent=np.append(run, np.int32(NONE))[parent[starts]],
            key=key[starts],
            status=status[starts],
            is_shared=other_claims[starts] > 0,
            blocks=np.bincount(run, minlength=len(starts)),
            entries=np.bincount(run[stored[stored != NONE]], minlength=len(starts)),
        )

    @cached_property
    def is_unsafe(self) -> Mask:
        return np.isin(self.status, UNSAFE)

    @cached_property
    def entries_below(self) -> np.ndarray:
        """The entries in each run and in all its descendants."""
        return subtree_sums(self.parent, self.entries)

    @cached_property
    def unsafe_below(self) -> np.ndarray:
        return subtree_sums(self.parent, self.entries * self.is_unsafe)


class _TreeBuilder:
    def __init__(self, rows: _Rows, runs: _Runs, label: Labels) -> None:
        self._rows, self._runs, self._label = rows, runs, label

    def branch(self, run: int, levels: int = LEVELS_SHOWN, leaves: int = LEAVES_SHOWN) -> Branch:
        """The tree from `run` down, cut to `levels` and `leaves`. What is cut becomes a `Rest`."""
        runs = self._runs
        children = self._children(run)
        count = min(len(children), leaves) if levels > 1 else 0
        shown, hidden = children[:count].tolist(), children[count:]
        shares = map(len, np.array_split(range(leaves), max(count, 1)))
        drawn = [self.branch(c, levels - 1, share) for c, share in zip(shown, shares, strict=False)]
        entries, unsafe = runs.entries_below[hidden].sum(), runs.unsafe_below[hidden].sum()
        scopes = self._rows.scopes_with_key(runs.key[run])
        return Branch(
            blocks=int(runs.blocks[run]),
            status=None if runs.status[run] == NONE else Status(runs.status[run]).name.lower(),
            names=tuple(map(self._label, scopes[:NAMES_SHOWN])),
            namespaces=len(scopes),
            children=tuple(drawn),
            rest=Rest(len(hidden), int(entries), int(unsafe)) if len(hidden) else None,
        )

    def _children(self, run: int) -> np.ndarray:
        """The children that lead to an entry, those with the most unsafe entries first."""
        runs = self._runs
        children = np.flatnonzero((runs.parent == run) & (runs.entries_below > 0))
        order = np.lexsort((-runs.entries_below[children], -runs.unsafe_below[children]))
        return children[order]
