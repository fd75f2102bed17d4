"""What the HTML report draws: entries by namespace, colliding groups and prefix trees."""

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
ENDS_SHOWN = 3
NAMES_SHOWN = 3

Sides = Mapping[str, int]
"""For each namespace that meets another, the number of its group."""


def fates(status: Codes, action: Codes) -> dict[str, dict[str, int]]:
    table = _crossed(status, len(Status), action, len(Action))
    return {s.name.lower(): {a.name.lower(): int(table[s, a]) for a in Action} for s in Status}


def holdings(facts: Facts, judgement: Judgement, action: Codes, label: Labels) -> Iterator[Holding]:
    """The namespaces that lose most, and then all other entries, each counted once."""
    scopes, scope = _owners(facts, judgement)
    firsts = np.unique(scopes.namespace, return_index=True)[1]
    several, nobody = len(firsts), len(firsts) + 1
    holder = np.append(scopes.namespace, nobody)[scope]
    holder[judgement.status == Status.SHARED] = several
    entries = _crossed(holder, nobody + 1, judgement.status, len(Status))
    lost = np.bincount(holder[action == Action.INVALIDATE], minlength=nobody + 1)

    total = entries.sum(axis=1)
    order = np.lexsort((-total, -entries[:, UNSAFE].sum(axis=1), -lost))
    order = order[(order < several) & (total[order] > 0)]
    named = len(order) if len(order) <= NAMESPACES_SHOWN else NAMESPACES_SHOWN - 1
    rows = [(label(scopes.values[firsts[each]]), [each]) for each in order[:named]]
    rows += [
        (f"{len(order) - named:,} more namespaces", order[named:].tolist()),
        ("keys that two blocks claim", [several]),
        ("no known namespace", [nobody]),
    ]
    for name, holders in rows:
        if (counts := entries[holders].sum(axis=0)).any():
            by_status = {status.name.lower(): int(counts[status]) for status in Status}
            yield Holding(name, by_status, int(lost[holders].sum()))


def _owners(facts: Facts, judgement: Judgement) -> tuple[Scopes, Ids]:
    if facts.index is not None:
        records = facts.index.observed.records
        return Scopes(records.scopes, ()), records.scope
    blocks = facts.blocks
    return blocks.scopes, np.append(blocks.scope, np.int32(NONE))[judgement.block]


def _crossed(row: np.ndarray, rows: int, column: Codes, columns: int) -> np.ndarray:
    cell = row.astype(np.intp) * columns + column
    return np.bincount(cell, minlength=rows * columns).reshape(rows, columns)


def meetings(
    computed: Mapping[str, Sequence[Finding]], others: Iterable[Finding]
) -> tuple[tuple[Meeting, ...], int]:
    """The worst few, and how many are left out.

    `computed` are the findings of the old scheme and, if it is another, of the new.
    """
    groups = {scheme: list(_groups(findings)) for scheme, findings in computed.items()}
    sides = {
        scheme: {name: number for number, group in enumerate(each) for name in group.namespaces}
        for scheme, each in groups.items()
    }
    found: list[Finding] = []
    drawn: dict[str, set[int]] = defaultdict(set)

    def add(group: Finding) -> None:
        # The same namespaces often meet under both schemes, and are seen to meet too.
        if homes := set.intersection(*(drawn[name] for name in group.namespaces)):
            home = found[min(homes)]
            found[min(homes)] = replace(home, entries=max(home.entries, group.entries))
            return
        for name in group.namespaces:
            drawn[name].add(len(found))
        found.append(group)

    for each in groups.values():
        for group in each:
            add(group)
    tried = len(found)
    for group in _groups(others):
        add(group)

    def drawing(number: int) -> Meeting:
        group = found[number]
        if number < tried:
            return _meeting(group, *sides.items())
        return _meeting(group, (group.scheme, dict.fromkeys(group.namespaces, 0)))

    worst = sorted(range(len(found)), key=lambda n: (-found[n].entries, -len(found[n].namespaces)))
    return tuple(map(drawing, worst[:MEETINGS_SHOWN])), len(worst[MEETINGS_SHOWN:])


def _groups(findings: Iterable[Finding]) -> Iterator[Finding]:
    for finding in findings:
        is_meeting = finding.rule in ("namespace-collision", "foreign-prefix") and finding.impact
        if is_meeting and len(finding.namespaces) > 1:
            yield finding


def _meeting(
    group: Finding, old: tuple[str | None, Sides], new: tuple[str | None, Sides] = (None, {})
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
    """Those with the most unsafe entries, and how many are left out."""
    if not ((schemes or facts.recorded) and np.isin(status, UNSAFE).any()):
        return (), 0
    rows = Rows.of(facts, status, schemes)
    runs = Runs.of(rows, facts, status)
    # The key that two namespaces share may be evicted by now, and is still the cause.
    is_bad = (runs.is_unsafe | runs.contested) & (runs.unsafe_below > 0)
    causes = np.flatnonzero(is_bad & ~below(runs.parent, is_bad))
    top = np.where(runs.parent[causes] == NONE, causes, runs.parent[causes])
    unsafe = np.bincount(top, runs.unsafe_below[causes])
    worst = np.argsort(-unsafe, kind="stable")[: np.count_nonzero(unsafe)].tolist()
    pruner = _Pruner(rows, runs, label)
    trees = (
        Tree(pruner.branch(run), _blocks_before(runs, run), int(runs.unsafe_below[run]))
        for run in worst[:TREES_SHOWN]
    )
    return tuple(trees), len(worst[TREES_SHOWN:])


def _blocks_before(runs: Runs, run: int) -> int:
    count = 0
    while (run := runs.parent[run]) != NONE:
        count += int(runs.blocks[run])
    return count


@dataclass(frozen=True, eq=False)
class Rows:
    """Blocks or records. Those that have one key become one block of the forest."""

    parent: Ids
    key: Ids
    scope: Ids
    scopes: Scopes

    @classmethod
    def of(cls, facts: Facts, status: Codes, schemes: Sequence[Scheme]) -> Rows:
        """`schemes` explain the entries. Without any, only what was recorded can place them."""
        blocks = facts.blocks
        if facts.records_writers or not schemes:
            observed, key = facts.recorded[-1]
            records, key = observed.records, np.where(observed.whole, key, NONE)
            return cls(records.parent, key, records.scope, Scopes(records.scopes, ()))
        # A store may hold several generations. One tree can show the keys of one.
        unsafe = marked(facts.key[np.isin(status, UNSAFE)], blocks.key_count)
        scheme = max(schemes, key=lambda each: np.count_nonzero(unsafe[blocks.keys[each]]))
        return cls(blocks.parent, blocks.keys[scheme], blocks.scope, blocks.scopes)

    def claimants(self, key: int) -> list[Scope]:
        """One scope for each namespace that has a row with this key."""
        scope = self.scope[self.key == key]
        firsts = np.unique(self.scopes.namespace[scope], return_index=True)[1]
        return [self.scopes.values[each] for each in scope[firsts].tolist()]


@dataclass(frozen=True, eq=False)
class Runs:
    """Columns over runs. A run ends at a fork, and where the status or the owners change."""

    parent: Ids
    key: Ids
    """Of the first block."""
    status: Codes
    """NONE where nothing is stored."""
    contested: Mask
    blocks: np.ndarray
    entries: np.ndarray

    @classmethod
    def of(cls, rows: Rows, facts: Facts, entry_status: Codes) -> Runs:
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
        rivals = np.bincount(block_of_key[later], minlength=len(key))

        children = np.bincount(parent + 1, minlength=len(key) + 1)[parent + 1]
        is_start = (parent == NONE) | (children > 1)
        for column in (status, owner, rivals):
            is_start |= column != column[parent]
        starts = np.flatnonzero(is_start)
        run = (np.cumsum(is_start, dtype=np.int32) - 1)[tops(np.where(is_start, NONE, parent))]
        stored = block_of_key[facts.key]
        return cls(
            parent=np.append(run, np.int32(NONE))[parent[starts]],
            key=key[starts],
            status=status[starts],
            contested=rivals[starts] > 0,
            blocks=np.bincount(run, minlength=len(starts)),
            entries=np.bincount(run[stored[stored != NONE]], minlength=len(starts)),
        )

    @cached_property
    def is_unsafe(self) -> Mask:
        return np.isin(self.status, UNSAFE)

    @cached_property
    def entries_below(self) -> np.ndarray:
        """The run's own too."""
        return subtree_sums(self.parent, self.entries)

    @cached_property
    def unsafe_below(self) -> np.ndarray:
        return subtree_sums(self.parent, self.entries * self.is_unsafe)


class _Pruner:
    def __init__(self, rows: Rows, runs: Runs, label: Labels) -> None:
        self._rows, self._runs, self._label = rows, runs, label

    def branch(self, run: int, levels: int = LEVELS_SHOWN, ends: int = ENDS_SHOWN) -> Branch:
        """It has at most `levels` levels and `ends` ends, beside what is summed up as a rest."""
        runs = self._runs
        children = self._children(run)
        count = min(len(children), ends) if levels > 1 else 0
        shown, hidden = children[:count].tolist(), children[count:]
        shares = map(len, np.array_split(range(ends), max(count, 1)))
        drawn = [self.branch(c, levels - 1, share) for c, share in zip(shown, shares, strict=False)]
        entries, unsafe = runs.entries_below[hidden].sum(), runs.unsafe_below[hidden].sum()
        claimants = self._rows.claimants(runs.key[run])
        return Branch(
            blocks=int(runs.blocks[run]),
            status=None if runs.status[run] == NONE else Status(runs.status[run]).name.lower(),
            names=tuple(map(self._label, claimants[:NAMES_SHOWN])),
            namespaces=len(claimants),
            children=tuple(drawn),
            rest=Rest(len(hidden), int(entries), int(unsafe)) if len(hidden) else None,
        )

    def _children(self, run: int) -> np.ndarray:
        """Those that lead to an entry, the worst first."""
        runs = self._runs
        children = np.flatnonzero((runs.parent == run) & (runs.entries_below > 0))
        order = np.lexsort((-runs.entries_below[children], -runs.unsafe_below[children]))
        return children[order]
