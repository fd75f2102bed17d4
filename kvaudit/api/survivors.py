"""The unsafe entries that an upgrade alone leaves within reach."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from kvaudit.api.explanation import Explanation
from kvaudit.audit.keys import marked
from kvaudit.audit.labels import Labels, listing
from kvaudit.core.entries import Status


def still_served(explanation: Explanation, label: Labels) -> Iterator[str]:
    facts, new, status = explanation.facts, explanation.new, explanation.judgement.status
    if explanation.old == new:
        return
    blocks, new_keys = facts.blocks, facts.blocks.keys[new]
    unsafe = (status == Status.SHARED) | (status == Status.TAINTED)
    reached = unsafe & facts.entries.allowed_by(new) & marked(new_keys, blocks.key_count)[facts.key]
    if reached.any():
        rows = marked(facts.key[reached], blocks.key_count)[new_keys]
        scopes, counts = np.unique(blocks.scope[rows], return_counts=True)
        most_first = scopes[np.argsort(-counts, kind="stable")]
        readers = dict.fromkeys(label(blocks.scopes.values[scope]) for scope in most_first)
        yield (
            f"Upgrading alone does not clean this cache. Under {new.name}, "
            f"{np.count_nonzero(reached):,} of the unsafe entries are still served to "
            f"{listing(readers)}, whoever wrote them. A migration removes them."
        )
