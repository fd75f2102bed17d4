"""The one place that reads text: from a file or a pipe, however packed or encoded, in pieces."""

from __future__ import annotations

import codecs
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvaudit.core.request import Location
from kvaudit.files import limits
from kvaudit.files.compression import inflated, is_compressed
from kvaudit.files.errors import CutShort, refused
from kvaudit.files.source import Source, peek

_SAMPLE_BYTES = 4 << 10
_MARKS = (  # UTF-32's starts like UTF-16's, so it goes first
    (codecs.BOM_UTF32_LE, "UTF-32LE"),
    (codecs.BOM_UTF32_BE, "UTF-32BE"),
    (codecs.BOM_UTF16_LE, "UTF-16LE"),
    (codecs.BOM_UTF16_BE, "UTF-16BE"),
)


def normalised(chunks: Iterable[bytes], label: str) -> Iterator[bytes]:
    """Plain UTF-8 passes through untouched. Whether it is valid is for its parser to say."""
    head, chunks = peek(chunks, _SAMPLE_BYTES)
    if encoding := wide_encoding(head):
        chunks = _transcoded(chunks, encoding, label)
    _, chunks = peek(chunks, len(codecs.BOM_UTF8))
    yield next(chunks := _with_line_feeds(chunks)).removeprefix(codecs.BOM_UTF8)
    yield from chunks


def wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero that is half of every ASCII character.
    sample = head[:_SAMPLE_BYTES]
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if max(even, odd) > max(len(sample) // 8, 4 * min(even, odd)):
        return "UTF-16LE" if odd > even else "UTF-16BE"
    return None


def _transcoded(chunks: Iterable[bytes], encoding: str, label: str) -> Iterator[bytes]:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    for chunk in chunks:
        try:
            text = decoder.decode(chunk)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(encoding).count("\n")
            raise refused(Location(label, line), f"not valid {encoding}") from None
        line += text.count("\n")
        yield text.encode()
    if decoder.getstate()[0]:
        raise refused(Location(label, line), f"the {encoding} text is cut short", CutShort)


def _with_line_feeds(chunks: Iterable[bytes]) -> Iterator[bytes]:
    after_return = False
    for chunk in chunks:
        text = chunk.removeprefix(b"\n") if after_return else chunk
        after_return = chunk.endswith(b"\r") if chunk else after_return
        yield text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text


PIECE_BYTES = 4 << 20


class Piece(NamedTuple):
    """Consecutive whole lines of one file."""

    file: str
    first_line: int
    data: bytes
    numbers: Sequence[int] = ()
    """Where each line stood, if the file had them in another shape."""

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
        """About how many bytes of text. Unless it is a plain file, known once it has been read."""
        if self._source.size is not None:
            head = next(self._source.chunks(), b"")
            if not (is_compressed(head) or wide_encoding(head)):
                self.size = self._source.size

    def chunks(self) -> Iterator[bytes]:
        """All the bytes, inflated and no more. A chunk may end anywhere, and may be empty."""
        return inflated(self._source.chunks(), self.label)

    def text(self) -> Iterator[bytes]:
        """`chunks` as UTF-8 with no byte order mark, and with LF for every line end."""
        total = 0
        for chunk in normalised(self.chunks(), self.label):
            total += len(chunk)
            yield chunk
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
        return _without_marks(bytes(text))


def line_pieces(text: Iterable[bytes], label: str, size: int) -> Iterator[Piece]:
    """The text, cut at the first convenient line end after every `size` bytes."""
    line, blank = 1, 0
    try:
        for data in _whole_lines(text, size):
            blank = blank + len(data) if data.isspace() else 0
            if blank > limits.MAX_LINE_BYTES:
                limit = limits.mebibytes(limits.MAX_LINE_BYTES)
                raise refused(Location(label, line), f"more than {limit} of blank lines")
            yield Piece(label, line, _without_marks(data))
            line += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
    except OverflowError:
        raise too_long(Location(label, line)) from None


def too_long(place: Location) -> Exception:
    return refused(place, f"longer than {limits.mebibytes(limits.MAX_LINE_BYTES)}")


def _whole_lines(text: Iterable[bytes], size: int) -> Iterator[bytes]:
    """Raises OverflowError at a line that is too long. The lines before a fault come first."""
    ended: list[bytes] = []
    begun: list[bytes] = []
    held = length = 0
    try:
        for chunk in text:
            end = chunk.rfind(b"\n") + 1
            length += chunk.find(b"\n") if end else len(chunk)
            if length > limits.MAX_LINE_BYTES:
                raise OverflowError
            held += len(chunk)
            if not end:
                begun.append(chunk)
                continue
            ended += (*begun, chunk[:end])
            begun, length = [chunk[end:]], len(chunk) - end
            if held >= size:
                data, ended, held = b"".join(ended), [], length
                yield data
    except (CutShort, OverflowError):
        if ended:
            yield b"".join(ended)
        raise
    if held:
        yield b"".join([*ended, *begun])


def _without_marks(lines: bytes) -> bytes:
    """Files that were joined end to end each bring a byte order mark."""
    if codecs.BOM_UTF8[:1] not in lines:  # one byte is found far faster than three
        return lines
    return lines.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
