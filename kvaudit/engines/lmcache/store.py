"""The files of LMCache inside the engine's process: its fs connector's, and its local disk's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from struct import Struct
from typing import NamedTuple

import numpy as np

from kvaudit.core.columns import Mask, Table
from kvaudit.core.entries import Entries, Form
from kvaudit.core.scheme import Scheme
from kvaudit.engines.lmcache import names
from kvaudit.engines.lmcache.keys import Tagged
from kvaudit.engines.lmcache.names import CONNECTOR, DASH, DISK, SEPARATOR, Chunk
from kvaudit.stores.backend import Unreadable
from kvaudit.stores.layout import (
    Layout,
    PageKind,
    Rank,
    Sizes,
    Store,
    largest_agreed,
    leaving_behind,
    rows_by_class,
    whole_sizes,
)
from kvaudit.stores.target import Destination, Upgrade

_FIRST_GROUP = Struct("<7i")
HEADER_BYTES = _FIRST_GROUP.size
_GROUP_BYTES = 20
_MOST_CODES = 32

# The 8-bit types are left out: one of them can be stored as another.
_DTYPES = {1: "half", 2: "half", 3: "bfloat16", 4: "float"}
_TORCH_DTYPES = {"half": "float16", "float": "float32"}

_DEAD_AFTER_RESTART = (
    "LMCache's local disk keeps its index in memory, so it never reads its .pt files after a "
    "restart, migrated or not. Restart the engine and delete them."
)
_SEVERAL_FOLDERS = (
    "With several fs connector directories, LMCache picks a file's directory from its hash. "
    "kvaudit does not move files between directories, so most renamed files would be cache misses."
)
_NO_FMT = "Names up to LMCache 0.3.12 start with a format, such as vllm, that later names lack."
_DASH_IN_MODEL = (
    "Up to 0.3.9 LMCache writes a / in a model's name as -, and later as -SEP-. So the new names "
    "cannot be known, unless the folder has a file of the same model from a later release."
)
_DASH_IN_TAG = (
    "Up to 0.3.9 LMCache writes a / in a tag as -, and later as -SEP-. So the new name of a file "
    "with - in its tags cannot be known."
)
_NO_DTYPE = (
    "From 0.3.10 LMCache's names hold the dtype. These older names lack it, and kvaudit could not "
    "read it from a header for all of their files."
)


class Header(NamedTuple):
    payload: int
    dtype: str | None


def _read_header(store: Store, row: int) -> Header | None:
    return parse_header(store.read(row, 0, HEADER_BYTES) or b"")


def parse_header(data: bytes) -> Header | None:
    if len(data) < HEADER_BYTES:
        return None
    payload, memory_format, dtype, *shape = _FIRST_GROUP.unpack_from(data)
    is_known = all(0 <= code < _MOST_CODES for code in (memory_format, dtype))
    if is_known and payload > 0 and shape[0] > 0 and min(shape) >= 0:
        return Header(payload, _DTYPES.get(dtype))
    return None


def _differs_from_header(store: Store, rows: np.ndarray, sizes: Sizes) -> Mask:
    """Which files of one size class have another length than their header says, if any has one."""
    payloads = np.zeros(len(rows), np.int64)
    exists, unreadable = np.zeros((2, len(rows)), np.bool_)
    for index, row in enumerate(rows.tolist()):
        try:
            head = store.read(row, 0, HEADER_BYTES)
        except Unreadable:
            unreadable[index] = True
            continue
        header = parse_header(head or b"")
        payloads[index], exists[index] = header.payload if header else 0, head is not None
    more = sizes[rows] - payloads - HEADER_BYTES
    possible = (payloads > 0) & (more >= 0) & (more % _GROUP_BYTES == 0)
    if not possible.any() and 2 * np.count_nonzero(payloads) < len(rows):
        return np.asarray(unreadable)
    # A header does not count its groups, so a cut of one group's length shows only by comparison.
    whole = possible & (more == largest_agreed(more[possible]))
    wrong: Mask = ~whole & exists | unreadable
    return wrong


class InProcessLayout(Layout):
    title = "LMCache's in-process store"
    engines = ("lmcache",)
    hash_pattern = r"@[0-9]+@[0-9]+@-?H+(?=(?:@[^/]*)?\.(?:data|pt)\Z)"

    def sample_form(self, scheme: Scheme, suffix: str) -> Form | None:
        parsed = names.parse_chunk("vllm@org-SEP-model@1@0@0@bfloat16.data")  # it has every part
        return parsed and replace(parsed[0], spelling=names.CURRENT).under(scheme, suffix)

    def parse(self, name: str) -> tuple[Form, bytes] | None:
        return self.parse_as(name, names.DECIMAL)

    def parse_as(self, name: str, untyped: names.Spelling) -> tuple[Form, bytes] | None:
        return names.parse_chunk(name, untyped)

    def settle(self, entries: Entries) -> Entries:
        """One hex hash in 2,000 looks decimal. Reads those as hex if most untyped names are hex."""
        spellings = [chunk.spelling for chunk in _chunks(entries)]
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
            if parsed := self.parse_as(entries.name(row), names.HEX):
                form[row], entries.keys[row, : len(parsed[1])] = forms.id(parsed[0]), [*parsed[1]]
        used, dense = np.unique(form, return_inverse=True)
        return replace(entries, form=dense.astype(np.int32), forms=[forms.values[n] for n in used])

    def unfinished(self, name: str) -> str | None:
        return names.unfinished(name)

    def model(self, form: Form) -> str:
        return names.read_back(_chunk(form).model, DASH)

    def model_title(self, store: Store, form: Form) -> str:
        return _chunk(form).model

    def rank(self, store: Store, form: Form) -> Rank:
        _, ranks, rank = _chunk(form).ranks.split("@")
        return Rank(int(rank), int(ranks))

    def header_size(self, head: bytes, size: int) -> int:
        header = parse_header(head)
        more = size - header.payload - HEADER_BYTES if header else -1
        return HEADER_BYTES + more if more >= 0 and more % _GROUP_BYTES == 0 else 0

    def page_kind(self, store: Store, form: Form) -> PageKind:
        chunk, (rank, ranks) = _chunk(form), self.rank(store, form)
        dtype = _TORCH_DTYPES.get(chunk.dtype[1:], chunk.dtype[1:])
        layers = (int(chunk.layer[1:]),) if chunk.layer else None
        model = self.model(form)
        return PageKind(model, names.AXES, dtype, rank, ranks, layers=layers, compact=True)

    def view(self, store: Store, scheme: Scheme) -> Scheme:
        """A name cannot hold `/`, so tags that differ only by how it is spelled share a file."""
        if not isinstance(scheme, Tagged):
            return scheme
        slashes = {chunk.slash for chunk in _chunks(store)}
        slash = DASH if DASH in slashes else min(slashes, default=SEPARATOR)
        viewed = copy(scheme)
        viewed.respell = partial(names.read_back, slash=slash)
        return viewed

    def size_class(self, form: Form) -> object:
        return replace(_chunk(form), key_size=0, suffix="", number="")

    def damaged(self, store: Store, sizes: Sizes) -> Mask:
        wrong = sizes <= 0
        for members in rows_by_class(self.classes(store)):
            rows = members[~wrong[members]]
            if len(rows) and _chunk(store.forms[store.entries.form[rows[0]]]).backend == CONNECTOR:
                wrong[rows] = _differs_from_header(store, rows, sizes)
        return wrong

    def short(self, store: Store, sizes: Sizes) -> Mask:
        short: Mask = sizes < whole_sizes(self.classes(store), sizes)
        # A file that agrees with its header is whole. It may be small because it is compressed.
        for members in rows_by_class(self.classes(store)):
            whole = members[~store.entries.damaged[members]]
            if short[whole].any() and _read_header(store, int(whole[0])):
                short[members] = False
        return short

    def headers(self, store: Store, rows: np.ndarray) -> Iterator[tuple[int, Header | None]]:
        """Of those rows, all of one form, that can have a header."""
        if _chunk(store.forms[store.entries.form[rows[0]]]).backend == CONNECTOR:
            yield from ((row, _read_header(store, row)) for row in rows.tolist())

    def notes(self, store: Store) -> Iterator[str]:
        if any(chunk.backend == DISK for chunk in _chunks(store)):
            yield _DEAD_AFTER_RESTART

    def destination(self, store: Store, upgrade: Upgrade) -> Destination:
        plain, new = super().destination(store, upgrade), upgrade.new
        completed = _with_missing_parts(self, store, new)
        obstacles = {form: why for form, why in completed.items() if isinstance(why, str)}
        moves = upgrade.old != new and any(chunk.backend == CONNECTOR for chunk in _chunks(store))
        destination = Destination(
            lambda form, suffix: plain.reform(_chunk(completed[form]), suffix),
            warnings=(_SEVERAL_FOLDERS,) if moves else (),
            futile=all(chunk.backend == DISK for chunk in _chunks(store)),
        )
        return leaving_behind(obstacles, store, destination)


def _chunk(form: object) -> Chunk:
    assert isinstance(form, Chunk)
    return form


def _chunks(source: Store | Entries) -> list[Chunk]:
    return [_chunk(form) for form in source.forms]


def _with_missing_parts(
    layout: InProcessLayout, store: Store, new: Scheme
) -> dict[Form, Chunk | str]:
    """Each form with the parts that its new name needs, or why they cannot be known."""
    chunks = _chunks(store)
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
            dtype = _dtype(store, layout.headers(store, rows))
            return replace(chunk, dtype=f"@{dtype}") if dtype else _NO_DTYPE
        return chunk

    by_form = zip(chunks, rows_by_class(store.entries.form), strict=True)
    return {chunk: complete(chunk, rows) for chunk, rows in by_form}


def _dtype(store: Store, headers: Iterator[tuple[int, Header | None]]) -> str | None:
    """The dtype that every header gives. Sizes can be equal, so each file is read."""
    found = set()
    for row, header in headers:
        if header or not store.entries.damaged[row]:
            found.add(header.dtype if header else None)
        if None in found or len(found) > 1:
            return None
    return found.pop() if found else None
