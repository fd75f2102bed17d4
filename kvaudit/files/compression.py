"""Inflates compressed input in bounded steps, and names the formats that kvaudit does not read."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from itertools import islice
from typing import Any, NamedTuple

import zstandard

from kvaudit.files import limits
from kvaudit.files.errors import PARSE_ERRORS, CutShort, refused
from kvaudit.files.objects import members, standardised
from kvaudit.files.source import CHUNK_BYTES, peek

_UNPACK = "Unpack it first"
_EXPORT = "Export a log from it as JSON Lines, one object a row, or a listing as one name a line"

_FILES = (
    ("an Excel workbook", rb"PK\x03\x04.*(?:\[Content_Types\]\.xml|docProps/|xl/work)", _EXPORT),
    ("a zip archive", rb"PK(?:\x03\x04|\x05\x06|\x07\x08)", _UNPACK),
    ("a tar archive", rb".{257}ustar(?:\0|  \0)", _UNPACK),
    ("a 7z archive", rb"7z\xbc\xaf\x27\x1c", _UNPACK),
    ("a RAR archive", rb"Rar!\x1a\x07", _UNPACK),
    ("LZ4 data", rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18", _UNPACK),
    ("LZMA data", rb"\x5d\0\0", _UNPACK),
    ("lzip data", rb"LZIP\x01", _UNPACK),
    ("Snappy data", rb"\xff\x06\0\0sNaPpY", _UNPACK),
    ("Unix compress data", rb"\x1f\x9d", _UNPACK),
    ("a Parquet file", rb"PAR1\x15", _EXPORT),
    ("an Arrow file", rb"ARROW1\0|\xff{4}..\0\0.\0\0\0", _EXPORT),  # the second is a stream
    ("an Avro file", rb"Obj\x01", _EXPORT),
    ("an SQLite database", rb"SQLite format 3\0", _EXPORT),
)

_LINE_HEAD_BYTES = 4 << 10
_RECORD_STARTS_TRIED = 4
_RECORD_START = re.compile(rb'\{\s*"')
_TIME = re.compile(rb"\d\d:\d\d:\d\d|\b1\d{9}")
_TABLE_LINE = re.compile(
    rb"""
    sep=.$                                                   # Excel's first line
    | "?[a-z_][\w. -]*"? (?:[,;\t]\ ?"?[a-z_][\w.\ -]*"?)+ $ # column names
    | "?(?:\w*_)?(?:tokens|ids|prompt|body)"? $              # the name of the only column
    | (?:[^{[]*[,;\t])? "(?:\[\ ?\d|\{"")                    # a quoted list or object
    | (?:[^{[]*\t\[\ ?\d | \[[\d,\ ]+\]\t)                   # a list beside a tab
    """,
    re.VERBOSE | re.IGNORECASE,
)


def file_format(head: bytes) -> str | None:
    """Why a file that starts so is refused. None if nothing speaks against it."""
    for kind, magic, way_out in _FILES:
        if re.match(magic, head[:_LINE_HEAD_BYTES], re.DOTALL):
            return unread(kind, way_out)
    return None


def unread(kind: str, way_out: str = _UNPACK) -> str:
    return f"is {kind}, which kvaudit does not read. {way_out}"


def line_format(line: bytes) -> str | None:
    """Why a line is no JSON record, if the cause is the log's format. It quotes nothing."""
    line = line.strip(b" \r\n")
    head = line[:_LINE_HEAD_BYTES]
    if _RECORD_START.match(head.lstrip()):
        return None
    for start in islice(_RECORD_START.finditer(head), _RECORD_STARTS_TRIED):
        with suppress(*PARSE_ERRORS):
            members(standardised(line[start.start() :]))
            prefix = "a timestamp" if _TIME.search(head, 0, start.start()) else "other text"
            return (
                f"the line has {prefix} before its JSON record. If that prefix holds no tenant or "
                "adapter, remove it from each line, as with sed 's/^[^{]*//'"
            )
    if _TABLE_LINE.match(head):
        return (
            f"this looks like {'TSV' if 9 in head else 'CSV'}, which kvaudit does not read. Export "
            "the rows as JSON Lines: one object a row, with the tokens as a list of numbers"
        )
    return None


_HEAD_BYTES = 512
_FEED_BYTES = 1 << 10  # Fed this little at a time, the best-packed zstd yields 32 MiB.


class _Compression(NamedTuple):
    name: str
    magic: bytes
    new_frame: Callable[[], Any]
    """The decompressor of one member, frame or stream."""


# Some builds of Python lack bz2 or lzma, so these are imported when they are met.
_COMPRESSIONS = (
    _Compression("gzip", rb"\x1f\x8b", lambda: zlib.decompressobj(wbits=31)),
    _Compression(
        "zstd",
        rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
        lambda: zstandard.ZstdDecompressor(max_window_size=limits.MAX_WINDOW_BYTES).decompressobj(),
    ),
    _Compression(
        "bzip2",
        rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)",
        lambda: import_module("bz2").BZ2Decompressor(),
    ),
    _Compression(
        "xz",
        rb"\xfd7zXZ\0",
        lambda: import_module("lzma").LZMADecompressor(memlimit=limits.MAX_WINDOW_BYTES),
    ),
)


def is_compressed(head: bytes) -> bool:
    return _compression(head) is not None


def inflated(chunks: Iterable[bytes], label: str) -> Iterator[bytes]:
    head, chunks = peek(chunks, _HEAD_BYTES)
    if compression := _compression(head):
        head, chunks = peek(_inflate(chunks, compression, label), _HEAD_BYTES)
        if inner := _compression(head):
            raise refused(label, unread(f"{inner.name} data inside other compression"))
    if cause := file_format(head):
        raise refused(label, cause)
    yield from chunks


def _compression(head: bytes) -> _Compression | None:
    return next((kind for kind in _COMPRESSIONS if re.match(kind.magic, head)), None)


def _inflate(chunks: Iterable[bytes], compression: _Compression, label: str) -> Iterator[bytes]:
    frames = _Frames(compression, label)
    taken = given = 0
    for chunk in chunks:
        for start in range(0, len(chunk), _FEED_BYTES):
            data = chunk[start : start + _FEED_BYTES]
            taken += len(data)
            for output in frames.feed(data):
                given += len(output)
                if given > limits.RATIO_FREE_BYTES + taken * limits.MAX_RATIO:
                    raise refused(
                        label,
                        f"the {compression.name} data inflates more than {limits.MAX_RATIO:,} "
                        "times. If it is genuine, unpack it first",
                    )
                for at in range(0, len(output), CHUNK_BYTES):
                    yield output[at : at + CHUNK_BYTES]
    if not frames.is_whole:
        raise refused(label, f"the {compression.name} data is cut short", CutShort)


class _Frames:
    """Follows the frames itself, because zstandard's reader takes a cut for the end."""

    def __init__(self, compression: _Compression, label: str) -> None:
        self._compression, self._label = compression, label
        try:
            self._frame = compression.new_frame()
        except ImportError:
            raise refused(label, f"this Python cannot read {compression.name}") from None

    @property
    def is_whole(self) -> bool:
        return bool(self._frame.eof)

    def feed(self, data: bytes) -> Iterator[bytes]:
        try:
            while data := data.lstrip(b"\0") if self.is_whole else data:  # padding
                if self.is_whole:
                    self._frame = self._compression.new_frame()
                yield from self._outputs(data)
                data = self._frame.unused_data if self.is_whole else b""
        except Exception:  # each library has errors of its own
            raise refused(self._label, f"the {self._compression.name} data is corrupt") from None

    def _outputs(self, data: bytes) -> Iterator[bytes]:
        frame = self._frame
        if not hasattr(frame, "needs_input"):
            yield frame.decompress(data)
            return
        # A few bytes of bzip2 can stand for gigabytes.
        yield frame.decompress(data, CHUNK_BYTES)
        while not (frame.eof or frame.needs_input):
            yield frame.decompress(b"", CHUNK_BYTES)
