"""The rule: one status for every entry."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kvaudit.audit import engine_pool
from kvaudit.audit.blocks import Blocks
from kvaudit.audit.claims import CERTAIN, Claims, claims, conflicts, descendants
from kvaudit.audit.dropped_fields import Dropped
from kvaudit.audit.observed import Observed, disputed_claims
from kvaudit.core.columns import NONE, Ids, Mask, at_or_below, below, marked
from kvaudit.core.entries import Codes, Entries, Status
from kvaudit.core.records import Records
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Parts


@dataclass(frozen=True, eq=False)
class Stream:
    """An event stream's observations, and the key that each of its records names."""

    observed: Observed
    key: Ids
    row: Ids | None = None
    """The block that each record added to the evidence, or NONE."""


@dataclass(frozen=True, eq=False)
class Index:
    """A snapshot's index. Its records are the entries, in order."""

    observed: Observed
    row: Ids
    """The block that each line describes, as its writer spelled it."""
    miskeyed: Mask


@dataclass(frozen=True, eq=False)
class Facts:
    """All that the rule reads."""

    entries: Entries
    key: Ids
    """By entry."""
    blocks: Blocks
    streams: Sequence[Stream] = ()
    index: Index | None = None
    dropped: Mapping[Parts, Dropped] = field(default_factory=dict)
    blocks_as_sent: Blocks | None = None
    """Without the claims of requests that lost a field."""

    @property
    def as_sent(self) -> Facts:
        """For findings on a scheme, which is not to blame for a field that never reached it."""
        return self if self.blocks_as_sent is None else replace(self, blocks=self.blocks_as_sent)

    def dropped_keys(self, schemes: Sequence[Scheme]) -> Mask:
        """The keys that a request claims without one of its fields."""
        chains = [rows for each in self.dropped.values() for rows in each.rows]
        rows = np.concatenate([np.empty(0, np.int32), *chains])
        keys = np.concatenate([self.blocks.keys[scheme][rows] for scheme in schemes])
        return marked(keys, self.blocks.key_count)

    @property
    def recorded(self) -> list[tuple[Observed, Ids]]:
        """The streams and the index, each with the key that every record names."""
        index = [] if self.index is None else [(self.index.observed, self.key)]
        return [*((stream.observed, stream.key) for stream in self.streams), *index]

    @property
    def records_writers(self) -> bool:
        return self.index is not None and self.index.observed.records.foreign is not None


@dataclass(frozen=True, eq=False)
class Judgement:
    status: Codes
    block: Ids
    """By entry: the row whose page it holds, if it is sound."""
    claims: Claims
    through_pool: int = 0
    """Entries that are tainted only through the pool of the engine in front."""


def judge(facts: Facts, schemes: Sequence[Scheme], wrong: Mask | bool = False) -> Judgement:
    """Statuses, given that any of `schemes` may have written the cache.

    `wrong` are the entries whose page is not what the model computes.
    """
    blocks, key, index = facts.blocks, facts.key, facts.index
    claimed = claims(blocks, schemes)
    two_pages = np.any([conflicts(blocks, schemes, f) for f in CERTAIN], axis=0)
    claimed = replace(claimed, shared=claimed.shared | two_pages)
    broken = facts.entries.damaged if index is None else facts.entries.damaged | index.miskeyed
    damaged = marked(key[broken | wrong], blocks.key_count)
    if index is not None and facts.records_writers:
        shared = np.zeros(len(key), np.bool_)
        tainted = _tainted_by_record(facts, index, damaged[key], two_pages[key])
    else:
        shared, tainted = _spread_by_claims(facts, schemes, claimed, damaged)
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


def _spread_by_claims(
    facts: Facts, schemes: Sequence[Scheme], claimed: Claims, damaged: Mask
) -> tuple[Mask, Mask]:
    """Shared and tainted entries, where nothing proves who wrote a page."""
    count = facts.blocks.key_count
    shared, tainted = claimed.shared.copy(), np.zeros(count + 1, np.bool_)
    recorded = facts.recorded
    for observed, key in recorded:
        is_placed = observed.whole | (claimed.owner[key] != NONE)
        shared |= marked(key[observed.shared & is_placed], count)
    for observed, key in recorded:
        tainted |= marked(key[_built_on(observed, (shared | damaged)[key])], count)
    for stream in facts.streams:
        tainted |= disputed_claims(stream.observed.records, stream.row, facts.blocks, schemes)
    tainted |= descendants(facts.blocks, schemes, shared | damaged | tainted, shared_roots=True)
    return shared[facts.key], tainted[facts.key]


def _built_on(observed: Observed, bad: Mask) -> Mask:
    """The records that have a whole chain with a bad or shared ancestor, stored or not."""
    return below(observed.records.parent, bad | observed.shared) & observed.whole


def _tainted_by_record(facts: Facts, index: Index, damaged: Mask, two_pages: Mask) -> Mask:
    """Tainted entries, where the index says who wrote each page and from what."""
    observed, records = index.observed, index.observed.records
    assert records.foreign is not None
    # Lines with one key share one fate, and a child may rest on either of them.
    content = np.append(facts.blocks.content, np.uint64(0))[index.row]
    some_line = np.zeros(facts.blocks.key_count, np.int32)
    some_line[facts.key] = np.arange(len(facts.key))
    ambiguous = two_pages | (observed.twin != NONE) | (content != content[some_line[facts.key]])
    tainted = records.foreign | observed.crossed | ambiguous | below(records.parent, damaged)
    while True:
        spread = at_or_below(records.parent, tainted)
        tainted = marked(facts.key[spread], facts.blocks.key_count)[facts.key]
        if np.array_equal(tainted, spread):
            return tainted


def judge_unexplained(entries: Entries, key: Ids, streams: Sequence[Stream], keys: int) -> Codes:
    """Statuses where no scheme fits. Events can still show an entry shared or tainted."""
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
