"""A store that we cannot reach, as its names: one a line, as `find` prints them."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from xxhash import xxh3_128_digest

from kvaudit.audit.keys import Numbering
from kvaudit.core.columns import NONE, Table, Words
from kvaudit.core.errors import InputError
from kvaudit.files.chunks import peek
from kvaudit.files.records import strings
from kvaudit.files.text import PIECE_BYTES, TextInput, line_pieces
from kvaudit.stores.capitals import AnyCaseSorter, lowered
from kvaudit.stores.layout import Layout
from kvaudit.stores.layouts import LAYOUTS, layout_of
from kvaudit.stores.named import Named, Sorter

_SIZES_UNSEEN = "A listing shows no sizes, so damaged files are not found."
_ARRAY = re.compile(rb'\s*\[\s*(?:"|null\s*,)')


def read_listing(path: Path | TextInput, only: str | None = None) -> Named:
    """A pipe can be read only once, so whoever has looked at it passes its `TextInput`."""
    text = path if isinstance(path, TextInput) else TextInput(path)
    layout = _layout(text, only) or (_layout(text, None) if only else None)
    if layout is None:
        raise _not_a_listing(text)
    sorter = AnyCaseSorter(layout, LAYOUTS, only)
    _sort(_batches(text), sorter)
    site = sorter.site(None)
    where = Path("-" if text.label == "<stdin>" else text.label)
    listing = Named(where, "listing", site.entries, layout=layout, site=site)
    listing.hear(sorter)
    listing.notes.append(_SIZES_UNSEEN)
    return listing


def _layout(text: TextInput, only: str | None) -> Layout | None:
    return layout_of((lowered(name) for name in _names(text) if (only or "") in name), None)


def _batches(text: TextInput) -> Iterator[list[str]]:
    for lines in _lines(text):
        names = (line.strip(" \t").removeprefix("./") for line in lines)
        yield [name for name in names if name.strip() and name != "." and name[-1] != "/"]


def _lines(text: TextInput) -> Iterator[list[str]]:
    head, chunks = peek(text.text(), 4 << 10)
    if _ARRAY.match(head):
        return strings(chunks, text.label)
    ended = (chunk.replace(b"\0", b"\n") for chunk in chunks)  # as by `find -print0`
    pieces = (p.data for p in line_pieces(ended, text.label, PIECE_BYTES) if not p.data.isspace())
    return (data.decode(errors="surrogateescape").split("\n") for data in pieces)


def _names(text: TextInput) -> Iterator[str]:
    for batch in _batches(text):
        yield from batch


def _sort(batches: Iterable[list[str]], sorter: Sorter) -> None:
    """Each name once. Lines are remembered by their digests, which take no object."""
    lines, folders = Numbering(words=2), Numbering(words=2)
    kinds: Table[str] = Table()
    other_line, other_kind = array("i"), array("i")
    for names in batches:
        known = len(lines)
        numbers, first = np.unique(lines.number(_digests(names)), return_index=True)
        is_new = numbers >= known
        for number, row in zip(numbers[is_new].tolist(), first[is_new].tolist(), strict=True):
            if kind := sorter.add(names[row]):
                other_line.append(number)
                other_kind.append(kinds.id(kind))
        folders.number(_digests(_ancestors(names)))
    is_folder = folders.find(lines.values[np.asarray(other_line, np.int32)]) != NONE
    counts = np.bincount(np.asarray(other_kind, np.int32)[is_folder])
    sorter.others.subtract(dict(zip(kinds.values, counts.tolist(), strict=False)))


def _ancestors(names: Sequence[str]) -> set[str]:
    found: set[str] = set()
    level: Iterable[str] = names
    while level := {name.rpartition("/")[0] for name in level} - found - {""}:
        found.update(level)
    return found


def _digests(names: Iterable[str]) -> Words:
    digests = (xxh3_128_digest(name.encode(errors="surrogateescape")) for name in names)
    return np.frombuffer(b"".join(digests), np.uint64).reshape(-1, 2)


def _not_a_listing(text: TextInput) -> InputError:
    first = "".join(islice(_names(text), 8)).lstrip()
    is_log = first.startswith(("{", "[")) and any(
        field in first for field in ('tokens"', 'token_ids"', 'input_ids"')
    )
    cause = "no line is a name that a known engine stores" if first else "it lists no file"
    hint = " This looks like a request log: pass it with --requests." if is_log else ""
    return InputError(
        f"{text.label}: {cause}.{hint} A target is a snapshot, an engine's store folder, an event "
        "file, or a listing with one stored name a line, as `find` prints them"
    )
