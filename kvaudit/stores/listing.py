"""A store as a list of its names, one a line, as `find` or `ls` prints them."""

from __future__ import annotations

import re
from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, compress, islice, pairwise
from pathlib import Path

import numpy as np
from xxhash import xxh3_128_digest

from kvaudit.core import kernel
from kvaudit.core.changes import CONTROL, HALF_MIGRATED, parse_run
from kvaudit.core.columns import NONE, Mask, Table, Words
from kvaudit.core.entries import Entries, Form
from kvaudit.core.errors import InputError
from kvaudit.core.findings import Notice
from kvaudit.core.numbering import Numbering
from kvaudit.core.progress import Stage, tracked
from kvaudit.files.records import strings
from kvaudit.files.source import peek
from kvaudit.files.text import Piece, TextInput, line_pieces
from kvaudit.files.walk import File
from kvaudit.stores.layout import TEMPORARY, Layout, Store
from kvaudit.stores.listing_lines import HAS_COLUMNS, has_a_name_in_a_column, name_lines
from kvaudit.stores.listing_templates import Lines, Template
from kvaudit.stores.names import (
    WIDEST_KEY,
    KnownLayouts,
    NamedTarget,
    NameSorter,
    halves_of,
    hints_of,
    notices_on_names,
)
from kvaudit.stores.target import Target

_SIZES_UNSEEN = "Only the names in a listing are read, so damaged files are not found."
_RUN = re.compile(rf"(?:^|/){re.escape(CONTROL)}(?:/([^/]*)|$)")
_PIECE_BYTES = 1 << 20
_LINES_WORTH_A_TEMPLATE = 61  # A prime, so that samples do not all hit one rank or folder.
_MISSES = 4
_LINES_DIAGNOSED = 64
_ARRAY = re.compile(rb'\s*\[\s*(?:"|null\s*,)')


class ListingBackend:
    """A file that lists a store's names. It has neither their sizes nor their bytes."""

    def __init__(self, text: TextInput, known: KnownLayouts) -> None:
        self._text, self._known = text, known
        self.label = text.label

    def pieces(self) -> Iterator[bytes]:
        """Many bare names at a time, one a line."""
        pieces = name_lines(_raw_pieces(self._text), self._known.is_entry)
        return (data for data in pieces if not data.isspace())

    def objects(self) -> Iterator[File]:
        for data in self.pieces():
            yield from (File(name, -1, 0, False) for name in map(_name, data.split(b"\n")) if name)

    def read(self, name: str, start: int = 0, length: int | None = None) -> None:
        return None

    def read_config(self, name: str) -> None:
        return None


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Listing(NamedTarget):
    def without_names(self) -> Target:
        return replace(self, entries=self.entries.without_keys())


def read_listing(
    path: Path | TextInput, layouts: Sequence[Layout], only: str | None = None
) -> Listing:
    """A pipe can be read only once, so a caller that has looked at it passes its `TextInput`."""
    text, known = path if isinstance(path, TextInput) else TextInput(path), KnownLayouts(layouts)
    backend = ListingBackend(text, known)

    def best_fit(part: str) -> Layout | None:
        return known.best_fit(known.lowered(f.name) for f in backend.objects() if part in f.name)

    layout = (best_fit(only) if only else None) or best_fit("")
    if layout is None:
        raise _not_a_listing(backend, known)
    sorter = _AnyCaseSorter(layout, known, only)
    reader = _Reader(sorter, only)
    reader.read(backend, text.size)
    store = Store(sorter.entries(), backend)
    notices = [*notices_on_names(sorter, store), Notice("sizes", _SIZES_UNSEEN)]
    if layout.sidecar:
        advice = f"When you delete or rename an entry, do the same to its {layout.sidecar} file."
        notices.append(Notice("layout", advice))
    if any(phase.is_midway for _, phase in filter(None, map(parse_run, reader.runs))):
        doubt = HALF_MIGRATED.format("The store that was listed")
        notices.insert(0, Notice("half-migrated", doubt, is_doubt=True))
    return Listing(
        path=Path("-" if text.label == "<stdin>" else text.label),
        kind="listing",
        entries=store.entries,
        hints=hints_of(layout, store),
        halves=halves_of(layout, store),
        notices=tuple(notices),
        unplanned_files=sorter.others[TEMPORARY],
        layout=layout,
        backend=backend,
    )


def _raw_pieces(text: TextInput) -> Iterator[Piece]:
    head, chunks = peek(text.text(), 4 << 10)
    if not _ARRAY.match(head):
        ended = (chunk.replace(b"\0", b"\n") for chunk in chunks)  # as by `find -print0`
        yield from line_pieces(ended, text.label, _PIECE_BYTES)
        return
    first = 1
    for names in strings(chunks, text.label):
        yield Piece(text.label, first, "\n".join(names).encode(errors="surrogateescape"))
        first += len(names)


def _name(line: bytes) -> str:
    """Empty if the line names no file."""
    name = line.decode(errors="surrogateescape").strip(" \t").removeprefix("./")
    return name if name.strip() and name not in (".", "..") and name[-1] != "/" else ""


class _Spellings:
    """How the listing spelled some of its names. They are packed to save memory."""

    def __init__(self) -> None:
        self._rows, self._bounds, self._text = array("q"), array("q", [0]), bytearray()

    def add(self, row: int, name: str) -> None:
        self._rows.append(row)
        self._text += name.encode(errors="surrogateescape")
        self._bounds.append(len(self._text))

    def get(self, row: int) -> str | None:
        at = bisect_left(self._rows, row)
        if at == len(self._rows) or self._rows[at] != row:
            return None
        return self._text[self._bounds[at] : self._bounds[at + 1]].decode(errors="surrogateescape")


@dataclass(frozen=True, repr=False, eq=False)
class _Listed(Entries):
    spellings: _Spellings = field(default_factory=_Spellings)
    rows: np.ndarray | None = None
    """Where each entry was among the names, if some were repeats."""

    def name_as_given(self, entry: int) -> str:
        row = entry if self.rows is None else int(self.rows[entry])
        return self.spellings.get(row) or self.name(entry)


class _AnyCaseSorter(NameSorter):
    """Also takes hashes in upper case, and takes a repeated name once."""

    def __init__(self, layout: Layout, known: KnownLayouts, only: str | None) -> None:
        super().__init__(layout, known, only)
        self._lowered = known.lowered
        self._spellings = _Spellings()

    def _parse(self, name: str) -> tuple[Form, bytes] | None:
        if parsed := super()._parse(name):
            return parsed
        if parsed := super()._parse(self._lowered(name)):
            self._spellings.add(len(self._form), name)
        return parsed

    def entries(self) -> Entries:
        entries = super().entries()
        rows = _first_mentions(entries)
        kept = slice(None) if rows is None else rows
        columns = entries.keys[kept], entries.form[kept], entries.forms, entries.damaged[kept]
        return _Listed(*columns, self._spellings, rows)


def _first_mentions(entries: Entries) -> np.ndarray | None:
    """The row where each name first appears. None if no name repeats."""
    words = entries.keys.view(np.uint64)
    # Sorting 8 bytes of each name is enough to rule out repeats in nearly every listing.
    brief = np.sort(words[:, 0] + entries.form.astype(np.uint64))
    if (brief[1:] != brief[:-1]).all():
        return None
    names = Numbering(words=words.shape[1] + 1)
    numbers = names.number(np.column_stack((words, entries.form.astype(np.uint64))))
    return np.asarray(np.unique(numbers, return_index=True)[1])


class _Reader:
    """Gives the sorter each file's name, and skips folders. It keeps no object per line."""

    def __init__(self, sorter: NameSorter, only: str | None) -> None:
        self._sorter, self._only = sorter, only
        self._others = Numbering(words=2)
        self._kinds: Table[str] = Table()
        self._kind = array("i")
        self._may_be_folders = False
        self.runs: set[str] = set()
        """The folders of in-place runs. What is in them is no part of the store."""

    def read(self, backend: ListingBackend, size: int | None) -> None:
        pieces = tracked(backend.pieces(), Stage("Reading names", "bytes", size), len)
        for data, following in pairwise(chain(pieces, [b""])):
            lines = Lines(data)
            self._take_one_by_one(lines, self._take_by_template(lines), following)
        kind = np.asarray(self._kind, np.int32)
        if self._may_be_folders:
            folders = Numbering(words=2)
            for data in backend.pieces():
                folders.number(_digests(_ancestors(list(map(_name, data.split(b"\n"))))))
            kind = kind[folders.find(self._others.values) == NONE]
        counts = np.bincount(kind).tolist()
        self._sorter.others = Counter(dict(zip(self._kinds.values, counts, strict=False)))

    def _take_by_template(self, lines: Lines) -> Mask:
        """Takes the lines that fit a template, and returns the others."""
        left = np.ones(len(lines), np.bool_)
        keys, form = np.zeros((len(lines), WIDEST_KEY), np.uint8), np.zeros(len(lines), np.int32)
        if not (kernel.IN_USE and self._sorter.layout.spells_keys_in_hex):
            return left
        misses = 0
        for row in range(0, len(lines), _LINES_WORTH_A_TEMPLATE):
            if misses > _MISSES or not left[row]:
                continue
            if template := self._template(lines[row]):
                rows, found = template.read(lines, left)
                keys[rows, : found.shape[1]], form[rows] = found, self._sorter.number(template.form)
                left[rows] = False
                misses += len(rows) < _LINES_WORTH_A_TEMPLATE
        self._sorter.add_parsed(keys[~left], form[~left])
        return left

    def _template(self, line: bytes) -> Template | None:
        name = _name(line)
        if parsed := self._sorter.layout.parse(name):
            template = Template.of(parsed[0], "./" if line.startswith(b"./") else "")
            wanted = (self._only or "").encode(errors="surrogateescape")
            first, *others = template.fixed_parts
            if any(wanted in part for part in (first.removeprefix(b"./"), *others)):
                return template
        return None

    def _take_one_by_one(self, lines: Lines, chosen: Mask, following: bytes) -> None:
        others: dict[str, str] = {}
        for start, end in zip(
            lines.starts[chosen].tolist(), lines.ends[chosen].tolist(), strict=True
        ):
            line = lines.data[start:end]
            after = (lines.data, end + 1) if end + 1 < len(lines.data) else (following, 0)
            if after[0].startswith(line + b"/", after[1]):
                continue  # `find` prints a folder just before its contents
            name = _name(line)
            if CONTROL in name and (match := _RUN.search(name)):
                self.runs.add(match[1] or "")
            elif name and (kind := self._sorter.add(name)):
                others[name] = kind
                self._may_be_folders |= "." not in name.rpartition("/")[2]
        known = len(self._others)
        is_new = (self._others.number(_digests(others)) >= known).tolist()
        self._kind.extend(map(self._kinds.id, compress(others.values(), is_new)))


def _ancestors(names: Sequence[str]) -> set[str]:
    found: set[str] = set()
    level: Iterable[str] = names
    while level := {name.rpartition("/")[0] for name in level} - found - {""}:
        found.update(level)
    return found


def _digests(names: Iterable[str]) -> Words:
    digests = (xxh3_128_digest(name.encode(errors="surrogateescape")) for name in names)
    return np.frombuffer(b"".join(digests), np.uint64).reshape(-1, 2)


def _not_a_listing(backend: ListingBackend, known: KnownLayouts) -> InputError:
    lines = [file.name for file in islice(backend.objects(), _LINES_DIAGNOSED)]
    encoded = (line.encode(errors="surrogateescape") for line in lines)
    if any(has_a_name_in_a_column(line, known.is_entry) for line in encoded):
        return InputError(f"{backend.label}: {HAS_COLUMNS}")
    first = "".join(lines[:8]).lstrip()
    is_log = first.startswith(("{", "[")) and any(
        field in first for field in ('tokens"', 'token_ids"', 'input_ids"')
    )
    cause = "no line is a name that a known engine stores" if first else "it lists no file"
    hint = " This looks like a request log: pass it with --requests." if is_log else ""
    return InputError(
        f"{backend.label}: {cause}.{hint} A target is a snapshot, an engine's store folder, an "
        "event file, or a listing with one stored name a line, as `find` prints them"
    )
