"""Event streams that contradict themselves: their findings, and the keys that they put in doubt."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from kvaudit.audit.blocks import Blocks
from kvaudit.audit.keys import marked
from kvaudit.core.columns import NONE, Ids, Mask
from kvaudit.core.findings import Finding
from kvaudit.core.records import Records
from kvaudit.core.request import Location
from kvaudit.core.scheme import Scheme
from kvaudit.core.streams import Contradiction, EventStream
from kvaudit.core.trees import at_or_below

_MOST_LOCATIONS = 200
_FAULTS = {
    Contradiction.TOKEN_COUNT: "A store event has more or fewer tokens than its blocks hold.",
    Contradiction.TWO_PARENTS: "One hash is announced with two parents, or as its own parent.",
    Contradiction.TWO_CONTENTS: "One hash is announced with two lists of tokens.",
}


def mismatch_findings(streams: Sequence[EventStream]) -> Iterator[Finding]:
    """One for each kind of contradiction, located at the later events."""
    for kind, fault in _FAULTS.items():
        found = [(s.records.file, m) for s in streams for m in s.mismatches if m.kind is kind]
        if found:
            places = sorted({Location(file, mismatch.line) for file, mismatch in found})
            keys = {key for _, mismatch in found for key in mismatch.keys}
            message = f"{fault} kvaudit does not trust what the stream says about these blocks."
            locations = tuple(places[:_MOST_LOCATIONS])
            yield Finding("event-mismatch", None, message, locations, entries=len(keys))


def disputed_claims(
    records: Records, row: Ids | None, blocks: Blocks, schemes: Iterable[Scheme]
) -> Mask:
    """The keys that disputed records and their descendants claim. `row` is each record's block.

    A store's keys may differ from the event hashes, so marking the hashes is not enough.
    """
    keys = np.zeros(blocks.key_count + 1, np.bool_)
    if records.disputed is not None and row is not None:
        rows = row[at_or_below(records.parent, records.disputed) & (row != NONE)]
        for scheme in schemes:
            keys |= marked(blocks.keys[scheme][rows], blocks.key_count)
    return keys
