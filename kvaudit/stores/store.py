"""An engine's store as a target, on any backend that has the sizes and bytes of its objects."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import compress, islice, tee
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from kvaudit.core.changes import Amount, Changes, Move, NewFile
from kvaudit.core.columns import Table, key_bytes
from kvaudit.core.entries import Entries, Form
from kvaudit.core.findings import Notice
from kvaudit.core.progress import Stage, tracked
from kvaudit.files.walk import in_threads
from kvaudit.stores.backend import Backend, Unreadable
from kvaudit.stores.layout import HEAD_BYTES, Layout, Sizes, Store
from kvaudit.stores.names import (
    WIDEST_KEY,
    KnownLayouts,
    NamedTarget,
    NameSorter,
    halves_of,
    hints_of,
    notices_on_names,
)
from kvaudit.stores.target import Depth, Destination, Renaming, StoreSummary, Target

_FILES_PER_BATCH = 256
_NAMES_PER_BATCH = 2048
_READ_BYTES = 1 << 20

Content = Literal["data", "zeros", "empty", "unreadable"]


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class StoreTarget(NamedTarget):
    sizes: Sizes
    stamps: NDArray[np.int64]
    modified: tuple[float, float] | None
    """The earliest and the latest time of an entry."""
    others: list[str]
    """The names that are not entries, or that `--only` leaves out."""
    unfinished_names: list[str]
    """Those of `others` that `unfinished` describes, in its order."""
    sidecars: frozenset[str]
    """The names of `Layout.sidecar`, which are not among `others`."""

    def summary(self) -> StoreSummary:
        size = int(self.sizes.clip(0).sum())
        return super().summary()._replace(bytes=size, modified=self.modified)

    def with_pages_read(self, depth: Depth) -> Target:
        """No engine stores a checksum, so this finds only unreadable files and pages of zeros."""
        if depth is Depth.NAMES:
            return self
        rows = np.flatnonzero(~self.entries.damaged)
        batches = np.array_split(rows, len(rows) // _FILES_PER_BATCH + 1)
        check = partial(self._contents, to_the_end=depth is Depth.BYTES)
        # When only a file's first bytes are read, threads are slower because of the GIL.
        reading = (
            in_threads(check, batches) if depth is Depth.BYTES else (check(b) for b in batches)
        )
        with closing(reading) as results:
            stage = Stage("Reading pages", "files", len(rows))
            found = [content for batch in tracked(results, stage, len) for content in batch]
        unreadable, zeros = np.zeros((2, len(self.entries)), np.bool_)
        unreadable[rows] = [content == "unreadable" for content in found]
        zeros[rows] = [content == "zeros" for content in found]
        target = self._with_damage(unreadable, zeros, depth, has_data="data" in found)
        text = (
            f"Files read to their end: {len(found) - found.count(None):,}. The engine keeps no "
            "checksum, so only --model can find wrong bytes in a file of the right size."
        )
        return target.noting(Notice("no-checksum", text)) if depth is Depth.BYTES else target

    def _read_bytes(self) -> int:
        return _READ_BYTES

    def _contents(self, rows: np.ndarray, *, to_the_end: bool) -> list[Content | None]:
        return [self._content(row, to_the_end) for row in rows.tolist()]

    def _content(self, row: int, to_the_end: bool) -> Content | None:
        """None if the file has gone. Unless `to_the_end`, it stops at the first non-zero byte."""
        name, position, has_data = self.entries.name(row), 0, False
        length = self._read_bytes() if to_the_end else HEAD_BYTES
        try:
            while (chunk := self.backend.read(name, position, length)) is not None:
                if not position:
                    start = self.layout.header_size(chunk, int(self.sizes[row]))
                if not has_data:
                    page = chunk[max(start - position, 0) :]
                    has_data = page != bytes(len(page))
                position += len(chunk)
                if len(chunk) < length or (has_data and not to_the_end):
                    return "data" if has_data else "zeros" if position else "empty"
                length = self._read_bytes()
        except Unreadable:
            return "unreadable"
        return None

    def changes(self, renaming: Renaming, destination: Destination) -> Changes:
        removed = set[str]()
        if renaming.unfinished is not None:
            removed.update(compress(self.unfinished_names, ~renaming.unfinished))

        def moves() -> Iterator[Move]:
            yield from (Move(name, None if name in removed else name) for name in self.others)
            ending, alone = self.layout.sidecar, set(self.sidecars)
            for entry, new_name in enumerate(renaming.names()):
                name = self.entries.name(entry)
                yield Move(name, new_name, int(self.stamps[entry]))
                if alone and name + ending in alone:
                    alone.remove(name + ending)
                    yield Move(name + ending, new_name and new_name + ending)
            # A sidecar without its entry makes the engine report a hit that it cannot load.
            yield from (Move(name, None) for name in sorted(alone))

        like = next(filter(self.layout.is_metadata, self.others), None)
        new_files = [
            NewFile(name, partial(list, (text,)), like, len(text))
            for name, text in destination.files.items()
            if name not in self.others
        ]
        count = len(self.others) + len(self.sidecars) + len(self.entries)
        sizes = self.sizes[~renaming.carried]
        dropped = Amount(len(sizes), int(sizes.clip(0).sum()))
        return Changes(self.path, moves, new_files, count=count, dropped=dropped)


def read_store(
    path: Path, backend: Backend, layouts: Sequence[Layout], only: str | None
) -> StoreTarget:
    known, (files, first) = KnownLayouts(layouts), tee(backend.objects())
    layout = known.best_fit(file.name for file in first if (only or "") in file.name) or layouts[0]
    del first  # or it would hold on to every file
    sorter = NameSorter(layout, known, only)
    sizes, stamps, times, linked_folders = array("q"), array("q"), array("d"), 0
    others: list[str] = []
    batches = iter(lambda: list(islice(files, _NAMES_PER_BATCH)), [])
    for batch in tracked(batches, Stage("Listing", "files"), len):
        if not sorter.add_entries([file.name for file in batch]):
            kinds = [sorter.add(file.name) for file in batch]
            others += (file.name for file in compress(batch, kinds))
            linked_folders += sum(file.links_to_folder for file in compress(batch, kinds))
            batch = [file for file, kind in zip(batch, kinds, strict=True) if not kind]
        sizes.extend([file.size for file in batch])
        stamps.extend([file.stamp for file in batch])
        times.extend([file.modified for file in batch if file.modified is not None])
    store, size = Store(sorter.entries(), backend), np.asarray(sizes, np.int64)
    store = Store(store.entries.also_damaged(layout.damaged(store, size)), backend)
    notices = [
        *notices_on_names(sorter, store),
        *(Notice("sizes", text) for text in layout.size_notes(store, size)),
    ]
    if linked_folders:
        text = (
            "Symbolic links to folders are not followed, and may hide entries: "
            f"{linked_folders:,}. Give each real folder as the target."
        )
        notices.append(Notice("linked-folders", text, is_doubt=True))
    sidecars = frozenset(filter(sorter.is_sidecar, others))
    unfinished_names, unfinished = _unfinished(layout, filter(sorter.wants, others))
    return StoreTarget(
        path=path,
        kind="store",
        entries=store.entries,
        hints=hints_of(layout, store),
        halves=halves_of(layout, store),
        notices=tuple(notices),
        short=layout.short(store, size),
        unfinished=unfinished,
        layout=layout,
        backend=backend,
        sizes=size,
        stamps=np.asarray(stamps, np.int64),
        modified=(np.min(times), np.max(times)) if times else None,
        others=[name for name in others if name not in sidecars],
        sidecars=sidecars,
        unfinished_names=unfinished_names,
    )


def _unfinished(layout: Layout, others: Iterable[str]) -> tuple[list[str], Entries]:
    names, keys = [], []
    forms: Table[Form] = Table()
    form = array("i")
    for name in others:
        parsed = layout.parse(layout.unfinished(name) or "")
        if parsed or layout.is_nameless_temporary(name):
            its_form, key = parsed or (Form(WIDEST_KEY), b"")
            names.append(name)
            keys.append(key)
            form.append(forms.id(its_form))
    intact = np.zeros(len(names), np.bool_)
    return names, Entries(key_bytes(keys, WIDEST_KEY), np.asarray(form), forms.values, intact)
