"""The file that `kvaudit record` writes: a header, messages and an end mark, all msgpack."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import msgpack

from kvaudit.core.errors import InputError
from kvaudit.files.limits import MAX_MESSAGE_BYTES

FORMAT = "kvaudit-recording"
VERSION = 1
MAX_PAYLOAD_BYTES = MAX_MESSAGE_BYTES

Transport = Literal["zmq", "http"]

_END = {"end": True}
_HEADER_BYTES = 256
_FEED_BYTES = 1 << 20
_SMALL_MAPS = range(0x80, 0x90)
_SIGNATURE: bytes = msgpack.packb("format") + msgpack.packb(FORMAT)
_HEADER_START: bytes = b"\x83" + _SIGNATURE + msgpack.packb("version")


class Message(NamedTuple):
    source: int
    """Which of the recorded endpoints sent it, from 0."""
    sequence: int | None
    """The publisher's number; None over HTTP. One that does not rise marks a restart."""
    payload: bytes

    def __repr__(self) -> str:
        return f"Message({self.source}, {self.sequence}, <{len(self.payload)} bytes>)"


def pack_header(transport: Transport) -> bytes:
    return _pack({"format": FORMAT, "version": VERSION, "transport": transport})


def pack_message(message: Message) -> bytes:
    return _pack(list(message))


def pack_end() -> bytes:
    return _pack(_END)


def is_recording(head: bytes) -> bool:
    """Whether a file that starts with these bytes (64 are enough) is one, of any version."""
    return bool(head) and head[0] in _SMALL_MAPS and _SIGNATURE in head[:_HEADER_BYTES]


class RecordingReader:
    """Reads one recording, or several joined end to end, in one pass."""

    def __init__(self, chunks: Iterable[bytes], label: str) -> None:
        self._label = label
        self._number = 0
        self.cut = False
        """Whether a recording lacks its end mark. Known once `messages` is exhausted."""
        self._values = self._unpack(chunks)
        self.transport = self._transport_of(next(self._values, None))

    def messages(self) -> Iterator[Message]:
        ended = False
        for value in self._values:
            match value:
                case [int() as source, int() | None as sequence, bytes() as payload] if (
                    source >= 0 and (sequence or 0) >= 0
                ):
                    ended = False
                    yield Message(source, sequence, payload)
                case {"end": True}:
                    ended = True
                case {"format": _}:
                    if self._transport_of(value) != self.transport:
                        raise self._error("recordings of ZeroMQ and of HTTP cannot be joined")
                    self.cut |= not ended
                    ended = False
                case _:
                    raise self._error("not a message of a recording")
        self.cut |= not ended

    def _transport_of(self, header: object) -> Transport:
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise InputError(f"{self._label}: not a recording, or cut inside its header")
        version = header.get("version")
        if isinstance(version, int) and version > VERSION:
            raise InputError(
                f"{self._label}: a recording of version {version}, and this kvaudit reads "
                f"version {VERSION}: upgrade kvaudit"
            )
        if version != VERSION or header.get("transport") not in ("zmq", "http"):
            raise self._error("the header needs version 1, and a transport of zmq or http")
        return "zmq" if header["transport"] == "zmq" else "http"

    def _unpack(self, chunks: Iterable[bytes]) -> Iterator[object]:
        unpacker, fed, used = _unpacker(), 0, 0
        for data in _split_at_headers(chunks):
            if data is None:
                self.cut |= used < fed
                unpacker, fed, used = _unpacker(), 0, 0
                continue
            try:
                unpacker.feed(data)
                fed += len(data)
                for value in unpacker:
                    used = unpacker.tell()
                    self._number += 1
                    yield value
            except (ValueError, TypeError, msgpack.UnpackException) as error:
                self._number += 1
                too_long = isinstance(error, msgpack.BufferFull)
                cause = f"longer than {MAX_PAYLOAD_BYTES >> 20} MiB" if too_long else "corrupt"
                raise self._error(cause) from None
        self.cut |= used < fed

    def _error(self, cause: str) -> InputError:
        return InputError(f"{self._label}: value {self._number}: {cause}")


def _pack(value: object) -> bytes:
    return bytes(msgpack.packb(value))


def _unpacker() -> msgpack.Unpacker:
    return msgpack.Unpacker(
        max_buffer_size=MAX_PAYLOAD_BYTES + _FEED_BYTES, max_array_len=64, max_map_len=64
    )


def _split_at_headers(chunks: Iterable[bytes]) -> Iterator[bytes | None]:
    """The same bytes, with None before each header.

    Otherwise a message that was cut would swallow the start of a recording joined after it.
    """
    held = b""
    for chunk in chunks:
        for start in range(0, len(chunk), _FEED_BYTES):
            held += chunk[start : start + _FEED_BYTES]
            while (header := held.find(_HEADER_START)) >= 0:
                yield from (held[:header], None, _HEADER_START)
                held = held[header + len(_HEADER_START) :]
            yield held[: -len(_HEADER_START)]
            held = held[-len(_HEADER_START) :]
    yield held
