"""The files of LMCache inside the engine's process: its fs connector's, and its local disk's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from io import SEEK_END, BytesIO
from struct import Struct
from typing import BinaryIO, NamedTuple

import numpy as np

from kvaudit.core.columns import Mask, Table
from kvaudit.core.entries import Entries, Form
from kvaudit.core.scheme import Scheme
from kvaudit.engines.lmcache import names
from kvaudit.engines.lmcache.keys import Tagged
from kvaudit.engines.lmcache.names import CONNECTOR, DASH, DISK, SEPARATOR, Chunk
from kvaudit.stores.layout import (
    Layout,
    Rank,
    Site,
    Sizes,
    largest_agreed,
    leaving_behind,
    peek,
    rows_by_class,
    whole_sizes,
)
from kvaudit.stores.target import Destination, Upgrade

_FIRST_GROUP = Struct("<7i")
_GROUP_BYTES = 20
_MOST_CODES = 32

# The 8-bit types are left out: one of them can be stored as another.
_DTYPES = {1: "half", 2: "half", 3: "bfloat16", 4: "float"}


class Header(NamedTuple):
    payload: int
    dtype: str | None


def read_header(site: Site, row: int) -> Header | None:
    return peek(site.root, site.entries.name(row), _header)


def _header(file: BinaryIO) -> Header | None:
    data = file.read(_FIRST_GROUP.size)
    if len(data) < _FIRST_GROUP.size:
        return None
    payload, memory_format, dtype, *shape = _FIRST_GROUP.unpack(data)
    is_known = all(0 <= code < _MOST_CODES for code in (memory_format, dtype))
    if is_known and payload > 0 and shape[0] > 0 and min(shape) >= 0:
        return Header(payload, _DTYPES.get(dtype))
    return None


def belied_by_header(site: Site, rows: np.ndarray, sizes: Sizes) -> Mask:
    """Which of one class's files are not as long as they say. None is, if they have no header."""
    found = [peek(site.root, site.entries.name(row), _payload) for row in rows.tolist()]
    payloads = np.array([payload or 0 for payload in found], np.int64)
    more = sizes[rows] - payloads - _FIRST_GROUP.size
    possible = (payloads > 0) & (more >= 0) & (more % _GROUP_BYTES == 0)
    if not possible.any() and 2 * np.count_nonzero(payloads) < len(rows):
        return np.zeros(len(rows), np.bool_)
    # A header does not count its groups, so a cut of one group's length shows only by comparison.
    whole = possible & (more == largest_agreed(more[possible]))
    wrong: Mask = ~whole & np.array([payload is not None for payload in found], np.bool_)
    return wrong


def _payload(file: BinaryIO) -> int:
    header = _header(file)
    return header.payload if header else 0


def header_size(file: BinaryIO) -> int:
    """0 for a file that has no header."""
    payload = _payload(file)
    size = file.seek(0, SEEK_END) - payload
    more = size - _FIRST_GROUP.size
    return size if payload and more >= 0 and more % _GROUP_BYTES == 0 else 0


def without_header(data: bytes) -> bytes:
    return data[header_size(BytesIO(data)) :]


class InProcessLayout(Layout):
    title = "LMCache's in-process store"
    engines = ("lmcache",)

    def parse(self, name: str) -> tuple[Form, bytes] | None:
        return names.parse_chunk(name)

    def settle(self, entries: Entries) -> Entries:
        """One hex hash in 2,000 has no letter. It is hex if most hashes of its time are."""
        spellings = [chunk.spelling for chunk in _chunks(Site(entries, None))]
        decimal, hexadecimal = (
            np.array([spelling == each for spelling in spellings], np.bool_)[entries.form]
            for each in (names.DECIMAL, names.HEX)
        )
        if np.count_nonzero(hexadecimal) <= np.count_nonzero(decimal):
            return entries
        forms: Table[Form] = Table()
        forms.ids(entries.forms)
        form = entries.form.copy()
        for row in np.flatnonzero(decimal).tolist():
            if parsed := names.parse_chunk(entries.name(row), names.HEX):
                form[row], entries.keys[row, : len(parsed[1])] = forms.id(parsed[0]), [*parsed[1]]
        used, dense = np.unique(form, return_inverse=True)
        return replace(entries, form=dense.astype(np.int32), forms=[forms.values[n] for n in used])

    def unfinished(self, name: str) -> str | None:
        return names.unfinished(name)

    def model(self, form: Form) -> str:
        return names.read_back(_chunk(form).model, DASH)

    def rank(self, site: Site, form: Form) -> Rank:
        _, ranks, rank = _chunk(form).ranks.split("@")
        return Rank(int(rank), int(ranks))

    def header_size(self, file: BinaryIO) -> int:
        return header_size(file)

    def view(self, site: Site, scheme: Scheme) -> Scheme:
        """A name cannot hold `/`, so tags that differ only by how it is spelled share a file."""
        if not isinstance(scheme, Tagged):
            return scheme
        slash = DASH if any(chunk.slash == DASH for chunk in _chunks(site)) else SEPARATOR
        viewed = copy(scheme)
        viewed.respell = partial(names.read_back, slash=slash)
        return viewed

    def size_class(self, form: Form) -> object:
        return replace(_chunk(form), key_size=0, suffix="", number="")

    def damaged(self, site: Site, sizes: Sizes) -> Mask:
        wrong = sizes <= 0
        for members in rows_by_class(self.classes(site)):
            rows = members[~wrong[members]]
            if len(rows) and _chunk(site.forms[site.entries.form[rows[0]]]).backend == CONNECTOR:
                wrong[rows] = belied_by_header(site, rows, sizes)
        return wrong

    def short(self, site: Site, sizes: Sizes) -> Mask:
        short: Mask = sizes < whole_sizes(self.classes(site), sizes)
        # With a header, a file that passed is whole: it may be compressed.
        for members in rows_by_class(self.classes(site)):
            whole = members[~site.entries.damaged[members]]
            if short[whole].any() and read_header(site, int(whole[0])):
                short[members] = False
        return short

    def notes(self, site: Site) -> Iterator[str]:
        if any(chunk.backend == DISK for chunk in _chunks(site)):
            yield _DEAD_AFTER_RESTART

    def destination(self, site: Site, upgrade: Upgrade) -> Destination:
        plain, new = super().destination(site, upgrade), upgrade.new
        completed = _completed(site, new)
        obstacles = {form: why for form, why in completed.items() if isinstance(why, str)}
        moves = upgrade.old != new and any(chunk.backend == CONNECTOR for chunk in _chunks(site))
        destination = Destination(
            lambda form, suffix: plain.reform(_chunk(completed[form]), suffix),
            warnings=(_SEVERAL_FOLDERS,) if moves else (),
            futile=all(chunk.backend == DISK for chunk in _chunks(site)),
        )
        return leaving_behind(obstacles, site, destination)


def _chunk(form: object) -> Chunk:
    assert isinstance(form, Chunk)
    return form


def _chunks(site: Site) -> list[Chunk]:
    return [_chunk(form) for form in site.forms]


def _completed(site: Site, new: Scheme) -> dict[Form, Chunk | str]:
    """Each form with the parts that its new name needs, or why they cannot be known."""
    chunks = _chunks(site)
    models = defaultdict(set)
    for chunk in chunks:
        if chunk.slash == SEPARATOR:
            models[names.read_back(chunk.model, DASH)].add(chunk.model)

    def complete(chunk: Chunk, rows: np.ndarray) -> Chunk | str:
        after = chunk.under(new, "")
        if after.spelling.has_fmt and not chunk.fmt:
            return _NO_FMT
        if after.slash != chunk.slash == DASH:
            known = models[chunk.model] if DASH in chunk.model else {chunk.model}
            if DASH in chunk.suffix:
                return _DASH_IN_TAG
            if len(known) != 1:
                return _DASH_IN_MODEL
            chunk = replace(chunk, model=min(known))
        if after.spelling.has_dtype and not chunk.dtype:
            dtype = _dtype(site, rows) if chunk.backend == CONNECTOR else None
            return replace(chunk, dtype=f"@{dtype}") if dtype else _NO_DTYPE
        return chunk

    by_form = zip(chunks, rows_by_class(site.entries.form), strict=True)
    return {chunk: complete(chunk, rows) for chunk, rows in by_form}


def _dtype(site: Site, rows: np.ndarray) -> str | None:
    """The one that every header gives. Two 16-bit types have one size, so each file is read."""
    found = set()
    for row in rows.tolist():
        header = read_header(site, row)
        if header or not site.entries.damaged[row]:
            found.add(header.dtype if header else None)
        if None in found or len(found) > 1:
            return None
    return found.pop() if found else None


_DEAD_AFTER_RESTART = (
    "LMCache's local disk keeps its index in memory, so its .pt files are dead after a restart, "
    "migrated or not. Restart the engine and delete them."
)
_SEVERAL_FOLDERS = (
    "With several fs connector directories, LMCache looks for a key in number abs(hash) mod their "
    "count. Files are renamed where they lie, so most would then be missed."
)
_NO_FMT = "Names up to LMCache 0.3.12 start with a format, such as vllm, that later names lack."
_DASH_IN_MODEL = (
    "Up to 0.3.9 LMCache spells / in a model's name as -, and later as -SEP-, so the new names "
    "cannot be known, unless the folder holds a later file of the same model."
)
_DASH_IN_TAG = (
    "Up to 0.3.9 LMCache spells / in a tag as -, and later as -SEP-, so the new name of a file "
    "with - in its tags cannot be known."
)
_NO_DTYPE = (
    "From 0.3.10 LMCache's names hold the dtype. Older names lack it, and no header gives one "
    "for all of their files."
)
