"""Reads text from a file or a pipe, in any compression and encoding, in pieces of whole lines."""

from __future__ import annotations

import codecs
import io
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

import numpy as np

from kvaudit.core import kernel
from kvaudit.core.errors import KvauditError
from kvaudit.core.request import Location
from kvaudit.files import limits
from kvaudit.files.compression import inflated, is_compressed
from kvaudit.files.errors import CutShort, refused
from kvaudit.files.source import CHUNK_BYTES, Source, peek

PIECE_BYTES = 4 << 20

# Damaged UTF-16 or UTF-32 becomes the byte 0xFF. The parser then refuses it and names the line.
_AS_BAD_BYTE = "kvaudit.bad-byte"
codecs.register_error(_AS_BAD_BYTE, lambda error: ("\udcff", cast(UnicodeDecodeError, error).end))


class Piece(NamedTuple):
    """Consecutive whole lines of one file."""

    file: str
    first_line: int
    data: bytes
    numbers: Sequence[int] = ()
    """Each line's number in the file, if the file was not one record a line."""

    def lines(self) -> Iterator[tuple[int, bytes]]:
        """The lines that are not blank, with their numbers."""
        if self.data.isspace():
            return
        numbers = self.numbers or count(self.first_line)
        for number, line in zip(numbers, io.BytesIO(self.data), strict=False):
            if not line.isspace():
                yield number, line


class TextInput:
    """Input that can be read any number of times. `-` is standard input."""

    def __init__(self, path: str | Path) -> None:
        self._source = Source(os.fspath(path))
        self.label = self._source.label
        self.size: int | None = None
        """About how many bytes of text. For all but a plain file, None until it has been read."""
        if self._source.size is not None:
            head = next(self._source.chunks(), b"")
            if not is_compressed(head) and _encoding(head).startswith("utf-8"):
                self.size = self._source.size

    def chunks(self) -> Iterator[bytes]:
        """The bytes, inflated but not decoded. A chunk may end anywhere, and may be empty."""
        return inflated(self._source.chunks(), self.label)

    def text(self) -> Iterator[bytes]:
        """The text as UTF-8, with no byte order mark and with LF for every line end.

        Bytes that are not UTF-8 pass through, because a listing's file names may hold them.
        """
        head, chunks = peek(self.chunks(), 4)
        stream, encoding, total = _ChunkStream(chunks), _encoding(head), 0
        errors = "surrogateescape" if encoding.startswith("utf-8") else _AS_BAD_BYTE
        reader = io.TextIOWrapper(cast(BinaryIO, stream), encoding, errors)
        while chunk := reader.read(CHUNK_BYTES).encode(errors="surrogateescape"):
            total += len(chunk)
            yield chunk
        if stream.error:
            raise stream.error
        self.size = total

    def pieces(self, size: int = PIECE_BYTES) -> Iterator[Piece]:
        return line_pieces(self.text(), self.label, size)

    def whole(self) -> bytes:
        text = bytearray()
        for chunk in self.text():
            text += chunk
            if len(text) > limits.MAX_DOCUMENT_BYTES:
                limit = limits.mebibytes(limits.MAX_DOCUMENT_BYTES)
                raise refused(self.label, f"larger than {limit}")
        return _without_boms(bytes(text))


class _ChunkStream(io.BufferedIOBase):
    """An error ends the stream and is kept, so that the text before it is still delivered."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self.error: KvauditError | None = None

    def readable(self) -> bool:
        return True

    def read1(self, size: int = -1) -> bytes:
        try:
            return next(self._chunks, b"")
        except KvauditError as error:
            self.error = error
            return b""


def _encoding(head: bytes) -> str:
    is_print0 = head[1:4] == b"\0%b/" % head[:1]  # `find . -print0` starts like UTF-16
    return "utf-8" if is_print0 else json.detect_encoding(head)


def line_pieces(text: Iterable[bytes], label: str, size: int) -> Iterator[Piece]:
    """The text, cut at the first convenient line end after every `size` bytes."""
    line, blank = 1, 0
    try:
        for data in _whole_lines(text, size):
            blank = blank + len(data) if data.isspace() else 0
            if blank > limits.MAX_LINE_BYTES:
                limit = limits.mebibytes(limits.MAX_LINE_BYTES)
                raise refused(Location(label, line), f"more than {limit} of blank lines")
            yield Piece(label, line, _without_boms(data))
            line += len(line_ends(data))
    except OverflowError:
        raise too_long(Location(label, line)) from None


def line_ends(data: bytes) -> np.ndarray:
    if kernel.IN_USE:
        return np.frombuffer(kernel.native.line_ends(data), np.int64)
    return np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n"))


def too_long(place: Location) -> Exception:
    return refused(place, f"longer than {limits.mebibytes(limits.MAX_LINE_BYTES)}")


def _whole_lines(text: Iterable[bytes], size: int) -> Iterator[bytes]:
    """Raises OverflowError at a line that is too long. Earlier lines are yielded first."""
    complete: list[bytes | memoryview] = []
    partial: list[bytes] = []
    held = length = 0
    try:
        for chunk in text:
            end = chunk.rfind(b"\n") + 1
            length += chunk.find(b"\n") if end else len(chunk)
            if length > limits.MAX_LINE_BYTES:
                raise OverflowError
            held += len(chunk)
            if not end:
                partial.append(chunk)
                continue
            complete += (*partial, memoryview(chunk)[:end])
            partial, length = [chunk[end:]], len(chunk) - end
            if held >= size:
                data, complete, held = b"".join(complete), [], length
                yield data
    except (CutShort, OverflowError):
        if complete:
            yield b"".join(complete)
        raise
    if held:
        yield b"".join([*complete, *partial])


def _without_boms(lines: bytes) -> bytes:
    """Files that were joined end to end each bring a byte order mark."""
    if codecs.BOM_UTF8[:1] not in lines:  # one byte is found far faster than three
        return lines
    return lines.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
