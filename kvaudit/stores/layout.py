"""One engine's way of naming files."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from kvaudit.core.columns import Mask, Table
from kvaudit.core.entries import Entries, Form
from kvaudit.core.errors import InputError
from kvaudit.core.scheme import Scheme
from kvaudit.stores.contents import Sizes, whole_sizes
from kvaudit.stores.target import Destination, Upgrade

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
