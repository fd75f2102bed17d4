"""Stored objects, as columns, and the forms that spell their names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvaudit.core.columns import Ids, KeyBytes, Mask
from kvaudit.core.numbering import SLICE, Numbering, fingerprints, suffix_marks
from kvaudit.core.records import Releases
from kvaudit.core.scheme import Kind, Scheme

Codes = NDArray[np.int8]


class Status(IntEnum):
    """An entry gets the last of these that fits."""

    SOUND = 0
    TAINTED = 1
    SHARED = 2
    UNKNOWN = 3
    DAMAGED = 4


UNSAFE = (Status.SHARED, Status.TAINTED, Status.DAMAGED)


class Action(IntEnum):
    KEEP = 0
    REKEY = 1
    INVALIDATE = 2


def tally(codes: Codes, kinds: type[IntEnum]) -> dict[str, int]:
    return {kind.name.lower(): int(np.count_nonzero(codes == kind.value)) for kind in kinds}


@dataclass(frozen=True, repr=False)
class Form:
    """All of a name but its hash. This base form is the bare hash; stores extend it."""

    key_size: int
    suffix: str = ""
    """The salt or tags that are spelled beside the hash, as `Scheme.suffix` gives them."""

    def name(self, key: bytes) -> str:
        return key.hex()

    def allows(self, scheme: Scheme) -> bool:
        """Whether that generation writes names like this."""
        return scheme.key_size == self.key_size

    def under(self, scheme: Scheme, suffix: str) -> Form:
        """The form that the same page has under another scheme."""
        return Form(scheme.key_size, suffix)


@dataclass(frozen=True, repr=False, eq=False)
class Entries:
    keys: KeyBytes
    form: Ids
    forms: Sequence[Form]
    damaged: Mask
    """Entries whose bytes are known to be missing, short or wrong."""

    def __len__(self) -> int:
        return len(self.form)

    def key(self, entry: int) -> bytes:
        return self.keys[entry, : self.forms[int(self.form[entry])].key_size].tobytes()

    def name(self, entry: int) -> str:
        return self.forms[int(self.form[entry])].name(self.key(entry))

    def name_as_given(self, entry: int) -> str:
        """A listing may spell a name otherwise than the engine does."""
        return self.name(entry)

    def without_keys(self) -> Entries:
        """Frees a third of a scan's memory. Names then show their form and no more."""
        if any(form.key_size <= 8 for form in self.forms):  # an integer's spelling depends on it
            return self
        return replace(self, keys=np.broadcast_to(np.uint8(0), self.keys.shape))

    def also_damaged(self, damaged: Mask) -> Entries:
        return replace(self, damaged=self.damaged | damaged)

    def numbered(self, keys: Numbering) -> Ids:
        """The number of each entry's key. New keys are added to the numbering."""
        sizes = np.array([form.key_size for form in self.forms])
        marks = suffix_marks([form.suffix for form in self.forms])
        numbers = np.empty(len(self), np.int32)
        for start in range(0, len(self), SLICE):
            part = slice(start, start + SLICE)
            form = self.form[part]
            prints = marks.take(form, axis=0)
            for size in set(sizes.tolist()):
                prints ^= fingerprints(self.keys[part], size) * (sizes[form] == size)[:, None]
            numbers[part] = keys.number(prints)
        return numbers

    def allowed_by(self, scheme: Scheme) -> Mask:
        return np.array([form.allows(scheme) for form in self.forms], np.bool_)[self.form]


class StoredKeys(NamedTuple):
    """The keys that a target is known to have held, as numbers."""

    entries: Entries
    numbering: Numbering
    """It only grows: hashing the evidence adds the keys that are not stored."""
    held: int
    """The target's keys have the numbers below this."""
    key: Ids
    """By entry."""
    evicted: Ids
    unfinished: Ids
    """By temporary file."""


class SchemeHints(NamedTuple):
    """All that detection may know of a target, besides its entries."""

    engines: tuple[str, ...] = ()
    """The engines that can have written it. Empty if any can."""
    key_kind: Kind = "storage"
    short_keys: bool = False
    """Whether it shows only the last 8 bytes of each key."""
    scheme: str | None = None
    """The scheme that it records, as a snapshot's manifest does."""
    block_size: int | None = None
    """The block size that it records."""
    usual_block_size: int | None = None
    """The likeliest block size, if it shows several."""
    one_writer: Releases | None = None
    """If a single process wrote it, as with an event stream: the releases that it may have run."""
    evicted_keys: KeyBytes | None = None
    """Keys that it once held."""
    has_merged_blocks: bool = False
    """Whether it shows two blocks under one key."""
    never_spelled: tuple[str, ...] = ()
    """Scope fields that its names would spell, and that none of them does."""
