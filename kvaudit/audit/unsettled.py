"""Finds the colliding namespaces for which a ledger cannot show which keys they share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable

import numpy as np

from kvaudit.audit.blocks import Scopes
from kvaudit.audit.claims import reuse_roots
from kvaudit.audit.trials import Trial
from kvaudit.core.columns import Ids
from kvaudit.core.scope import Scope


def unsettled_groups(
    scopes: Scopes, trials: Iterable[Trial], unfinished: Collection[Scope]
) -> list[Ids]:
    """Groups of scope ids. Any entry of a group may hold KV of another of its members.

    That is so if one of several colliding scopes has an unfinished request, whose keys no record
    lists. It is also so if the engine may copy KV between their first blocks (partial reuse), and
    only the ledger's trials show that, because the scopes have digests in place of secrets.
    """
    found = []
    for trial in trials:
        roots = list(reuse_roots(trial.scheme, scopes.values))
        if not (unfinished or any(roots)):
            continue
        groups: dict[int, set[int]] = defaultdict(set)
        for first, other in trial.colliding_pairs(scopes.values):
            groups[first] |= {first, other}
        for first, group in groups.items():
            members = [scopes.values[each] for each in group]
            is_hidden = len({roots[each] for each in group}) > 1
            if (is_hidden or any(each in unfinished for each in members)) and not all(
                scopes.agree(scopes.values[first], each) for each in members
            ):
                is_member = np.isin(scopes.namespace, scopes.namespace[list(group)])
                found.append(np.flatnonzero(is_member).astype(np.int32))
    return found
