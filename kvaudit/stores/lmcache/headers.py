"""The header of the fs connector's files, which `save_chunk_meta: false` leaves out."""

from __future__ import annotations

from io import SEEK_END, BytesIO
from struct import Struct
from typing import BinaryIO, NamedTuple

import numpy as np

from kvaudit.core.columns import Mask
from kvaudit.stores.contents import Sizes, largest_agreed, peek
from kvaudit.stores.layout import Site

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
