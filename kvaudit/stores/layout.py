"""One engine's way of naming files, and the entries that a run of names holds under it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kvaudit.core.columns import Table
from kvaudit.core.entries import Entries, Form
from kvaudit.core.errors import InputError
from kvaudit.stores.target import Destination, Upgrade

WIDEST_KEY = 32


@dataclass(frozen=True)
class Site:
    """The entries of one store, and its folder if we can reach it."""

    forms: Sequence[Form]
    root: Path | None


class Layout(ABC):
    title: str
    engines: tuple[str, ...]

    @abstractmethod
    def parse(self, name: str) -> tuple[Form, bytes] | None:
        """The form and key of an entry's name, such that `form.name(key)` is the name."""

    def is_metadata(self, name: str) -> bool:
        """Whether the engine keeps such a file beside its entries."""
        return False

    def is_temporary(self, name: str) -> bool:
        """Whether the file is a write that never finished."""
        return name.endswith(".tmp")

    def size_class(self, form: Form) -> object:
        """Entries of one class have one size. None if sizes vary."""
        return form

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


class Sorter:
    """Sorts names into entries and the rest, and counts the rest by kind."""

    def __init__(self, layout: Layout, only: str | None) -> None:
        self.layout = layout
        self._only = only
        self._keys = bytearray()
        self._form = array("i")
        self._forms: Table[Form] = Table()
        self.temporary = self.stray = self.excluded = 0

    def add(self, name: str) -> bool:
        """Takes one name, and says whether it is an entry's."""
        if self._only and self._only not in name:
            self.excluded += 1
        elif parsed := self.layout.parse(name):
            self._form.append(self._forms.id(parsed[0]))
            self._keys += parsed[1].ljust(WIDEST_KEY, b"\0")
            return True
        elif self.layout.is_temporary(name):
            self.temporary += 1
        elif not self.layout.is_metadata(name):
            self.stray += 1
        return False

    def entries(self) -> Entries:
        return Entries(
            keys=np.frombuffer(self._keys, np.uint8).reshape(-1, WIDEST_KEY),
            form=np.asarray(self._form, np.int32),
            forms=self._forms.values,
            damaged=np.zeros(len(self._form), np.bool_),
        )

    def notes(self) -> list[str]:
        counted = (
            (self.stray, "Names that fit no known form, and are left as they are"),
            (self.temporary, "Leftover temporary files, which no engine reads"),
            (self.excluded, "Names that --only leaves out, and are not audited"),
        )
        return [f"{what}: {count:,}." for count, what in counted if count]
