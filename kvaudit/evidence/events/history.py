"""Replays events into the blocks that were ever stored, and those that each rank still has."""

from __future__ import annotations

from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain

import msgspec
import numpy as np
from msgspec.structs import astuple
from xxhash import xxh3_128_intdigest

from kvaudit.core.columns import NONE, at_or_below
from kvaudit.core.errors import InputError
from kvaudit.core.records import (
    LOST,
    Contradiction,
    EventStream,
    Mismatch,
    Record,
    Records,
    RecordsBuilder,
    Releases,
)
from kvaudit.core.request import Media
from kvaudit.core.scope import Scope, Value
from kvaudit.evidence.events.framing import Gap, Note, ReadingNotes

_SIZES_TRIED = 8

_encode = msgspec.msgpack.Encoder().encode


class RankPool:
    """The hashes in one rank's cache. It can hold a hash twice, so each has a count."""

    def __init__(self) -> None:
        self.groups: defaultdict[object, dict[bytes, int]] = defaultdict(dict)
        self.latest: dict[bytes, int] = {}
        """The row of each hash's latest store. It outlives the block: later events may name it."""
        self._stored_since_gap: set[bytes] | None = None

    def store(self, group: object, key: bytes) -> bool:
        """Returns whether this is certainly a second block under a hash that is already here.

        It is not if this KV cache group only stores a block that another group already has.
        """
        counts = self.groups[group]
        before = counts.get(key, 0)
        is_another = before > 0 and all(g.get(key, 0) <= before for g in self.groups.values())
        counts[key] = before + 1
        if self._stored_since_gap is not None:
            is_another &= key in self._stored_since_gap
            self._stored_since_gap.add(key)
        return is_another

    def store_all(self, group: object, keys: Sequence[bytes]) -> list[bool]:
        counts, new = self.groups[group], dict.fromkeys(keys, 1)
        if len(new) < len(keys) or not counts.keys().isdisjoint(keys):
            return [self.store(group, key) for key in keys]
        counts.update(new)
        if self._stored_since_gap is not None:
            self._stored_since_gap.update(keys)
        return [False] * len(keys)

    def remove(self, group: object, key: bytes) -> bool:
        """Returns whether the hash was here."""
        counts = self.groups[group]
        before = counts.pop(key, 0)
        if before > 1:
            counts[key] = before - 1
        if self._stored_since_gap is not None:
            self._stored_since_gap.discard(key)
        return before > 0

    def note_gap(self) -> None:
        """Events were lost, and they may have removed any block."""
        self._stored_since_gap = set()

    def clear(self) -> None:
        self.groups.clear()
        self._stored_since_gap = None


def hash_bytes(value: int | bytes) -> bytes:
    return value if isinstance(value, bytes) else value.to_bytes(8, "big", signed=value < 0)


@lru_cache(maxsize=1 << 16)
def event_scope(
    unknown: frozenset[str],
    lora_name: str | None = None,
    lora_path: str | None = None,
    lora_id: int | None = None,
    salt: Value | None = None,
) -> Scope:
    fields = {"lora_name": lora_name, "lora_path": lora_path, "lora_id": lora_id, "salt": salt}
    return Scope(tuple((name, v) for name, v in fields.items() if v is not None), unknown)


class Block(msgspec.Struct, gc=False):
    """One block as an event describes it."""

    key: bytes
    parent: bytes | None
    tokens: list[int]
    scope: Scope
    media: tuple[Media, ...] = ()
    digests: Mapping[int, bytes] | None = None
    hides_more: bool = False
    """Whether its key also covers something that a record cannot express."""
    size: int = 0
    """Its event's block size, for an engine that gives blocks of several sizes one hash."""

    def __repr__(self) -> str:
        return f"Block({self.key.hex()})"


class BlockHistory:
    """Collects the records of a stream, and the events that contradict earlier ones."""

    def __init__(self, remarks: ReadingNotes) -> None:
        self.remarks = remarks
        self._pools: defaultdict[tuple[int, int], RankPool] = defaultdict(RankPool)
        self._records = RecordsBuilder(remarks.file)
        self._last_scope: tuple[Scope | None, int] = (None, NONE)
        self._repeated: set[bytes] = set()
        self._row_of_content: dict[int, int] = {}
        """By digest, the records of the hashes that were described more than once."""
        self._restated: dict[int, int] = {}
        self._undescribed: dict[bytes, int] = {}
        self._width: int | None = None
        self._size_of_row = array("i")
        self._mismatches: list[Mismatch] = []

    def pool(self, source: int, rank: int | None) -> RankPool:
        return self._pools[source, rank or 0]

    def pools(self, source: int) -> list[RankPool]:
        return [pool for (owner, _), pool in self._pools.items() if owner == source]

    def note_undescribed(self, line: int, keys: Sequence[bytes]) -> None:
        """Notes blocks that came without their tokens. A later event may describe them."""
        for key in keys:
            self._undescribed.setdefault(key, line)

    def note_miscount(self, line: int, keys: Sequence[bytes]) -> None:
        """Notes an event whose tokens do not fill the blocks of these hashes."""
        self._mismatches.append(Mismatch(Contradiction.TOKEN_COUNT, line, tuple(keys)))

    def remove(self, line: int, pool: RankPool, group: object, keys: Sequence[bytes]) -> None:
        self.check_width(line, keys)
        missing = sum(not pool.remove(group, key) for key in keys)
        self.remarks.count(Gap.NEVER_STORED, line, missing)

    def check_width(self, line: int, keys: Sequence[bytes]) -> None:
        for width in dict.fromkeys(map(len, keys)):
            self._width = self._width or width
            if width != self._width:
                raise InputError(
                    f"{self.remarks.file}:{line}: hashes of {width} bytes follow hashes of "
                    f"{self._width}. Put each run of the engine in a file of its own"
                )

    def scope(self, pool: RankPool, key: bytes) -> Scope | None:
        """The scope of the hash's latest record, if it has one."""
        row = self._row(pool, key)
        return None if row is None else self._records.scope(row)

    def contradiction(self, pool: RankPool, block: Block) -> Contradiction | None:
        """How the block differs from its hash's record. Under a chained hash it must not."""
        if block.parent == block.key:
            return Contradiction.TWO_PARENTS
        row = self._row(pool, block.key)
        if row is None:
            return None
        record = self._records[row]
        known, tokens = record.tokens, block.tokens
        size, parent = self._size_of_row[row], self._records.parent_key(row)
        if block.size == size:
            parents_fit = block.parent == parent
        else:  # A large block has the hash of its last small block, which is never a first block.
            parents_fit = (block.parent if block.size < size else parent) is not None
            common = min(len(known), len(tokens))
            known, tokens = known[-common:], tokens[-common:]
        if (known, record.digests) != (tokens, block.digests or None):
            return Contradiction.TWO_CONTENTS
        return None if parents_fit else Contradiction.TWO_PARENTS

    def record(
        self,
        line: int,
        pool: RankPool,
        block: Block,
        *,
        another_node: bool = False,
        must_agree: bool = True,
    ) -> None:
        """Adds a record unless an equal one exists. With `another_node` it is always added."""
        if not (kind := must_agree and self.contradiction(pool, block)):
            pool.latest[block.key] = self._add(line, pool, block, another_node)
            return
        earlier, row = self._row(pool, block.key), self._add(line, pool, block, False)
        # Later blocks stay on the chain that was announced first.
        kept = pool.latest[block.key] = row if earlier is None else earlier
        self._mismatches.append(Mismatch(kind, max(line, self._records.line(kept)), (block.key,)))

    def record_chain(
        self, line: int, pool: RankPool, parent: Block, keys: list[bytes], tokens: list[int]
    ) -> bool:
        """Records at once the blocks that follow `parent` and differ from it only in tokens.

        Returns False, and records nothing, unless each hash is new.
        """
        above, records = pool.latest[parent.key], self._records
        if (
            records.scope(above) != parent.scope
            or len(set(keys)) < len(keys)
            or not all(each.latest.keys().isdisjoint(keys) for each in self._pools.values())
        ):
            return False
        pool.latest.update(zip(keys, records.add_chain(line, above, keys, tokens), strict=True))
        self._size_of_row += array("i", [parent.size]) * len(keys)
        return True

    def _add(self, line: int, pool: RankPool, block: Block, another_node: bool) -> int:
        key, parent_key, tokens, scope, media, digests, hides_more, size = astuple(block)
        above = None if parent_key is None else self._row(pool, parent_key)
        parent = parent_key if above is None else above
        if scope is not self._last_scope[0]:
            self._last_scope = (scope, self._records.scopes.id(scope))
        record = Record(key, parent, tokens, self._last_scope[1], media, digests or None)
        row = len(self._size_of_row)
        if (earlier := self._row(pool, key)) is not None:
            if key not in self._repeated:
                self._repeated.add(key)
                self._row_of_content[_digest(self._records[earlier])] = earlier
            content = _digest(record)
            if content in self._row_of_content and not another_node:
                return self._row_of_content[content]
            self._row_of_content[content] = row
        self._records.add(line, record)
        self._size_of_row.append(size)
        if hides_more:
            self.remarks.count(Note.PARTLY_SHOWN, line)
        if another_node:
            self._restated[row] = pool.latest.get(key, NONE)
        return row

    def _row(self, pool: RankPool, key: bytes) -> int | None:
        # Ranks share no memory, so another rank's record is only a fallback.
        row = pool.latest.get(key)
        if row is None and len(self._pools) > 1:
            return max(
                (p.latest[key] for p in self._pools.values() if key in p.latest), default=None
            )
        return row

    def close(self, senders: Mapping[str, Releases]) -> EventStream:
        width = self._width or 8
        records = _without_cycles(self._records.build(width))
        orphans = records.line[records.parent == LOST]
        if len(orphans):
            self.remarks.count(Gap.LOST_PARENT, int(orphans.min()), len(orphans))
        for key, line in self._undescribed.items():
            if not any(key in pool.latest for pool in self._pools.values()):
                self.remarks.count(Note.UNDESCRIBED, line)
        restated = np.full(len(records), NONE, np.int32)
        restated[list(self._restated)] = list(self._restated.values())
        counts: dict[bytes, int] = {}
        for group in chain.from_iterable(pool.groups.values() for pool in self._pools.values()):
            counts |= group
        live = np.frombuffer(b"".join(counts), np.uint8).reshape(-1, width)
        stream = EventStream(
            senders, records, live, restated, gaps=self.remarks.gaps, notes=self.remarks.notes
        )
        return with_mismatches(stream, self._mismatches)


def _digest(record: Record) -> int:
    return xxh3_128_intdigest(_encode(record))


def with_mismatches(stream: EventStream, more: Sequence[Mismatch]) -> EventStream:
    """Adds the mismatches, and marks every record of their hashes as disputed."""
    if not more:
        return stream
    mismatches = (*stream.mismatches, *more)
    keys = {key for mismatch in mismatches for key in mismatch.keys}
    disputed = np.fromiter((key.tobytes() in keys for key in stream.records.keys), np.bool_)
    records = replace(stream.records, disputed=disputed)
    return replace(stream, records=records, mismatches=mismatches)


def commonest(counts: Mapping[int, int]) -> tuple[int, ...]:
    """The block sizes that are worth trying: commonest first, and then largest first."""
    return tuple(sorted(counts, key=lambda size: (-counts[size], -size))[:_SIZES_TRIED])


def _without_cycles(records: Records) -> Records:
    """Cuts cycles. With unchained hashes, a block's parent can be its own descendant."""
    parent = records.parent
    circular = ~at_or_below(parent, parent < 0) & (parent >= np.arange(len(parent)))
    return replace(records, parent=np.where(circular, np.int32(LOST), parent))
