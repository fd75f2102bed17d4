"""The files that hold events: msgpack batches, JSON, or a recording of either."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Literal

from kvaudit.core.progress import Stage, tracked
from kvaudit.evidence.events.framing import json_objects, msgpack_values
from kvaudit.evidence.events.remarks import Remarks
from kvaudit.evidence.recording import Message, RecordingReader, is_recording
from kvaudit.files import limits
from kvaudit.files.errors import CutShort
from kvaudit.files.text import TextInput

Encoding = Literal["msgpack", "json"]

_HEAD_BYTES = 4 << 10
# A short array of a timestamp and an array. No UTF-8 text starts so.
_BATCH = re.compile(
    rb"[\x92-\x9f](?:[\x00-\x7f]|\xcc.|\xcd.{2}|[\xca\xce].{4}|[\xcb\xcf].{8})[\x90-\x9f\xdc\xdd]",
    re.DOTALL,
)
_JSON = re.compile(rb'[\[\],\s]*(?:\{\s*"|[\[\]]\s*\Z)')


class Container:
    """`encoding` is None for a file that is none of them."""

    def __init__(self, text: TextInput) -> None:
        self.label, self._text = text.label, text
        self._read = text.chunks
        self.head = head = self._head()
        self.is_recording = is_recording(head)
        self.encoding: Encoding | None = None
        if self.is_recording:
            transport = RecordingReader([head], self.label).transport
            self.encoding = "msgpack" if transport == "zmq" else "json"
        elif _BATCH.match(head):
            self.encoding = "msgpack"
        else:
            self._read = text.text  # Only what is not binary may be transcoded.
            self.head = self._head()
            self.encoding = "json" if _JSON.match(self.head) else None

    def messages(self, remarks: Remarks) -> Iterator[Message]:
        """Each msgpack batch, or each JSON event."""
        stage = Stage("Reading events", "bytes", self._text.size)
        chunks = tracked(self._chunks(remarks), stage, len)
        if not self.is_recording:
            split = msgpack_values if self.encoding == "msgpack" else json_objects
            yield from (Message(0, None, payload) for payload in split(chunks, remarks))
            return
        recording = RecordingReader(chunks, self.label)
        for message in recording.messages():
            if self.encoding == "msgpack":
                yield message
            else:
                events = json_objects([message.payload], remarks)
                yield from (Message(message.source, None, event) for event in events)
        if recording.cut:
            remarks.cut()

    def _head(self) -> bytes:
        """The start, long enough to reach past the empty answers of an idle server."""
        parts, length, total = [], 0, 0
        for chunk in self._chunks(Remarks(self.label)):
            parts.append(chunk)
            length += len(chunk if length else chunk.lstrip(b"[], \t\r\n"))
            total += len(chunk)
            if length >= _HEAD_BYTES or total > limits.MAX_DOCUMENT_BYTES:
                break
        return b"".join(parts)

    def _chunks(self, remarks: Remarks) -> Iterable[bytes]:
        try:
            yield from self._read()
        except CutShort:  # A compressor that was killed leaves a file that is good up to the cut.
            remarks.cut()
