"""Line-oriented input, from a file or a pipe, plain or compressed, in bounded pieces."""

from __future__ import annotations

import codecs
import io
import os
import stat
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Protocol

import zstandard

from kvaudit.core.errors import InputError
from kvaudit.files.errors import unreadable

PIECE_BYTES = 4 << 20
MAX_LINE_BYTES = 256 << 20

_READ_BYTES = 256 << 10
_INFLATE_BYTES = 4 << 10  # Fed this little at a time, the best-packed input yields 128 MiB.


class Piece(NamedTuple):
    """Consecutive whole lines of one file."""

    file: str
    first_line: int
    data: bytes

    def lines(self) -> Iterator[tuple[int, bytes]]:
        """The lines that are not blank, with their numbers."""
        for number, line in enumerate(io.BytesIO(self.data), self.first_line):
            if not line.isspace():
                yield number, line


class TextInput:
    """Input that can be read any number of times. `-` is standard input.

    What a pipe delivered is kept in memory, compressed: it holds prompts, so never on disk.
    """

    def __init__(self, path: str | Path) -> None:
        self._path = os.fspath(path)
        self._is_stdin = self._path == "-"
        self._kept: list[bytes] | None = None
        self.label = "<stdin>" if self._is_stdin else self._path
        self.size: int | None = None
        """Bytes of text. For a pipe or a compressed file, known once it has been read through."""
        try:
            self._is_pipe = self._is_stdin or _is_pipe(self._path)
            if not self._is_pipe:
                with open(self._path, "rb") as file:
                    if _compression(file.read(4)) is None:
                        self.size = os.fstat(file.fileno()).st_size
        except OSError as error:
            raise unreadable(self.label, error) from None

    def pieces(self, size: int = PIECE_BYTES) -> Iterator[Piece]:
        """The whole text, cut at the first convenient line end after every `size` bytes."""
        line, held, total = 1, 0, 0
        parts: list[bytes] = []
        for chunk in self.chunks():
            held += len(chunk)
            total += len(chunk)
            end = chunk.rfind(b"\n") + 1 if held >= size else 0
            if end:
                piece = self._piece(line, [*parts, chunk[:end]])
                yield piece
                line += piece.data.count(b"\n")
                parts, held = [chunk[end:]], len(chunk) - end
                continue
            parts.append(chunk)
            if held > size + MAX_LINE_BYTES:
                line += sum(part.count(b"\n") for part in parts)
                raise InputError(f"{self.label}:{line}: longer than {MAX_LINE_BYTES >> 20} MiB")
        self.size = total
        if held:
            yield self._piece(line, parts)

    def _piece(self, line: int, parts: list[bytes]) -> Piece:
        data = b"".join(parts)
        return Piece(self.label, line, data.removeprefix(codecs.BOM_UTF8) if line == 1 else data)

    def chunks(self) -> Iterator[bytes]:
        """All the bytes, inflated. A chunk may end anywhere, and may be empty."""
        chunks = self._replay() if self._is_pipe else self._read()
        head = next(chunks, b"")
        compression = _compression(head)
        chunks = chain([head], chunks)
        return chunks if compression is None else _inflate(chunks, compression, self.label)

    def _replay(self) -> Iterator[bytes]:
        if self._kept is None:
            self._kept = list(map(zstandard.ZstdCompressor(level=1).compress, self._read()))
        return map(zstandard.ZstdDecompressor().decompress, self._kept)

    def _read(self) -> Iterator[bytes]:
        try:
            with (
                nullcontext(sys.stdin.buffer) if self._is_stdin else open(self._path, "rb") as file
            ):
                yield from iter(partial(file.read, _READ_BYTES), b"")
        except OSError as error:
            raise unreadable(self.label, error) from None


def _is_pipe(path: str) -> bool:
    mode = os.stat(path).st_mode
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


class _Frame(Protocol):
    """The decompressor of one gzip member or zstd frame."""

    @property
    def eof(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, /) -> bytes: ...


class _Compression(NamedTuple):
    name: str
    magic: tuple[bytes, ...]
    new_frame: Callable[[], _Frame]


_ZSTD_SKIPPABLE = tuple(bytes([0x50 + n]) + b"\x2a\x4d\x18" for n in range(16))
_COMPRESSIONS = (
    _Compression("gzip", (b"\x1f\x8b",), lambda: zlib.decompressobj(wbits=31)),
    _Compression(
        "zstd",
        (b"\x28\xb5\x2f\xfd", *_ZSTD_SKIPPABLE),
        lambda: zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj(),
    ),
)


def _compression(head: bytes) -> _Compression | None:
    return next((kind for kind in _COMPRESSIONS if head.startswith(kind.magic)), None)


def _inflate(chunks: Iterable[bytes], compression: _Compression, label: str) -> Iterator[bytes]:
    """Follows the frames itself, because zstandard's reader takes a cut for the end."""
    frame = compression.new_frame()
    try:
        for chunk in chunks:
            for start in range(0, len(chunk), _INFLATE_BYTES):
                data = chunk[start : start + _INFLATE_BYTES]
                while data:
                    if frame.eof:
                        frame = compression.new_frame()
                    yield frame.decompress(data)
                    data = frame.unused_data if frame.eof else b""
    except (zlib.error, zstandard.ZstdError):
        raise InputError(f"{label}: the {compression.name} data is corrupt") from None
    if not frame.eof:
        raise InputError(f"{label}: the {compression.name} data is cut short")
