"""What an engine's KV events say, once they are read: what was stored, and what still is."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from kvaudit.core.columns import NONE, Ids, KeyBytes
from kvaudit.core.records import Records
from kvaudit.core.scheme import Kind


class Releases(NamedTuple):
    """From `first` up to, but without, `before`. None leaves that end open."""

    first: str | None = None
    before: str | None = None


class Contradiction(Enum):
    TOKEN_COUNT = auto()
    TWO_PARENTS = auto()
    TWO_CONTENTS = auto()


class Mismatch(NamedTuple):
    """An event that contradicts itself, or an earlier one, about these hashes."""

    kind: Contradiction
    line: int
    keys: tuple[bytes, ...]


@dataclass(frozen=True, repr=False, eq=False)
class EventStream:
    senders: Mapping[str, Releases]
    """The engines, and their releases, that spell events like these. The likeliest comes first."""
    records: Records
    """A row for each block that was stored with its tokens, removed since or not."""
    live: KeyBytes
    """The distinct hashes in the engine's own pool at the end, as wide as those of `records`."""
    restated: Ids
    """By record: an earlier one that was still live under the same hash, or NONE.

    Set only for an engine whose tree holds a block once, so that the two are two blocks.
    """
    key_kind: Kind = "event"
    short_keys: bool = False
    """Whether each hash is the last 8 bytes of a longer key."""
    block_sizes: tuple[int, ...] = ()
    """Those that events show, commonest first. Only recomputing tells which one was hashed."""
    mismatches: tuple[Mismatch, ...] = ()
    gaps: tuple[str, ...] = ()
    """Why events may be missing, each as a sentence."""
    notes: tuple[str, ...] = ()

    @property
    def block_size(self) -> int | None:
        return next(iter(self.block_sizes), None)

    @property
    def reach(self) -> int:
        """The tokens past a block that its hash covers. A first block's record holds them too."""
        firsts = np.diff(self.records.bounds)[self.records.parent == NONE]
        if not (self.block_size and len(firsts)):
            return 0
        return max(int(np.bincount(firsts).argmax()) - self.block_size, 0)
