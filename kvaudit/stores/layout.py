"""The base class for an engine's way of naming files, and the checks of size that they share."""

from __future__ import annotations

import errno
import os
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from kvaudit.core.columns import Mask, Table
from kvaudit.core.entries import Entries, Form
from kvaudit.core.errors import InputError, OperationFailed
from kvaudit.core.pages import ELEMENT_BYTES, Geometry, PageLayout, Unsupported
from kvaudit.core.scheme import Scheme
from kvaudit.stores.target import Destination, Upgrade

Sizes = NDArray[np.int64]
"""By entry. -1 for anything but a regular file."""

Content = Literal["data", "zeros", "empty", "unreadable"]

T = TypeVar("T")

_READ_BYTES = 128 << 10
_GLANCE_BYTES = 512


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


def peek(root: Path | None, name: str, look: Callable[[BinaryIO], T]) -> T | None:
    """What `look` makes of a file. None if it is out of reach, or was evicted since the listing."""
    if root is None:
        return None
    try:
        with open(os.path.join(root, name), "rb", buffering=0, opener=_without_waiting) as file:
            return look(file)
    except FileNotFoundError:
        return None
    except OSError as error:  # its file name may hold a salt
        raise OperationFailed(f"cannot read a file in {root}: {error.strerror}") from None


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK | os.O_NOFOLLOW)


def page_content(file: BinaryIO, start: int, *, to_the_end: bool) -> Content:
    """What a file holds from `start` on. Unless `to_the_end`, it stops at the first data."""
    descriptor, has_data = file.fileno(), False
    position, step = os.lseek(descriptor, start, os.SEEK_SET), _GLANCE_BYTES
    try:
        while chunk := os.read(descriptor, _READ_BYTES if to_the_end else step):
            position, step = position + len(chunk), _READ_BYTES
            has_data = has_data or chunk != bytes(len(chunk))
            if has_data and not to_the_end:
                return "data"
    except OSError as error:
        if error.errno not in (errno.EIO, errno.EBADMSG):
            raise
        return "unreadable"
    if position != os.fstat(descriptor).st_size:
        return "unreadable"
    return "data" if has_data else "zeros" if position else "empty"


def archive_is_whole(file: BinaryIO) -> bool | None:
    """`torch.save` writes a zip archive, which ends in its directory. None for any other file."""
    return zipfile.is_zipfile(file) if file.read(4) == b"PK\3\4" else None


@dataclass(frozen=True)
class PageKind:
    model: str
    orders: tuple[str, ...]
    """As `PageLayout.axes`, the likeliest first."""
    dtype: str | None = None
    rank: int = 0
    ranks: int = 1
    """Of tensor parallelism."""
    may_join_ranks: bool = False
    layers: tuple[int, ...] | None = None
    blocks: int | None = 1
    """None if a page holds its whole prefix."""
    slots: int | None = None
    """Tokens in a block, unless that is the keys' block size."""
    compact: bool = False
    padded: bool = False
    payload: Callable[[bytes], bytes] = bytes
    """A file without its header."""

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
        """With more ranks than heads, neighbours hold the same one."""
        first = rank * heads // self.ranks
        return range(first, first + max(heads // self.ranks, 1))


TEMPORARY = "Leftover temporary files, which no engine reads"


@dataclass(frozen=True, repr=False, eq=False)
class Site:
    """The entries of one store, and its folder if we can reach it."""

    entries: Entries
    root: Path | None

    @property
    def forms(self) -> Sequence[Form]:
        return self.entries.forms


class Rank(NamedTuple):
    number: int
    ranks: int
    """How many the engine has. Each writes a file of its own for every block."""


class Layout(ABC):
    title: str
    engines: tuple[str, ...]
    spells_keys_in_hex = False
    """Whether any key, in full-width hex, in place of an entry's own gives a name of its form."""

    @abstractmethod
    def parse(self, name: str) -> tuple[Form, bytes] | None:
        """The form and key of an entry's name, such that `form.name(key)` is the name."""

    def settle(self, entries: Entries) -> Entries:
        """Reads again, in the light of the others, the names that have two readings."""
        return entries

    def is_metadata(self, name: str) -> bool:
        """Whether the engine keeps such a file beside its entries."""
        return False

    def leftover(self, name: str) -> str | None:
        """What to call a file that the engine wrote, and from which it serves nothing."""
        return TEMPORARY if name.endswith(".tmp") else None

    def unfinished(self, name: str) -> str | None:
        """The name that a temporary file would have had once written. None for any other file."""
        return name.removesuffix(".tmp") if name.endswith(".tmp") else None

    def is_nameless_temporary(self, name: str) -> bool:
        """Whether the engine writes pages under such a name, which shows no key."""
        return False

    def never_spelled(self, site: Site) -> tuple[str, ...]:
        """The scope fields that the release of these names spells in them, and that none holds."""
        return ()

    def model(self, form: Form) -> str | None:
        """The model that such a name shows, spelled alike for every rank, pool and release."""
        return None

    def rank(self, site: Site, form: Form) -> Rank | None:
        """Which rank wrote such a name, if the name or the store's configuration says."""
        return None

    def view(self, site: Site, scheme: Scheme) -> Scheme:
        """The scheme as these names show it, if they cannot tell all of its keys apart."""
        return scheme

    def rules_out(self, site: Site, scheme: Scheme) -> bool:
        """Whether detection must not take a scheme, however many of the keys it explains."""
        return False

    def new_scheme(self, site: Site, scheme: Scheme, *, is_default: bool) -> Scheme:
        """What `--to` or its default means here, where names show a later generation."""
        return scheme

    def size_class(self, form: Form) -> object:
        """Entries of one class have one size."""
        return form

    def classes(self, site: Site) -> np.ndarray:
        """By entry, the number of its size class."""
        return Table[object]().ids(map(self.size_class, site.forms))[site.entries.form]

    def damaged(self, site: Site, sizes: Sizes) -> Mask:
        wrong: Mask = (sizes <= 0) | (sizes != whole_sizes(self.classes(site), sizes))
        return wrong

    def short(self, site: Site, sizes: Sizes) -> Mask | None:
        """Entries that are damaged unless they hold a block that is not full."""
        return None

    def header_size(self, file: BinaryIO) -> int:
        """The bytes of an entry's file that come before its page."""
        return 0

    def size_notes(self, site: Site, sizes: Sizes) -> Iterable[str]:
        return ()

    def block_size(self, site: Site) -> int | None:
        return None

    def has_short_keys(self, site: Site) -> bool:
        return False

    def notes(self, site: Site) -> Iterable[str]:
        return ()

    def destination(self, site: Site, upgrade: Upgrade) -> Destination:
        if upgrade.like:
            raise InputError(f"--like is for vLLM's filesystem store, and this is {self.title}")
        return Destination(lambda form, suffix: form.under(upgrade.new, suffix))


def leaving_behind(
    obstacles: Mapping[Form, str], site: Site, destination: Destination
) -> Destination:
    """`obstacles` says why some forms get no new name. If none gets one, that is a refusal."""

    def reform(form: Form, suffix: str) -> Form | None:
        return None if form in obstacles else destination.reform(form, suffix)

    reasons = tuple(dict.fromkeys(obstacles.values()))
    if len(obstacles) < len(site.forms):
        return replace(destination, reform=reform, warnings=(*reasons, *destination.warnings))
    advice = ("Start the new release on an empty folder.",) if reasons else ()
    return Destination(reform, refusals=(*reasons, *advice))
