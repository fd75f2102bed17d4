"""What every kind of target offers the audit and the migration."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from kvaudit.core.changes import Changes
from kvaudit.core.columns import Ids, KeyBytes, Mask
from kvaudit.core.entries import Entries, Form, SchemeHints
from kvaudit.core.errors import InputError
from kvaudit.core.findings import Notice
from kvaudit.core.records import EventStream, Records
from kvaudit.core.results import TargetKind
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Scope

T = TypeVar("T", bound="Target")


class Depth(IntEnum):
    """How much of a cache is read."""

    NAMES = 0
    DIGESTS = 1
    """The pages that have a digest to check, and enough of the others to find a page of zeros."""
    BYTES = 2


@dataclass(frozen=True, repr=False, eq=False)
class Renaming:
    """Each entry's new name. The key and form of an entry that is not carried mean nothing."""

    scheme: Scheme | None
    """None if every carried entry stays as it is."""
    carried: Mask
    keys: KeyBytes
    form: Ids
    forms: Sequence[Form]
    new_scope: Callable[[Scope], Scope] | None = None
    """The scope that a new key was computed from, if that is not the one that was recorded."""
    unfinished: Mask | None = None
    """Which of the target's unfinished writes are carried. By default, all."""

    @classmethod
    def keeping(cls, entries: Entries, carried: Mask, unfinished: Mask | None = None) -> Renaming:
        return cls(None, carried, entries.keys, entries.form, entries.forms, None, unfinished)

    def key(self, entry: int) -> bytes:
        return self.keys[entry, : self.forms[int(self.form[entry])].key_size].tobytes()

    def name(self, entry: int) -> str:
        return self.forms[int(self.form[entry])].name(self.key(entry))

    def names(self) -> Iterator[str | None]:
        for entry, carried in enumerate(self.carried.tolist()):
            yield self.name(entry) if carried else None


@dataclass(frozen=True)
class Destination:
    """How names change in a migration, apart from their keys."""

    reform: Callable[[Form, str], Form | None]
    """The new form of an entry, given its old one and the suffix of its new key, if it is known."""
    warnings: tuple[str, ...] = ()
    refusals: tuple[str, ...] = ()
    """Why the new release could not use the pages."""
    files: dict[str, bytes] = field(default_factory=dict)
    """What the new release expects to find beside its entries."""
    futile: bool = False
    """Whether no engine would read the result, so that a report does not suggest it."""
    unnamed_refusal: str | None = None
    """A refusal that applies only if `reform` has no name for an entry that would be carried."""
    obstacles: tuple[str, ...] = ()
    """What the operator must still pass as an option before the new names are known."""


UNMOVED = Destination(lambda form, suffix: form)


@dataclass(frozen=True)
class Upgrade:
    old: Scheme
    new: Scheme
    like: Path | None = None
    """The configuration of a store that the new release has begun."""
    same_layout: bool = False
    """Whether the operator says that both releases order the bytes of a page alike."""
    model_name: str | None = None
    """The model as the engine spells it, for names that do not show all of that."""


class StoreSummary(NamedTuple):
    """What a store shows of its entries without evidence."""

    title: str
    models: tuple[str, ...]
    bytes: int | None = None
    modified: tuple[float, float] | None = None
    """The earliest and the latest time, in Unix seconds."""


@dataclass(frozen=True, repr=False, eq=False)
class Target:
    path: Path
    kind: TargetKind
    entries: Entries
    hints: SchemeHints
    notices: tuple[Notice, ...] = ()
    index: Records | None = None
    """A record for each entry, in order, if the target has them."""
    stream: EventStream | None = None
    """The target's own events, which are evidence too."""
    nested: Sequence[str] = ()
    """Its folders that have had in-place runs of their own."""
    short: Mask | None = None
    """Entries that are damaged unless they hold a block that is not full."""
    unfinished: Entries | None = None
    """Temporary files, each under the key that it was being written for, or zeros if none shows."""
    unplanned_files: int = 0
    """Temporary files that no plan can name."""
    halves: Mask | None = None
    """If pages are stored as pairs: the entries whose other half is missing."""

    @property
    def label(self) -> str:
        """What a message calls it."""
        return str(self.path)

    def noting(self: T, *notices: Notice) -> T:
        return replace(self, notices=(*self.notices, *notices))

    def summary(self) -> StoreSummary | None:
        """None if the target is evidence of its own."""
        return None

    def without_names(self) -> Target:
        """Uses less memory, for a command that will name no entry."""
        return self

    def view(self, scheme: Scheme) -> Scheme:
        """The scheme with keys merged that get the same name in this target."""
        return scheme

    def rules_out(self, scheme: Scheme) -> bool:
        """Whether detection must not take a scheme, however many of the keys it explains."""
        return False

    def new_scheme(self, scheme: Scheme, *, is_default: bool) -> Scheme:
        """The scheme to migrate to. Names may show a later generation than `scheme`."""
        return scheme

    def destination(self, upgrade: Upgrade) -> Destination:
        if upgrade.like:
            raise InputError(
                f"--like is for vLLM's filesystem store only, and {self.path} is not one"
            )
        return Destination(lambda form, suffix: form.under(upgrade.new, suffix))

    def changes(self, renaming: Renaming, destination: Destination) -> Changes | None:
        """None if the target is read-only."""
        return None

    def with_pages_read(self, depth: Depth) -> Target:
        """The target with the entries marked that reading shows to be damaged."""
        if depth is Depth.BYTES:
            raise InputError(f"{self.path} has no pages to verify. `kvaudit scan` audits its keys")
        return self

    def _with_damage(self: T, damaged: Mask, zeros: Mask, depth: Depth, *, has_data: bool) -> T:
        """Pages of zeros count as damaged: a power cut leaves them, and no model does."""
        if has_data or depth is Depth.BYTES or not zeros.any():
            return replace(self, entries=self.entries.also_damaged(damaged | zeros))
        text = (
            "Every page holds only zeros, so kvaudit assumes that this is a test cache of "
            "placeholders. If an engine wrote it, its writes are broken: empty the cache."
        )
        noted = self.noting(Notice("only-zeros", text))
        return replace(noted, entries=self.entries.also_damaged(damaged))

    def missing(self) -> Mask:
        """Entries whose bytes are gone, so that no command can carry them."""
        return np.zeros(len(self.entries), np.bool_)


def read_only(path: Path) -> InputError:
    return InputError(
        f"{path} is read-only: kvaudit cannot change it. Pass --dry-run --entries FILE to get the "
        "plan"
    )
