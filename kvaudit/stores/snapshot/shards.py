"""A snapshot's pages: safetensors files that are read by ranges, and numbered across files.

The safetensors library cannot stream a file out, dies of SIGBUS if a mapped file is cut, and needs
torch for bf16 and fp8. Its format is a JSON header and then raw bytes, so both ends are here.
"""

from __future__ import annotations

import json
import math
import os
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate
from operator import itemgetter
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from kvaudit.core.columns import Mask
from kvaudit.core.progress import Stage, tracked
from kvaudit.files.errors import PARSE_ERRORS
from kvaudit.files.limits import MAX_HEADER_BYTES
from kvaudit.files.walk import in_threads
from kvaudit.stores.snapshot.index import DIGEST_BYTES, Digests
from kvaudit.stores.snapshot.manifest import Manifest, SnapshotFolder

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

    folder: SnapshotFolder
    name: str
    page: PageFormat
    start: int
    """The offset of the first page."""
    metadata: Mapping[str, str] | None

    @classmethod
    def open(cls, folder: SnapshotFolder, name: str, pages: int) -> Shard | None:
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


class PageSet:
    def __init__(self, folder: SnapshotFolder, manifest: Manifest) -> None:
        opened = [Shard.open(folder, entry.file, entry.pages) for entry in manifest.shards]
        # The manifest names no dtype or shape, so the snapshot's are those of most of its pages.
        votes: Counter[PageFormat] = Counter()
        for entry, shard in zip(manifest.shards, opened, strict=True):
            if shard and manifest.fits(shard.page.shape):
                votes[shard.page] += entry.pages
        self.format = max(votes, key=votes.__getitem__, default=None)
        self.shards = [shard if shard and shard.page == self.format else None for shard in opened]
        """In the manifest's order; None for a missing or broken one."""
        self._starts = list(accumulate((entry.pages for entry in manifest.shards), initial=0))
        self.count = self._starts[-1]

    def missing(self, pages: Pages) -> Mask:
        """Which of these page numbers are in no whole shard, or are given twice."""
        _, place, uses = np.unique(pages, return_inverse=True, return_counts=True)
        is_lost = np.array([True, *(shard is None for shard in self.shards), True])
        missing: Mask = is_lost[np.searchsorted(self._starts, pages, "right")] | (uses[place] > 1)
        return missing

    def by_shard(self, pages: Pages) -> Iterator[tuple[Shard | None, Pages]]:
        """Every shard, with its share of these ascending page numbers, counted from its start."""
        edges = np.searchsorted(pages, self._starts)
        for number, shard in enumerate(self.shards):
            yield shard, pages[edges[number] : edges[number + 1]] - self._starts[number]

    def digests(self, pages: Pages) -> Digests:
        """Reads pages that are not `missing`, in the order of the files, and hashes each."""
        order = np.argsort(pages)
        shares = [(shard, own) for shard, own in self.by_shard(pages[order]) if shard]
        stage = Stage(
            "Reading pages", "bytes", len(pages) * (self.format.size if self.format else 0)
        )
        # Reading and hashing both release the interpreter's lock.
        with closing(in_threads(_digests_of, shares)) as results:
            sized = zip(results, (len(own) * shard.page.size for shard, own in shares), strict=True)
            found = b"".join(digests for digests, _ in tracked(sized, stage, itemgetter(1)))
        digests = np.empty((len(pages), DIGEST_BYTES), np.uint8)
        digests[order] = np.frombuffer(found, np.uint8).reshape(-1, DIGEST_BYTES)
        return digests

    def read(self, page: int | None) -> bytes | None:
        """None if the snapshot does not have it."""
        if page is None or not 0 <= page < self.count:
            return None
        number = bisect_right(self._starts, page) - 1
        shard = self.shards[number]
        return b"".join(shard.chunks(np.array([page - self._starts[number]]))) if shard else None


def _digests_of(share: tuple[Shard, Pages]) -> bytes:
    shard, pages = share
    return b"".join(page_digests(shard.chunks(pages), shard.page.size))
