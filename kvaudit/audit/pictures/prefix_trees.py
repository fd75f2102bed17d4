"""The parts of the prefix forest where the unsafe entries begin, pruned to fit a page."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kvaudit.audit.labels import Labels
from kvaudit.audit.pictures.runs import Rows, Runs
from kvaudit.audit.statuses import Facts
from kvaudit.core.columns import NONE
from kvaudit.core.entries import UNSAFE, Codes, Status
from kvaudit.core.pictures import Branch, Rest, Tree
from kvaudit.core.scheme import Scheme
from kvaudit.core.trees import below

TREES_SHOWN = 3
LEVELS_SHOWN = 3
ENDS_SHOWN = 3
NAMES_SHOWN = 3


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
