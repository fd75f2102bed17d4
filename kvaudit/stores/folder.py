"""An engine's store folder."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from kvaudit.core.changes import Changes, Move, NewFile
from kvaudit.core.columns import Table, key_bytes
from kvaudit.core.entries import Entries, Form
from kvaudit.core.findings import Notice
from kvaudit.core.progress import Stage, tracked
from kvaudit.files.walk import File, in_threads
from kvaudit.stores.layout import Content, Layout, Site, page_content, peek
from kvaudit.stores.named import WIDEST_KEY, Named, Sorter, hints_of, notices_on_names
from kvaudit.stores.target import Depth, Destination, Renaming, Target

_FILES_A_SHARE = 256


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Folder(Named):
    stamps: NDArray[np.int64]
    others: list[str] = field(default_factory=list)
    """The names that are not entries, or that `--only` leaves out."""
    unfinished_names: list[str] = field(default_factory=list)
    """Those of `others` that `unfinished` describes, in its order."""

    def with_pages_read(self, depth: Depth) -> Target:
        """No engine stores a checksum, so this finds only unreadable files and pages of zeros."""
        if depth is Depth.NAMES:
            return self
        rows = np.flatnonzero(~self.entries.damaged)
        shares = np.array_split(rows, len(rows) // _FILES_A_SHARE + 1)
        check = partial(self._contents, to_the_end=depth is Depth.BYTES)
        # For a few bytes a file, threads spend more on the interpreter's lock than they gain.
        reading = in_threads(check, shares) if depth is Depth.BYTES else (check(s) for s in shares)
        with closing(reading) as results:
            stage = Stage("Reading pages", "files", len(rows))
            found = [content for share in tracked(results, stage, len) for content in share]
        unreadable, zeros = np.zeros((2, len(self.entries)), np.bool_)
        unreadable[rows] = [content == "unreadable" for content in found]
        zeros[rows] = [content == "zeros" for content in found]
        target = self._with_damage(unreadable, zeros, depth, has_data="data" in found)
        text = (
            f"Files read to their end: {len(found) - found.count(None):,}. The engine keeps no "
            "checksum, so a wrong byte in one of the right size shows only with --model."
        )
        return target.noting(Notice("no-checksum", text)) if depth is Depth.BYTES else target

    def _contents(self, rows: np.ndarray, *, to_the_end: bool) -> list[Content | None]:
        def look(file: BinaryIO) -> Content:
            return page_content(file, self.layout.header_size(file), to_the_end=to_the_end)

        return [peek(self.path, self.entries.name(row), look) for row in rows.tolist()]

    def changes(self, renaming: Renaming, destination: Destination) -> Changes:
        removed = set[str]()
        if renaming.unfinished is not None:
            removed.update(compress(self.unfinished_names, ~renaming.unfinished))

        def moves() -> Iterator[Move]:
            yield from (Move(name, None if name in removed else name) for name in self.others)
            for entry, new_name in enumerate(renaming.names()):
                yield Move(self.entries.name(entry), new_name, int(self.stamps[entry]))

        like = next(filter(self.layout.is_metadata, self.others), None)
        new_files = [
            NewFile(name, partial(list, (text,)), like, len(text))
            for name, text in destination.files.items()
            if name not in self.others
        ]
        return Changes(self.path, moves, new_files, count=len(self.others) + len(self.entries))


def read_folder(root: Path, sorter: Sorter, files: Iterable[File]) -> Folder:
    sizes, stamps, others, linked_folders = array("q"), array("q"), [], 0
    for file in tracked(files, Stage("Listing", "files")):
        if sorter.add(file.name):
            others.append(file.name)
            linked_folders += file.links_to_folder
        else:
            sizes.append(file.size)
            stamps.append(file.stamp)
    layout, site, size = sorter.layout, sorter.site(root), np.asarray(sizes, np.int64)
    site = Site(site.entries.also_damaged(layout.damaged(site, size)), root)
    notices = [
        *notices_on_names(sorter, site),
        *(Notice("sizes", text) for text in layout.size_notes(site, size)),
    ]
    if linked_folders:
        text = (
            "Symbolic links to folders are not followed, and may hide entries: "
            f"{linked_folders:,}. Give each real folder as the target."
        )
        notices.append(Notice("linked-folders", text, is_doubt=True))
    unfinished_names, unfinished = _unfinished(layout, filter(sorter.wants, others))
    return Folder(
        path=root,
        kind="store",
        entries=site.entries,
        hints=hints_of(layout, site),
        notices=tuple(notices),
        short=layout.short(site, size),
        unfinished=unfinished,
        layout=layout,
        root=root,
        stamps=np.asarray(stamps, np.int64),
        others=others,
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
