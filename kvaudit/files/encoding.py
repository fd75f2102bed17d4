"""From text as any system saves it to UTF-8 whose lines end in LF."""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Iterator

from kvaudit.core.request import Location
from kvaudit.files.chunks import peek
from kvaudit.files.errors import CutShort, refused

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
