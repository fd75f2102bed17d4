"""Gives every entry a status. The first of these that applies wins:

damaged: its bytes are missing, short or wrong, or its index line does not hash to its key.
unknown: no block claims its key, or its index line's chain is broken.
shared: two different blocks claim its key. Either may have written it, so the other would be served
    the wrong KV.
tainted: an ancestor is shared or damaged, even one that has been evicted. The entry's own key is
    correct, but its KV may have been computed from that ancestor's.
sound: none of these.

Neither the order of requests nor an event proves who wrote a page: entries are evicted and written
again, and an engine announces a page that it loaded from disk as its own. The exception is a
snapshot whose index lines have `foreign`, which *records writers*. There no entry is shared: the
first writer's chain stays sound, and the pages that others built on it are tainted.

Entries with the same key, such as one block's files for several ranks, get the same status.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kvaudit.audit import engine_pool
from kvaudit.audit.blocks import Blocks
from kvaudit.audit.claims import (
    KV_CHANGING_FIELDS,
    Claims,
    claims,
    descendants,
    keys_with_two_values,
)
from kvaudit.audit.dropped_fields import Dropped
from kvaudit.audit.observed import Observed, disputed_claims
from kvaudit.core.columns import NONE, Ids, Mask, at_or_below, below, marked
from kvaudit.core.entries import Codes, Entries, Status
from kvaudit.core.records import Records
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Parts


@dataclass(frozen=True, eq=False)
class Stream:
    """One event stream, matched with the numbered keys."""

    observed: Observed
    key: Ids
    """The number of each record's key, or NONE."""
    row: Ids | None = None
    """The row in `Blocks` that each record added, or NONE."""


@dataclass(frozen=True, eq=False)
class Index:
    """A snapshot's index. Its records are the entries, in order."""

    observed: Observed
    row: Ids
    """Each line's row in `Blocks`, with its writer's scope. NONE if its key does not match."""
    miskeyed: Mask
    """The lines that do not hash to their recorded key, or have the wrong number of tokens."""


@dataclass(frozen=True, eq=False)
class Facts:
    """The entries and the hashed evidence: everything that statuses are computed from."""

    entries: Entries
    key: Ids
    """The number of each entry's key."""
    blocks: Blocks
    streams: Sequence[Stream] = ()
    index: Index | None = None
    dropped: Mapping[Parts, Dropped] = field(default_factory=dict)
    blocks_as_sent: Blocks | None = None
    """`blocks` without the chains that were added for dropped fields."""
    unsettled: Sequence[Ids] = ()
    """Groups of scopes in which any entry may hold another member's KV. See `unsettled.py`."""
    unconfirmed: Sequence[Ids] = ()
    """The rows of requests to which the engine gave other keys than kvaudit computes."""

    @property
    def as_sent(self) -> Facts:
        """The facts without dropped fields. A scheme is not at fault for a field it never got."""
        return self if self.blocks_as_sent is None else replace(self, blocks=self.blocks_as_sent)

    def dropped_keys(self, schemes: Sequence[Scheme]) -> Mask:
        """The keys that a request claims without one of its fields."""
        chains = [rows for each in self.dropped.values() for rows in each.rows]
        return self.blocks.keys_of(schemes, np.concatenate([np.empty(0, np.int32), *chains]))

    @property
    def recorded(self) -> list[tuple[Observed, Ids]]:
        """Each stream and the index, with the numbers of its records' keys."""
        index = [] if self.index is None else [(self.index.observed, self.key)]
        return [*((stream.observed, stream.key) for stream in self.streams), *index]

    @property
    def records_writers(self) -> bool:
        """Whether the index says who wrote each page, and whether from another namespace's KV."""
        return self.index is not None and self.index.observed.records.foreign is not None


@dataclass(frozen=True, eq=False)
class Judgement:
    status: Codes
    block: Ids
    """For each entry, a row that claims its key. If the entry is sound, it holds that block."""
    claims: Claims
    through_pool: int = 0
    """How many entries are tainted only through the prefix cache of the engine in front."""


def judge(facts: Facts, schemes: Sequence[Scheme], wrong: Mask | bool = False) -> Judgement:
    """Every entry's status, given that any of `schemes` may have written the cache.

    `wrong` marks entries whose page differs from what the model computes. They count as damaged.
    """
    blocks, key, index = facts.blocks, facts.key, facts.index
    claimed = claims(blocks, schemes)
    # One block is two pages if it was computed from, say, two versions of the weights.
    two_producers = np.any(
        [keys_with_two_values(blocks, schemes, f) for f in KV_CHANGING_FIELDS], axis=0
    )
    claimed = replace(claimed, shared=claimed.shared | two_producers)
    broken = facts.entries.damaged if index is None else facts.entries.damaged | index.miskeyed
    damaged = marked(key[broken | wrong], blocks.key_count)
    if index is not None and facts.records_writers:
        shared = np.zeros(len(key), np.bool_)
        tainted = _tainted_by_writers(facts, index, damaged[key], two_producers[key])
    else:
        shared, tainted = _judge_by_claims(facts, schemes, claimed, damaged)
    through_pool = np.zeros(len(key), np.bool_)
    if blocks.pool:
        suspect = engine_pool.suspect_blocks(blocks, schemes, claimed.shared)
        through_pool = engine_pool.built_on(blocks, schemes, suspect)[key] & ~tainted
        tainted |= through_pool

    block = claimed.owner[key]
    unknown = (block == NONE) & ~shared & ~tainted
    if index is not None:
        block = index.row
        unknown |= ~index.observed.whole | ((block == NONE) & ~shared & ~tainted)
    status = np.zeros(len(key), np.int8)
    for code, fits in (
        (Status.TAINTED, tainted),
        (Status.SHARED, shared),
        (Status.UNKNOWN, unknown),
        (Status.DAMAGED, damaged[key]),
    ):
        status[fits] = code
    through_pool &= status == Status.TAINTED
    return Judgement(status, block, claimed, int(np.count_nonzero(through_pool)))


def _judge_by_claims(
    facts: Facts, schemes: Sequence[Scheme], claimed: Claims, damaged: Mask
) -> tuple[Mask, Mask]:
    """The shared and the tainted entries, for a cache that does not record writers."""
    count = facts.blocks.key_count
    shared, tainted = claimed.shared.copy(), np.zeros(count + 1, np.bool_)
    recorded = facts.recorded
    for observed, key in recorded:
        # A key that only a broken chain shows stays unknown.
        is_known = observed.whole | (claimed.owner[key] != NONE)
        shared |= marked(key[observed.shared & is_known], count)
    for observed, key in recorded:
        tainted |= marked(key[_built_on(observed, (shared | damaged)[key])], count)
    for stream in facts.streams:
        tainted |= disputed_claims(stream.observed.records, stream.row, facts.blocks, schemes)
    if facts.unsettled:
        rows = np.isin(facts.blocks.scope, np.concatenate(facts.unsettled))
        tainted |= facts.blocks.keys_of(schemes, rows)
    tainted |= descendants(facts.blocks, schemes, shared | damaged | tainted, shared_roots=True)
    return shared[facts.key], tainted[facts.key]


def _built_on(observed: Observed, bad: Mask) -> Mask:
    """The records with an unbroken chain that has a bad or shared ancestor, stored or not."""
    return below(observed.records.parent, bad | observed.shared) & observed.whole


def _tainted_by_writers(facts: Facts, index: Index, damaged: Mask, two_producers: Mask) -> Mask:
    """The tainted entries, for a snapshot that records writers.

    An entry is tainted if it is marked foreign, if its parent is another namespace's, if its key
    stands for two different pages, or if an ancestor is damaged or tainted.
    """
    observed, records = index.observed, index.observed.records
    assert records.foreign is not None
    content = np.append(facts.blocks.content, np.uint64(0))[index.row]
    some_line = np.zeros(facts.blocks.key_count, np.int32)
    some_line[facts.key] = np.arange(len(facts.key))
    ambiguous = (
        two_producers
        | (observed.collides_with != NONE)
        | (content != content[some_line[facts.key]])
    )
    tainted = (
        records.foreign | observed.has_foreign_parent | ambiguous | below(records.parent, damaged)
    )
    # Lines with the same key get the same status, since a child may be built on either of them.
    while True:
        spread = at_or_below(records.parent, tainted)
        tainted = marked(facts.key[spread], facts.blocks.key_count)[facts.key]
        if np.array_equal(tainted, spread):
            return tainted


def judge_unexplained(entries: Entries, key: Ids, streams: Sequence[Stream], keys: int) -> Codes:
    """Statuses when no scheme fits: unknown, unless damaged or shown by events to be unsafe."""
    status = np.full(len(key), Status.UNKNOWN, np.int8)
    for stream in streams:
        built_on = _built_on(stream.observed, stream.observed.shared)
        status[marked(stream.key[built_on], keys)[key]] = Status.TAINTED
    for stream in streams:
        shared = stream.observed.shared & stream.observed.whole
        status[marked(stream.key[shared], keys)[key]] = Status.SHARED
    status[entries.damaged] = Status.DAMAGED
    return status


def check_index(
    observed: Observed,
    row: Ids,
    key: Ids,
    blocks: Blocks,
    schemes: Sequence[Scheme],
    block_size: int,
) -> Index:
    """Finds the index lines that do not hash to their recorded key under any of `schemes`.

    `row` is each line's row in `blocks`, and `key` the number of its recorded key.
    """
    records = observed.records
    claimed = np.array([np.append(blocks.keys[scheme], NONE)[row] for scheme in schemes])
    matches = (claimed == key).any(axis=0)
    differs = (claimed != NONE).any(axis=0) & ~matches

    # A bad or missing ancestor makes a good line's chain fail too. So hash such a line by itself,
    # from its parent's recorded key.
    has_bad_ancestor = below(records.parent, differs) | observed.on_foreign_chain
    miskeyed = differs & ~has_bad_ancestor
    if all(scheme.resumable and not scheme.reach for scheme in schemes):
        cut_off = ~observed.whole & (records.parent >= 0)
        for line in np.flatnonzero(differs & has_bad_ancestor | cut_off).tolist():
            miskeyed[line] = not any(
                _hashes_from_parent(records, line, s, block_size) for s in schemes
            )

    length = np.diff(records.bounds)
    shortest = 1 if any(scheme.short_blocks for scheme in schemes) else block_size
    miskeyed |= (length < shortest) | (length > block_size)
    # Only a last block may be short. Lines that split the right tokens at the wrong places would
    # still hash correctly once they are joined.
    miskeyed |= (length < block_size) & marked(records.parent.clip(NONE), len(records))[:-1]
    return Index(observed, np.where(matches, row, NONE), miskeyed)


def _hashes_from_parent(records: Records, line: int, scheme: Scheme, block_size: int) -> bool:
    parent = records.keys[records.parent[line]].tobytes()
    try:
        keys = scheme.keys(records.request([line]), block_size, parent)
    except ValueError:
        return False
    return keys == [records.keys[line].tobytes()]
