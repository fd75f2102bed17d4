"""One safetensors file of pages, read by ranges.

The safetensors library cannot stream a file out, dies of SIGBUS if a mapped file is cut, and needs
torch for bf16 and fp8. Its format is a JSON header and then raw bytes, so both ends are here.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from kvaudit.files.errors import PARSE_ERRORS
from kvaudit.files.limits import MAX_HEADER_BYTES
from kvaudit.stores.snapshot.folder import Folder

TENSOR = "kv"
CHUNK_BYTES = 1 << 20

_LENGTH_BYTES = 8
_METADATA = "__metadata__"

DTYPES: Mapping[str, tuple[str, int]] = {
    "bool": ("BOOL", 1),
    "uint8": ("U8", 1),
    "int8": ("I8", 1),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e4m3fnuz": ("F8_E4M3FNUZ", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e5m2fnuz": ("F8_E5M2FNUZ", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "uint16": ("U16", 2),
    "int16": ("I16", 2),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "uint32": ("U32", 4),
    "int32": ("I32", 4),
    "float32": ("F32", 4),
    "uint64": ("U64", 8),
    "int64": ("I64", 8),
    "float64": ("F64", 8),
}
"""By the name in torch and NumPy: the name in safetensors, and the bytes in an element."""

_ELEMENT_BYTES = dict(DTYPES.values())

Pages = NDArray[np.int64]


class PageFormat(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    size: int
    """In bytes."""


class _Tensor(msgspec.Struct):
    dtype: str
    shape: Annotated[list[Annotated[int, msgspec.Meta(ge=0)]], msgspec.Meta(max_length=64)]
    data_offsets: tuple[int, int]


class _Header(msgspec.Struct, forbid_unknown_fields=True):
    tensor: _Tensor = msgspec.field(name=TENSOR)
    metadata: dict[str, str] | None = msgspec.field(name=_METADATA, default=None)


def encode_header(page: PageFormat, pages: int, metadata: Mapping[str, str] | None = None) -> bytes:
    tensor = _Tensor(page.dtype, [pages, *page.shape], (0, pages * page.size))
    text = msgspec.json.encode({**({_METADATA: metadata} if metadata else {}), TENSOR: tensor})
    text += b" " * (-len(text) % 8)  # Aligns the data for readers that map the file.
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


@dataclass(frozen=True, eq=False)
class Shard:
    """A file whose header and length agree with each other and with the manifest."""

    folder: Folder
    name: str
    page: PageFormat
    start: int
    """The offset of the first page."""
    metadata: Mapping[str, str] | None

    @classmethod
    def open(cls, folder: Folder, name: str, pages: int) -> Shard | None:
        """None if the file is absent, or is not a whole shard of that many pages."""
        size = folder.size(name)
        if size is None or not pages:
            return None
        with folder.reading(name) as descriptor:
            length = int.from_bytes(os.pread(descriptor, _LENGTH_BYTES, 0), "little")
            if length > MAX_HEADER_BYTES:
                return None
            text = os.pread(descriptor, length, _LENGTH_BYTES)
        try:
            header = msgspec.convert(json.loads(text.decode(), object_pairs_hook=_unique), _Header)
        except PARSE_ERRORS:
            return None
        tensor, start = header.tensor, _LENGTH_BYTES + length
        page = PageFormat(tensor.dtype, tuple(tensor.shape[1:]), (size - start) // pages)
        element = _ELEMENT_BYTES.get(page.dtype)  # Pages of other dtypes still move, as bytes.
        is_whole = (
            page.size > 0
            and tensor.shape[:1] == [pages]
            and tensor.data_offsets == (0, size - start) == (0, pages * page.size)
            and (element is None or page.size == element * math.prod(page.shape))
        )
        return cls(folder, name, page, start, header.metadata) if is_whole else None

    def chunks(self, pages: Pages) -> Iterator[bytes]:
        """The bytes of these pages, in bounded pieces. Neighbours are read together."""
        if not len(pages):
            return
        breaks = np.flatnonzero(np.diff(pages) != 1)
        firsts, lasts = pages[np.append(0, breaks + 1)], pages[np.append(breaks, -1)]
        with self.folder.reading(self.name) as descriptor:
            for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True):
                offset = self.start + first * self.page.size
                end = self.start + (last + 1) * self.page.size
                while offset < end:
                    chunk = os.pread(descriptor, min(end - offset, CHUNK_BYTES), offset)
                    if not chunk:
                        raise self.folder.changed(self.name)
                    offset += len(chunk)
                    yield chunk


def page_digests(chunks: Iterable[bytes | memoryview], page_size: int) -> Iterator[bytes]:
    """The XXH3-128 of each page in a stream of whole pages, however it is cut."""
    hasher, missing = xxhash.xxh3_128(), page_size
    for chunk in chunks:
        rest = memoryview(chunk)
        while len(rest) >= missing:
            hasher.update(rest[:missing])
            yield hasher.digest()
            hasher.reset()
            rest, missing = rest[missing:], page_size
        hasher.update(rest)
        missing -= len(rest)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) != len(pairs):
        raise ValueError("a name is repeated")
    return fields
