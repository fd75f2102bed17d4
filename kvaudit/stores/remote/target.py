"""A server's share of one engine's names, as a target."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kvaudit.core.changes import CONTROL, Changes
from kvaudit.core.findings import Notice
from kvaudit.files.walk import File
from kvaudit.stores.layout import Layout
from kvaudit.stores.names import KnownLayouts
from kvaudit.stores.remote.server import Server
from kvaudit.stores.store import StoreTarget, read_store
from kvaudit.stores.target import Depth, Destination, Renaming, Target

ASIDE = f"{CONTROL}/"
"""The names of set-aside objects start with this. No layout reads one as an entry."""


class RemoteBackend:
    """It shows only the names that some engine may have written. Others use the server too."""

    def __init__(self, server: Server, label: str, known: KnownLayouts) -> None:
        self.server, self.label, self._known = server, label, known
        self.aside = self.foreign = 0
        """How many names are set aside, and how many are no engine's. `objects` counts them."""

    def objects(self) -> Iterator[File]:
        seen = set[str]()

        def is_wanted(name: str) -> bool:
            if name in seen:
                return False
            if self._known.fits(name):
                seen.add(name)
                return True
            self.aside += name.startswith(ASIDE)
            self.foreign += not name.startswith(ASIDE)
            return False

        return self.server.files(is_wanted)

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes | None:
        return self.server.read([name], start, length)[0]

    def read_config(self, name: str) -> None:
        return None


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class RemoteTarget(StoreTarget):
    @property
    def label(self) -> str:
        return self.backend.label

    def with_pages_read(self, depth: Depth) -> Target:
        """A server stores a value whole or not at all, so a migration need not look for zeros."""
        return super().with_pages_read(depth) if depth is Depth.BYTES else self

    def _read_bytes(self) -> int:
        return 1 << 30  # Mooncake sends a whole object for any part of it

    def changes(self, renaming: Renaming, destination: Destination) -> Changes:
        changes = super().changes(renaming, destination)
        return changes if self.halves is None else replace(changes, body_of=self.layout.body_of)


def read_remote(server: Server, url: str, layouts: Sequence[Layout], only: str | None) -> Target:
    backend = RemoteBackend(server, url, KnownLayouts(layouts))
    target = RemoteTarget(**vars(read_store(Path(), backend, layouts, only)))
    if backend.foreign:
        text = f"Names that no known engine writes, which are left untouched: {backend.foreign:,}."
        target = target.noting(Notice("other-names", text))
    if backend.aside:
        text = f"{url} holds a quarantine from an in-place run. `kvaudit purge` deletes it."
        target = target.noting(Notice("quarantine", text))
    return target
