"""The entries of a cache as columns, their statuses, and what a cache shows about its scheme."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvaudit.core.columns import Ids, KeyBytes, Mask, slices
from kvaudit.core.numbering import Numbering, fingerprints, suffix_marks
from kvaudit.core.records import Releases
from kvaudit.core.scheme import Kind, Scheme

Codes = NDArray[np.int8]
"""A column of `Status` or `Action` values."""


class Status(IntEnum):
    """If several apply, an entry gets the highest. `audit/statuses.py` says when each applies."""

    SOUND = 0
    TAINTED = 1
    SHARED = 2
    UNKNOWN = 3
    DAMAGED = 4


UNSAFE = (Status.SHARED, Status.TAINTED, Status.DAMAGED)


class Action(IntEnum):
    """What a migration does with an entry."""

    KEEP = 0
    REKEY = 1
    INVALIDATE = 2


def tally(codes: Codes, kinds: type[IntEnum]) -> dict[str, int]:
    """Counts the codes, by the lower-case name of each status or action."""
    return {kind.name.lower(): int(np.count_nonzero(codes == kind.value)) for kind in kinds}


@dataclass(frozen=True, repr=False)
class Form:
    """Everything in an entry's name except the hash, such as the model and the rank.

    Many entries share one form. Each store layout has a subclass; here the name is the bare hash.
    """

    key_size: int
    suffix: str = ""
    """The salt or tags that the name holds beside the hash, as `Scheme.suffix` returns them."""

    def name(self, key: bytes) -> str:
        return key.hex()

    def allows(self, scheme: Scheme) -> bool:
        """Whether the scheme's engine generation writes names of this form."""
        return scheme.key_size == self.key_size

    def under(self, scheme: Scheme, suffix: str) -> Form:
        """The form that the same page's name has after a migration to `scheme`.

        Override this only if the new release also spells the rest of the name in another way.
        """
        return replace(self, key_size=scheme.key_size, suffix=suffix)


@dataclass(frozen=True, repr=False, eq=False)
class Entries:
    """One row for each stored object."""

    keys: KeyBytes
    form: Ids
    """Each entry's index into `forms`."""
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
        """The name as the user's input spells it. A listing may differ from the engine."""
        return self.name(entry)

    def without_keys(self) -> Entries:
        """Drops the keys, which frees a third of a scan's memory. Names then show only the form."""
        # A short key may be written as an integer, whose spelling depends on its value.
        if any(form.key_size <= 8 for form in self.forms):
            return self
        return replace(self, keys=np.broadcast_to(np.uint8(0), self.keys.shape))

    def also_damaged(self, damaged: Mask) -> Entries:
        return replace(self, damaged=self.damaged | damaged)

    def numbered(self, keys: Numbering) -> Ids:
        """The number of each entry's key. New keys are added to the numbering."""
        sizes = np.array([form.key_size for form in self.forms])
        suffixes = suffix_marks([form.suffix for form in self.forms])
        numbers = np.empty(len(self), np.int32)
        for part in slices(len(self)):
            form = self.form[part]
            words = suffixes.take(form, axis=0)
            for size in set(sizes.tolist()):
                prints, is_own = fingerprints(self.keys[part], size), sizes[form] == size
                words ^= prints if is_own.all() else prints * is_own[:, None]
            numbers[part] = keys.number(words)
        return numbers

    def allowed_by(self, scheme: Scheme) -> Mask:
        """The entries whose names have a form that the scheme writes."""
        return np.array([form.allows(scheme) for form in self.forms], np.bool_)[self.form]


class StoredKeys(NamedTuple):
    """The keys that the target holds or once held, as their numbers in `numbering`."""

    entries: Entries
    numbering: Numbering
    """Hashing the evidence later adds the keys that are not stored. No number ever changes."""
    held: int
    """How many distinct keys the target has. They are numbered from 0."""
    key: Ids
    """The key of each entry."""
    evicted: Ids
    unfinished: Ids
    """The key of each temporary file."""


class SchemeHints(NamedTuple):
    """What a target shows about the scheme that wrote it, apart from its entries."""

    engines: tuple[str, ...] = ()
    """The engines that may have written it. Empty means any."""
    key_kind: Kind = "storage"
    short_keys: bool = False
    """Whether it shows only the last 8 bytes of each key."""
    scheme: str | None = None
    """The scheme that it records, as a snapshot's manifest does."""
    block_size: int | None = None
    """The block size that it records."""
    usual_block_size: int | None = None
    """The most likely block size, if it shows several."""
    one_writer: Releases | None = None
    """Set if one process wrote it, as with an event stream: the releases that it may have run."""
    evicted_keys: KeyBytes | None = None
    """Keys that it once held."""
    has_merged_blocks: bool = False
    """Whether it shows two different blocks under one key."""
    never_spelled: tuple[str, ...] = ()
    """Scope fields, such as `salt`, that its names have a place for but that no name contains."""
