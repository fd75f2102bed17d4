"""Finds who was served whose pages, from the logged requests and their cached counts.

The order of requests proves nothing. A request *was served* the blocks that its count covers, and
*may have written* the others. Without a count, both may hold for every block of its prompt. A key's
*writers* are all that may have written it, or, if there are none, all that claim it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import cache
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from kvaudit.audit.blocks import Blocks, distinct_pairs
from kvaudit.core.columns import NONE, Column, Ids, Mask, Table, marked
from kvaudit.core.findings import MAX_LOCATIONS
from kvaudit.core.hasher import mix
from kvaudit.core.links import Links
from kvaudit.core.request import Location
from kvaudit.core.results import Basis, Exposure
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Scope

MOST_EXPOSURES = 20_000
"""N namespaces on one key give N * N inferred exposures, so past about this many some are cut."""
FEWEST_OWNERS = 8
"""Even then, each reader keeps this many owners of each key."""
_BLOCKS_AT_A_TIME = 1 << 20

_REQUEST = np.dtype(
    [
        *((name, np.int32) for name in ("last_row", "blocks", "prompt", "cached", "tenant")),
        ("place", np.int64),  # the file's number and the line, in 32 bits each
        ("time", np.float64),  # NaN if unknown
    ]
)

Owners = Mapping[int, Sequence[int]]
"""A key's writers: the ids of their namespaces, each with the ids of its tenant labels."""


class Traffic:
    """36 bytes for each logged request. Its blocks are the path from its last row to the root."""

    def __init__(self) -> None:
        self.requests: Column[np.void] = Column(_REQUEST)
        self.tenants: Table[str | None] = Table()
        self.files: Table[str] = Table()

    def add(self, links: Links, rows: Ids) -> None:
        """`rows` are those that `BlocksBuilder.add` gave the batch."""
        servings, places = links.servings, (each or Location("", 0) for each in links.locations)
        batch = np.empty(len(servings), _REQUEST)
        batch["last_row"] = np.append(rows, NONE)[np.cumsum(links.counts) - 1]
        batch["blocks"], batch["prompt"] = links.counts, links.prompt_lengths
        batch["cached"] = [NONE if s.cached_tokens is None else s.cached_tokens for s in servings]
        batch["tenant"] = self.tenants.ids(each.tenant for each in servings)
        batch["place"] = [self.files.id(file) << 32 | line for file, line in places]
        batch["time"] = [np.nan if each.time is None else each.time for each in servings]
        self.requests.extend(batch[links.counts > 0])


class Exposures(NamedTuple):
    found: tuple[Exposure, ...]
    """The worst first."""
    cut_at: int | None = None
    """Set if a key had more writers than this, so that some inferred exposures are missing."""


def find_exposures(
    traffic: Traffic,
    blocks: Blocks,
    shared: Mask,
    scheme: Scheme,
    block_size: int,
    label: Callable[[Scope], str],
    secrets: Iterable[str],
) -> Exposures:
    """`shared` marks the keys that two blocks claim. No tenant label in `secrets` is shown."""
    if not (shared.any() and len(traffic.requests)):
        return Exposures(())
    requests = traffic.requests.values
    namespace = blocks.scopes.namespace[blocks.scope[requests["last_row"]]]
    uses = _SharedBlocks(requests, blocks, shared, scheme, block_size)
    group_of_key, groups = _writers(uses, namespace, blocks.key_count)
    reads = _reads(uses, namespace, group_of_key)

    most = max(MOST_EXPOSURES // max(len({each.reader for each in reads}), 1), FEWEST_OWNERS)
    is_cut, by_row = False, defaultdict[tuple[int, int, Basis], list[int]](list)
    for number, (reader, group, is_certain, _, _) in enumerate(reads):
        owners = groups[group]
        basis: Basis = "observed" if is_certain and len(owners) == 1 else "inferred"
        is_cut |= len(owners) - (reader in owners) > most
        for owner in islice((each for each in owners if each != reader), most):
            by_row[reader, owner, basis].append(number)

    scopes = dict(zip(blocks.scopes.namespace.tolist(), blocks.scopes.values, strict=True))
    name_of, hidden = cache(lambda namespace: label(scopes[namespace])), set(secrets)

    def shown(tenants: Sequence[int]) -> tuple[str, ...]:
        names = {traffic.tenants.values[each] for each in tenants}
        return tuple(sorted(name for name in names if name and name not in hidden))

    @cache  # a reader's rows are often the same but for their owners
    def reader_side(numbers: tuple[int, ...]) -> dict[str, Any]:
        theirs = requests[np.concatenate([reads[number].requests for number in numbers])]
        places, times = np.unique(theirs["place"]), theirs["time"][~np.isnan(theirs["time"])]
        lines = (divmod(place, 1 << 32) for place in places[:MAX_LOCATIONS].tolist())
        return {
            "reader_tenants": shown(theirs["tenant"].tolist()),
            "requests": len(places),
            "tokens": sum(reads[number].tokens for number in numbers),
            "first": datetime.fromtimestamp(times.min(), timezone.utc) if len(times) else None,
            "last": datetime.fromtimestamp(times.max(), timezone.utc) if len(times) else None,
            "locations": tuple(Location(traffic.files.values[file], n) for file, n in lines),
        }

    found = (
        Exposure(
            reader=name_of(reader),
            owner=name_of(owner),
            owner_tenants=shown([t for n in numbers for t in groups[reads[n].group][owner]]),
            basis=basis,
            **reader_side(tuple(numbers)),
        )
        for (reader, owner, basis), numbers in sorted(by_row.items())
    )
    worst_first = sorted(found, key=lambda each: (each.basis != "observed", -each.tokens))
    return Exposures(tuple(worst_first), most if is_cut else None)


class _Uses(NamedTuple):
    """Columns with a row for each block of a request whose key is shared."""

    request: np.ndarray
    key: Ids
    may_have_written: Mask
    tokens_served: np.ndarray
    """How many tokens the request was or may have been served from this block."""


@dataclass(frozen=True)
class _SharedBlocks:
    """Yields `_Uses` in batches, because a log can repeat a shared prefix millions of times."""

    requests: np.ndarray
    blocks: Blocks
    shared: Mask
    scheme: Scheme
    block_size: int

    def __iter__(self) -> Iterator[_Uses]:
        keys, parent = self.blocks.keys[self.scheme], self.blocks.parent
        rows = np.flatnonzero(self.shared[keys])
        # Most rows follow their parent, so a request's path is a few runs of consecutive rows.
        previous = np.arange(-1, len(parent) - 1, dtype=np.int32)
        starts = np.flatnonzero((parent != previous) | (parent == NONE))
        request = np.arange(len(self.requests))
        end, depth = self.requests["last_row"], self.requests["blocks"] - 1
        while len(request):
            start = starts[np.searchsorted(starts, end, side="right") - 1]
            first = np.searchsorted(rows, start)
            counts = np.searchsorted(rows, end, side="right") - first
            for run, position in _ranges(first, counts):
                row = rows[position]
                yield self._uses(request[run], keys[row], depth[run] - end[run] + row)
            has_more = parent[start] != NONE
            request, depth = request[has_more], (depth - (end - start + 1))[has_more]
            end = parent[start][has_more]

    def _uses(self, request: np.ndarray, key: Ids, depth: np.ndarray) -> _Uses:
        prompt, cached = self.requests["prompt"][request], self.requests["cached"][request]
        start = depth * self.block_size
        end = start + self.block_size
        if self.scheme.short_blocks:
            end = np.where(start < prompt, np.minimum(end, prompt), end)
        is_served = end <= np.minimum(cached, prompt)
        may_be_served = is_served | ((cached == NONE) & (end <= prompt))
        return _Uses(request, key, ~is_served, (end - start) * may_be_served)


def _ranges(first: np.ndarray, counts: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Every number of some ranges, with the index of its range, in batches."""
    ends = np.cumsum(counts)
    for done in range(0, ends[-1], _BLOCKS_AT_A_TIME):
        nth = np.arange(done, min(done + _BLOCKS_AT_A_TIME, ends[-1]))
        index = np.searchsorted(ends, nth, side="right")
        yield index, nth + (first + counts - ends)[index]


def _writers(uses: _SharedBlocks, namespace: Ids, key_count: int) -> tuple[Ids, list[Owners]]:
    """Groups the keys that have the same writers. Returns each key's group, and their writers."""
    parties, party_of = distinct_pairs(namespace, uses.requests["tenant"])
    claims = [np.empty(0, np.int64)]
    for use in uses:
        party = party_of[use.request] << 1 | use.may_have_written
        claims.append(np.unique(use.key.astype(np.int64) << 32 | party))
    key, party = np.divmod(np.unique(np.concatenate(claims)), 1 << 32)
    may_have_written = (party & 1).astype(np.bool_)
    is_writer = may_have_written | ~marked(key[may_have_written], key_count)[key]
    key, party = key[is_writer], party[is_writer] >> 1

    keys, starts, counts = np.unique(key, return_index=True, return_counts=True)
    digests = np.add.reduceat(mix(party.astype(np.uint64) + np.uint64(1)), starts)
    group_of_key = np.full(key_count, NONE, np.int32)
    _, examples, group_of_key[keys] = np.unique(digests, return_index=True, return_inverse=True)
    groups: list[Owners] = []
    for start, count in zip(starts[examples], counts[examples], strict=True):
        owners: dict[int, list[int]] = {}
        for owner, tenant in (parties[each] for each in party[start : start + count].tolist()):
            owners.setdefault(owner, []).append(tenant)
        groups.append(owners)
    return group_of_key, groups


class _Read(NamedTuple):
    """What one namespace was, or may have been, served from one group of keys."""

    reader: int
    group: int
    is_certain: bool
    requests: np.ndarray
    tokens: int


def _reads(uses: _SharedBlocks, namespace: Ids, group_of_key: Ids) -> list[_Read]:
    pairs = [np.empty(0, np.int64)]
    tokens: list[np.ndarray] = [np.empty(0)]
    for use in uses:
        served = np.flatnonzero(use.tokens_served)
        packed = use.request[served] << 32 | group_of_key[use.key[served]]
        distinct, pair_of_block = np.unique(packed, return_inverse=True)
        pairs.append(distinct)
        tokens.append(np.bincount(pair_of_block, use.tokens_served[served]))
    request, group = np.divmod(np.concatenate(pairs), 1 << 32)
    has_count = uses.requests["cached"][request] != NONE
    kinds, kind = distinct_pairs(namespace[request], group << 1 | has_count)
    sums = np.bincount(kind, np.concatenate(tokens)).tolist()
    in_order = request[np.argsort(kind, kind="stable")]
    spans = pairwise([0, *np.cumsum(np.bincount(kind)).tolist()])
    return [
        _Read(reader, both >> 1, bool(both & 1), in_order[start:end], int(total))
        for (reader, both), (start, end), total in zip(kinds, spans, sums, strict=True)
    ]
