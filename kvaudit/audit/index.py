"""Whether each line of a snapshot's index hashes to the key that it records."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kvaudit.audit.blocks import Blocks
from kvaudit.audit.keys import marked
from kvaudit.audit.observed import Observed
from kvaudit.audit.statuses import Index
from kvaudit.core.columns import NONE, Ids
from kvaudit.core.records import Records
from kvaudit.core.scheme import Scheme
from kvaudit.core.trees import below


def check_index(
    observed: Observed,
    row: Ids,
    key: Ids,
    blocks: Blocks,
    schemes: Sequence[Scheme],
    block_size: int,
) -> Index:
    """`row` is each line's block and `key` its recorded key; `schemes` may have written it."""
    records = observed.records
    claimed = np.array([np.append(blocks.keys[scheme], NONE)[row] for scheme in schemes])
    matches = (claimed == key).any(axis=0)
    differs = (claimed != NONE).any(axis=0) & ~matches

    # A chain also breaks or stops matching because of a fault further up, so try the line alone.
    excused = below(records.parent, differs) | observed.on_foreign_chain
    miskeyed = differs & ~excused
    if all(scheme.resumable and not scheme.reach for scheme in schemes):
        cut_off = ~observed.whole & (records.parent >= 0)
        for line in np.flatnonzero(differs & excused | cut_off).tolist():
            miskeyed[line] = not any(_follows(records, line, s, block_size) for s in schemes)

    length = np.diff(records.bounds)
    shortest = 1 if any(scheme.short_blocks for scheme in schemes) else block_size
    miskeyed |= (length < shortest) | (length > block_size)
    # Only a last block is short. Tokens that are cut elsewhere would still hash as one chain.
    miskeyed |= (length < block_size) & marked(records.parent.clip(NONE), len(records))[:-1]
    return Index(observed, np.where(matches, row, NONE), miskeyed)


def _follows(records: Records, line: int, scheme: Scheme, block_size: int) -> bool:
    parent = records.keys[records.parent[line]].tobytes()
    try:
        keys = scheme.keys(records.request([line]), block_size, parent)
    except ValueError:
        return False
    return keys == [records.keys[line].tobytes()]
