"""The header of the fs connector's files, which `save_chunk_meta: false` leaves out."""

from __future__ import annotations

from struct import Struct
from typing import BinaryIO, NamedTuple

import numpy as np

from kvaudit.core.columns import Mask
from kvaudit.stores.contents import Sizes, commonest, peek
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


def belied_by_header(site: Site, rows: np.ndarray, sizes: Sizes) -> Mask | None:
    """Which of one class's files are not as long as they say. None if they have no header.

    Files of the usual size are not opened if the first of them is whole.
    """
    is_usual = sizes[rows] == commonest(sizes[rows])

    def header_bytes(row: int) -> int:
        header = read_header(site, row)
        return -1 if header is None else max(0, int(sizes[row]) - header.payload)

    lengths = np.full(len(rows), header_bytes(int(rows[is_usual][0])))
    lengths[~is_usual] = [header_bytes(row) for row in rows[~is_usual].tolist()]
    if (lengths < 0).all():
        return None
    if not _can_be_header(lengths[is_usual]).any():
        lengths[is_usual] = [header_bytes(row) for row in rows[is_usual].tolist()]
    # The header does not count its groups, so a cut of one group's length shows only by comparison.
    possible = _can_be_header(lengths)
    wrong: Mask = ~possible | (lengths != commonest(lengths[possible]))
    return wrong


def _can_be_header(lengths: np.ndarray) -> Mask:
    more = lengths - _FIRST_GROUP.size
    can_be: Mask = (more >= 0) & (more % _GROUP_BYTES == 0)
    return can_be
