"""The base class for an engine's way of naming stored pages, and the checks that layouts share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvaudit.core.columns import NONE, Ids, Mask, Table
from kvaudit.core.entries import Entries, Form
from kvaudit.core.errors import InputError
from kvaudit.core.numbering import Numbering
from kvaudit.core.pages import ELEMENT_BYTES, Geometry, PageLayout, Unsupported
from kvaudit.core.scheme import Scheme
from kvaudit.stores.backend import Backend, Unreadable
from kvaudit.stores.target import Destination, Upgrade

TEMPORARY = "Leftover temporary files, which no engine reads"
PARTIAL_PAGES = (
    "they hold only part of a page (a side pool, or one pipeline or context rank's share)"
)
HEAD_BYTES = 512
"""Enough of a file to tell the size of its header."""

_ZIP_END_BYTES = 22
_ZIP_COMMENT_BYTES = 1 << 16

Sizes = NDArray[np.int64]
"""By entry. -1 for anything but a regular file."""


@dataclass(frozen=True, repr=False, eq=False)
class Store:
    """All that a layout sees of a store: its entries, and the backend that holds their bytes."""

    entries: Entries
    backend: Backend

    @property
    def forms(self) -> Sequence[Form]:
        return self.entries.forms

    def read(self, row: int, start: int = 0, length: int | None = None) -> bytes | None:
        return self.backend.read(self.entries.name(row), start, length)


class Rank(NamedTuple):
    number: int
    ranks: int
    """How many the engine has. Each writes a file of its own for every block."""


@dataclass(frozen=True)
class PageKind:
    """What a name or a configuration says about the tensor in a file."""

    model: str
    orders: tuple[str, ...]
    """As `PageLayout.axes`, the likeliest first."""
    dtype: str | None = None
    rank: int = 0
    ranks: int = 1
    """The size of tensor parallelism."""
    may_join_ranks: bool = False
    """Whether one file may hold the pages of all ranks."""
    layers: tuple[int, ...] | None = None
    blocks: int | None = 1
    """None if a page holds its whole prefix."""
    slots: int | None = None
    """Tokens in a block, if that differs from the keys' block size."""
    compact: bool = False
    padded: bool = False

    def layouts(self, geometry: Geometry, block_size: int) -> list[PageLayout]:
        if self.dtype and self.dtype not in ELEMENT_BYTES:
            raise Unsupported("their dtype is 8-bit or unknown, and has no measured tolerance")
        layers = self.layers or tuple(range(geometry.layers))
        if max(layers) >= geometry.layers:
            raise Unsupported(f"they hold layer {max(layers)}, which the model does not have")
        if max(self.ranks, geometry.heads) % min(self.ranks, geometry.heads):
            raise Unsupported(f"{self.ranks} ranks cannot share {geometry.heads} KV heads")
        holders = [range(self.rank, self.rank + 1)]
        holders += [range(self.ranks)] if self.may_join_ranks and self.ranks > 1 else []
        dtypes = [self.dtype] if self.dtype else ELEMENT_BYTES
        return [
            PageLayout(
                axes=f"R{axes}",
                dtype=dtype,
                layers=layers,
                heads=tuple(head for rank in held for head in self._heads(rank, geometry.heads)),
                head_size=geometry.head_size,
                slots=self.slots or block_size,
                blocks=self.blocks,
                ranks=len(held),
                compact=self.compact,
                padded=self.padded,
            )
            for axes, dtype, held in product(self.orders, dtypes, holders)
        ]

    def _heads(self, rank: int, heads: int) -> range:
        """With more ranks than heads, neighbouring ranks hold the same head."""
        first = rank * heads // self.ranks
        return range(first, first + max(heads // self.ranks, 1))


class Layout(ABC):
    """One way to name stored pages. A subclass must have `title`, `engines` and `parse`.

    If names show the model, it must have `model` too. Otherwise a folder that holds two models is
    audited as if one log covered both.
    """

    title: str
    engines: tuple[str, ...]
    spells_keys_in_hex = False
    """Whether names differ only in a full-width hex key. A listing is then read much faster."""
    hash_pattern = ""
    """A regular expression for the part of a name that holds the hash, with H for a hex digit.

    It lets a listing spell that part in upper case. It must match nowhere else, since a model, a
    salt or a tag can be upper-case hex too.
    """
    sidecar = ""
    """What follows an entry's name in that of a second file, which moves and goes with it."""
    shares_server = False
    """Whether these are names in a server, where other applications' names cast no doubt."""

    @abstractmethod
    def parse(self, name: str) -> tuple[Form, bytes] | None:
        """The form and key of an entry's name, such that `form.name(key)` is the name.

        A name may begin with any folders, as in a listing. Keep them in the form.
        """

    def sample_form(self, scheme: Scheme, suffix: str) -> Form | None:
        """How the scheme's release names a page of a made-up model, for `check --lock`.

        Write this if releases with the same keys can spell a name in different ways.
        """
        return None

    def settle(self, entries: Entries) -> Entries:
        """Decides the form of each ambiguous name, by looking at the other names."""
        return entries

    def other_halves(self, forms: Sequence[Form]) -> Sequence[Form]:
        """For a page that is stored as two objects, the other one's form. Else the form itself."""
        return forms

    def partners(self, entries: Entries) -> Ids | None:
        """By entry, its other half, itself if it is whole, or NONE. None if no name is a half."""
        if (halves := self.other_halves(entries.forms)) == entries.forms:
            return None
        forms: Table[Form] = Table()
        own, other = (forms.ids(each)[entries.form] for each in (entries.forms, halves))
        keys = Numbering().number_keys(entries.keys).astype(np.int64) << 32
        order = np.argsort(keys | own)
        found = order[np.searchsorted(keys | own, keys | other, sorter=order) % len(order)]
        return np.where((keys | own)[found] == keys | other, found, NONE).astype(np.int32)

    def body_of(self, name: str) -> str | None:
        """If the engine looks this half of a pair up and then loads the other, that one's name."""
        return None

    def is_metadata(self, name: str) -> bool:
        """Whether the engine keeps such a file beside its entries."""
        return False

    def leftover(self, name: str) -> str | None:
        """A description, if the engine wrote this file and will never read it."""
        return TEMPORARY if name.endswith(".tmp") else None

    def unfinished(self, name: str) -> str | None:
        """The final name of a temporary file. None for any other file."""
        return name.removesuffix(".tmp") if name.endswith(".tmp") else None

    def is_nameless_temporary(self, name: str) -> bool:
        """Whether this is a temporary file whose name shows no key."""
        return False

    def never_spelled(self, store: Store) -> tuple[str, ...]:
        """The scope fields that this release would put in a name, and that no name has."""
        return ()

    def model(self, form: Form) -> str | None:
        """The model that such a name shows, spelled alike for every rank, pool and release."""
        return None

    def model_title(self, store: Store, form: Form) -> str | None:
        """The model as its operator spells it, if the store shows more of that than `model`."""
        return self.model(form)

    def rank(self, store: Store, form: Form) -> Rank | None:
        """Which rank wrote such a name, if the name or the store's configuration says."""
        return None

    def view(self, store: Store, scheme: Scheme) -> Scheme:
        """The scheme with keys merged that get the same name in this store."""
        return scheme

    def rules_out(self, store: Store, scheme: Scheme) -> bool:
        """Whether detection must not take a scheme, however many of the keys it explains."""
        return False

    def new_scheme(self, store: Store, scheme: Scheme, *, is_default: bool) -> Scheme:
        """The scheme to migrate to. Names may show a later generation than `scheme`."""
        return scheme

    def size_class(self, form: Form) -> object:
        """Entries whose forms give equal values here have the same size."""
        return form

    def classes(self, store: Store) -> np.ndarray:
        """By entry, the number of its size class."""
        return Table[object]().ids(map(self.size_class, store.forms))[store.entries.form]

    def damaged(self, store: Store, sizes: Sizes) -> Mask:
        wrong: Mask = (sizes <= 0) | (sizes != whole_sizes(self.classes(store), sizes))
        return wrong

    def short(self, store: Store, sizes: Sizes) -> Mask | None:
        """Entries that are damaged unless they hold a block that is not full."""
        return None

    def header_size(self, head: bytes, size: int) -> int:
        """The bytes before the page, in a file of `size` bytes that starts with `head`."""
        return 0

    def page_kind(self, store: Store, form: Form) -> PageKind | str:
        """How `--model` reads the pages of this form, or the reason why it cannot."""
        return "their files are in a form that kvaudit does not read, such as a pickle"

    def size_notes(self, store: Store, sizes: Sizes) -> Iterable[str]:
        return ()

    def block_size(self, store: Store) -> int | None:
        return None

    def has_short_keys(self, store: Store) -> bool:
        """Whether the names show only the last 8 bytes of each key."""
        return False

    def notes(self, store: Store) -> Iterable[str]:
        return ()

    def destination(self, store: Store, upgrade: Upgrade) -> Destination:
        if upgrade.like:
            raise InputError(f"--like is for vLLM's filesystem store, and this is {self.title}")
        return Destination(lambda form, suffix: form.under(upgrade.new, suffix))


@dataclass(frozen=True, repr=False)
class SingleSchemeForm(Form):
    scheme: str = ""
    folder: str = ""

    def allows(self, scheme: Scheme) -> bool:
        return scheme.name == self.scheme

    def under(self, scheme: Scheme, suffix: str) -> Form:
        return self


class SingleSchemeLayout(Layout):
    """A store that has only ever had one scheme, such as that of an engine's example connector."""

    scheme: str

    @abstractmethod
    def is_whole(self, store: Store, row: int, size: int) -> bool | None:
        """Sizes vary, so only a file's content shows this. None if it does not."""

    def damaged(self, store: Store, sizes: Sizes) -> Mask:
        wrong = sizes <= 0
        for row in np.flatnonzero(~wrong).tolist():
            try:
                wrong[row] = self.is_whole(store, row, int(sizes[row])) is False
            except Unreadable:
                wrong[row] = True
        return wrong

    def destination(self, store: Store, upgrade: Upgrade) -> Destination:
        refusal = (
            f"No later scheme exists for {self.title}, so there is nothing to migrate to. Remove "
            "the unsafe entries with `kvaudit invalidate`, and give each adapter and each tenant "
            "a folder of its own."
        )
        if upgrade.new.name != self.scheme:
            raise InputError(f"--to {upgrade.new.name}: {refusal}")
        return Destination(super().destination(store, upgrade).reform, refusals=(refusal,))


def whole_sizes(classes: np.ndarray, sizes: Sizes) -> Sizes:
    """By entry: the size of a whole file of its class."""
    whole = np.zeros(len(sizes), np.int64)
    for rows in rows_by_class(classes):
        whole[rows] = largest_agreed(sizes[rows][sizes[rows] > 0])
    return whole


def rows_by_class(classes: np.ndarray) -> list[np.ndarray]:
    order = np.argsort(classes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(classes[order])) + 1) if len(order) else []


def largest_agreed(sizes: np.ndarray) -> int:
    """The largest size that two files have, else the largest, else 0.

    A full disk can cut most files at one length, but no fault makes several of them longer.
    """
    distinct, counts = np.unique(sizes, return_counts=True)
    agreed = distinct[counts > 1]
    return int((agreed if len(agreed) else distinct).max(initial=0))


def archive_is_whole(store: Store, row: int, size: int) -> bool | None:
    """`torch.save` writes a zip archive, which has an end record. None for any other file."""
    if store.read(row, 0, 4) != b"PK\3\4":
        return None
    tail = store.read(row, max(size - _ZIP_COMMENT_BYTES - _ZIP_END_BYTES, 0))
    return None if tail is None else b"PK\5\6" in tail[: 4 - _ZIP_END_BYTES]


def leaving_behind(
    obstacles: Mapping[Form, str], store: Store, destination: Destination
) -> Destination:
    """Gives no new name to the forms in `obstacles`, and says why. Refuses if none is left."""

    def reform(form: Form, suffix: str) -> Form | None:
        return None if form in obstacles else destination.reform(form, suffix)

    reasons = tuple(dict.fromkeys(obstacles.values()))
    if len(obstacles) < len(store.forms):
        return replace(destination, reform=reform, warnings=(*reasons, *destination.warnings))
    advice = ("Start the new release on an empty folder.",) if reasons else ()
    return Destination(reform, refusals=(*reasons, *advice))
