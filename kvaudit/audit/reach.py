"""What goes with blocks that are removed: all that shares their keys, or rests on them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kvaudit.audit.claims import descendants
from kvaudit.audit.keys import marked
from kvaudit.audit.statuses import Facts
from kvaudit.core.columns import Mask
from kvaudit.core.scheme import Scheme
from kvaudit.core.trees import at_or_below


def keys_of(facts: Facts, schemes: Sequence[Scheme], rows: Mask) -> Mask:
    """The keys that the rows claim, under any of the schemes."""
    blocks = facts.blocks
    return marked(np.concatenate([blocks.keys[s][rows] for s in schemes]), blocks.key_count)


def with_descendants(facts: Facts, schemes: Sequence[Scheme], keys: Mask) -> Mask:
    """A descendant's key can be another block's too, which has descendants of its own."""
    while True:
        grown = keys | descendants(facts.blocks, schemes, keys)
        for observed, key in facts.recorded:
            reached = at_or_below(observed.records.parent, grown[key])
            grown |= marked(key[reached], facts.blocks.key_count)
        if np.array_equal(grown, keys):
            return keys
        keys = grown
