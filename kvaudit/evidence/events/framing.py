"""Cuts an event file into messages: batches as msgpack or JSON, JSON events, or a recording."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from functools import partial
from typing import Literal, NamedTuple

import msgpack

from kvaudit.core.errors import InputError
from kvaudit.core.progress import Stage, tracked
from kvaudit.core.request import Location
from kvaudit.evidence.events import json_lines
from kvaudit.evidence.recording import Message, RecordingReader, is_recording
from kvaudit.files import limits
from kvaudit.files.errors import CutShort
from kvaudit.files.objects import Nesting, steps
from kvaudit.files.source import CHUNK_BYTES
from kvaudit.files.text import PIECE_BYTES, TextInput, line_pieces

Encoding = Literal["msgpack", "json"]

_HEAD_BYTES = 4 << 10
# A batch is a short array that starts with a timestamp and an array. UTF-8 never starts that way.
_BATCH = re.compile(
    rb"[\x92-\x9f](?:[\x00-\x7f]|\xcc.|\xcd.{2}|[\xca\xce].{4}|[\xcb\xcf].{8})[\x90-\x9f\xdc\xdd]",
    re.DOTALL,
)
_JSON = re.compile(rb'[\[\],\s]*(?:\{\s*"|[\[\]]\s*\Z)')
_BETWEEN_OBJECTS = b"[], \t\r\n" + codecs.BOM_UTF8


class Gap(Enum):
    """Why events may be missing."""

    JOINED_LATE = "Messages sent before the recording began"
    SKIPPED = "Messages missing from the sequence numbers"
    UNPARSED = "Events in an unknown format, which were left out"
    LOST_PARENT = "Blocks whose parent no event describes"
    NEVER_STORED = "Removals of a hash that no earlier event stored"


class Note(Enum):
    """What a user should know about a stream that lacks no event."""

    RESTART = "Engine restarts, each of which empties its pool"
    OFFLOADED = "Blocks announced by an offload tier, which do not count as live"
    UNDESCRIBED = "Blocks announced without tokens of their own"
    PARTLY_SHOWN = "Blocks whose hash covers a field that events do not show in full"


class ReadingNotes:
    """Counts the gaps and notes of one file, with the first line of each."""

    def __init__(self, file: str) -> None:
        self.file = file
        self._counts: dict[Gap | Note, int] = {}
        self._first: dict[Gap | Note, int] = {}
        self._cut = False

    def count(self, kind: Gap | Note, line: int, times: int = 1) -> None:
        if times:
            self._counts[kind] = self._counts.get(kind, 0) + times
            self._first[kind] = min(line, self._first.get(kind, line))

    def cut(self) -> None:
        self._cut = True

    @property
    def gaps(self) -> tuple[str, ...]:
        cut = [f"{self.file} is cut short, so its last events may be missing."] * self._cut
        return (*self._sentences(Gap), *cut)

    @property
    def notes(self) -> tuple[str, ...]:
        return self._sentences(Note)

    def _sentences(self, kinds: type[Gap] | type[Note]) -> tuple[str, ...]:
        return tuple(
            f"{kind.value}: {self._counts[kind]:,}, first at "
            f"{Location(self.file, self._first[kind])}."
            for kind in kinds
            if kind in self._counts
        )


class Continuity(NamedTuple):
    """Whether the engine restarted, or messages were lost, just before a message."""

    restarted: bool = False
    missed: bool = False


class MessageNumbers:
    """Follows each sender's message numbers, which start from 0 with every engine process."""

    def __init__(self, remarks: ReadingNotes) -> None:
        self._remarks = remarks
        self._next: dict[object, int] = {}

    def step(self, sender: object, number: int, line: int) -> Continuity:
        expected = self._next.get(sender)
        self._next[sender] = number + 1
        if expected is None:
            self._remarks.count(Gap.JOINED_LATE, line, number)
            return Continuity()
        restarted = number < expected
        missed = number if restarted else number - expected
        self._remarks.count(Note.RESTART, line, restarted)
        self._remarks.count(Gap.SKIPPED, line, missed)
        return Continuity(restarted, missed > 0)


def msgpack_values(chunks: Iterable[bytes], remarks: ReadingNotes) -> Iterator[bytes]:
    unpacker = msgpack.Unpacker(max_buffer_size=limits.MAX_MESSAGE_BYTES + CHUNK_BYTES)
    held, start, number = bytearray(), 0, 1
    for step in steps(chunks):
        unpacker.feed(step)
        held += step
        try:
            while True:
                unpacker.skip()
                length = unpacker.tell() - start
                yield bytes(held[:length])
                del held[:length]
                start, number = start + length, number + 1
        except msgpack.OutOfData:
            _refuse_too_long(held, remarks.file, number)
        except (ValueError, msgpack.UnpackException):
            raise InputError(f"{remarks.file}:{number}: not valid msgpack") from None
    if held:
        remarks.cut()


def _json_batches(chunks: Iterable[bytes], remarks: ReadingNotes) -> Iterator[bytes]:
    for piece in line_pieces(chunks, remarks.file, PIECE_BYTES):
        for _, line in piece.lines():
            if (batch := json_lines.as_msgpack(line)) or line.endswith(b"\n"):
                yield batch
            else:
                remarks.cut()


def json_objects(
    chunks: Iterable[bytes], remarks: ReadingNotes, event_line: re.Pattern[bytes]
) -> Iterator[bytes]:
    """The outermost objects, in arrays or not. Other text between them comes out as it is."""
    held = bytearray()
    inside, open_arrays, number = False, 0, 1
    for step, edges in _object_edges(chunks, event_line):
        start = 0
        for edge in edges:
            held += step[start:edge]
            if not inside:
                open_arrays += held.count(b"[") - held.count(b"]")
            if inside or held.strip(_BETWEEN_OBJECTS):
                yield bytes(held)
                number += 1
            held.clear()
            inside, start = not inside, edge
        held += step[start:]
        _refuse_too_long(held, remarks.file, number)
    if inside or open_arrays + held.count(b"[") > held.count(b"]"):
        remarks.cut()
    if not inside and held.strip(_BETWEEN_OBJECTS):
        yield bytes(held)


def _object_edges(
    chunks: Iterable[bytes], event_line: re.Pattern[bytes]
) -> Iterator[tuple[bytes, list[int]]]:
    """Pieces of the text, each with the offsets where an outermost object begins or ends.

    An object that was cut short would swallow the rest, so a line that starts an event ends it.
    """
    braces, inside = Nesting(), False
    for step in steps(chunks):
        while step:
            edges = braces.edges(step)
            begins = set(edges[inside::2])
            lines = event_line.finditer(step)
            swallowed = (m.start() for m in lines if step.index(b"{", m.start()) not in begins)
            end = next(swallowed, len(step))
            edges = [edge for edge in edges if edge <= end]
            inside ^= bool(len(edges) % 2)
            if end < len(step):
                edges += [end] * inside
                braces, inside = Nesting(), False
            yield step[:end], edges
            step = step[end:]


def _refuse_too_long(held: bytearray, file: str, number: int) -> None:
    if len(held) > limits.MAX_MESSAGE_BYTES:
        raise InputError(f"{file}:{number}: longer than {limits.MAX_MESSAGE_BYTES >> 20} MiB")


class EventFile:
    """A file that may hold events. Its `encoding` is None if it does not."""

    def __init__(self, text: TextInput, first_fields: Iterable[bytes] = ()) -> None:
        """`first_fields` are the fields that a JSON event can start with, with their quotes."""
        event_line = re.compile(rb"\n\[?\{(?:%b)" % b"|".join(map(re.escape, first_fields)))
        self._json_objects = partial(json_objects, event_line=event_line)
        self.label, self._text = text.label, text
        self._read = text.chunks
        self.head = head = self._head()
        self.is_recording = is_recording(head)
        self.encoding: Encoding | None = None
        """That of its messages."""
        self._split: Callable[[Iterable[bytes], ReadingNotes], Iterator[bytes]] = msgpack_values
        if self.is_recording:
            transport = RecordingReader([head], self.label).transport
            self.encoding = "msgpack" if transport == "zmq" else "json"
        elif _BATCH.match(head):
            self.encoding = "msgpack"
        else:
            self._read = text.text  # It is not msgpack, so it is safe to decode as text.
            self.head = self._head()
            if json_lines.IN_ONE_ARRAY.match(self.head):
                raise InputError(
                    f"{self.label}: holds its events in one JSON array, and kvaudit needs one "
                    "batch a line. Rewrite it with a tool that keeps 64-bit integers exact, such "
                    "as Python's json module"
                )
            if json_lines.START.search(self.head):
                self.encoding, self._split = "msgpack", _json_batches
            elif _JSON.match(self.head):
                self.encoding, self._split = "json", self._json_objects

    def messages(self, remarks: ReadingNotes) -> Iterator[Message]:
        """Each msgpack batch, or each JSON event."""
        stage = Stage("Reading events", "bytes", self._text.size)
        chunks = tracked(self._chunks(remarks), stage, len)
        if not self.is_recording:
            yield from (Message(0, None, payload) for payload in self._split(chunks, remarks))
            return
        recording = RecordingReader(chunks, self.label)
        for message in recording.messages():
            if self.encoding == "msgpack":
                yield message
            else:
                events = self._json_objects([message.payload], remarks)
                yield from (Message(message.source, None, event) for event in events)
        if recording.cut:
            remarks.cut()

    def _head(self) -> bytes:
        """The start, long enough to reach past the empty replies of an idle server."""
        parts, length, total = [], 0, 0
        for chunk in self._chunks(ReadingNotes(self.label)):
            parts.append(chunk)
            length += len(chunk if length else chunk.lstrip(b"[], \t\r\n"))
            total += len(chunk)
            if length >= _HEAD_BYTES or total > limits.MAX_DOCUMENT_BYTES:
                break
        return b"".join(parts)

    def _chunks(self, remarks: ReadingNotes) -> Iterable[bytes]:
        try:
            yield from self._read()
        except CutShort:  # The file of a killed compressor is good up to the cut.
            remarks.cut()
