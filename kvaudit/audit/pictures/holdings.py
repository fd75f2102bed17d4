"""Whose the entries are, and what becomes of them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from kvaudit.audit.labels import Labels
from kvaudit.audit.scopes import Scopes
from kvaudit.audit.statuses import Facts, Judgement
from kvaudit.core.columns import NONE, Ids
from kvaudit.core.entries import UNSAFE, Action, Codes, Status
from kvaudit.core.pictures import Holding

NAMESPACES_SHOWN = 10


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
