"""Inflates compressed input in bounded steps."""

from __future__ import annotations

import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from typing import Any, NamedTuple

import zstandard

from kvaudit.files import limits
from kvaudit.files.errors import CutShort, refused
from kvaudit.files.objects import steps
from kvaudit.files.source import CHUNK_BYTES, peek
from kvaudit.files.unsupported import file_format, unread

_HEAD_BYTES = 512
_FEED_BYTES = 1 << 10  # From this much input, zstd yields 32 MiB at most.


class _Compression(NamedTuple):
    name: str
    magic: bytes
    new_frame: Callable[[], Any]
    """The decompressor of one member, frame or stream."""


# Some builds of Python lack bz2 or lzma, so these are imported only when needed.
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
                yield from steps([output])
    if not frames.is_whole:
        raise refused(label, f"the {compression.name} data is cut short", CutShort)


class _Frames:
    """Inflates frame by frame, because zstandard's own reader accepts a truncated file."""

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
        # A few bytes of bzip2 can inflate to gigabytes.
        yield frame.decompress(data, CHUNK_BYTES)
        while not (frame.eof or frame.needs_input):
            yield frame.decompress(b"", CHUNK_BYTES)
