"""Cuts a stream of bytes into msgpack values or JSON objects, without decoding them."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Iterator
from typing import cast

import msgpack
import numpy as np

from kvaudit.core.errors import InputError
from kvaudit.evidence.events.remarks import Remarks

MAX_VALUE_BYTES = 256 << 20

_STEP_BYTES = 256 << 10
_BETWEEN_OBJECTS = b"[], \t\r\n" + codecs.BOM_UTF8
_EVENT_LINE = re.compile(rb'\n\[?\{"event_id"')


def msgpack_values(chunks: Iterable[bytes], remarks: Remarks) -> Iterator[bytes]:
    unpacker = msgpack.Unpacker(max_buffer_size=MAX_VALUE_BYTES + _STEP_BYTES)
    held, start, number = bytearray(), 0, 1
    for step in _steps(chunks):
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
            _refuse_endless(held, remarks.file, number)
        except (ValueError, msgpack.UnpackException):
            raise InputError(f"{remarks.file}:{number}: not valid msgpack") from None
    if held:
        remarks.cut()


def json_objects(chunks: Iterable[bytes], remarks: Remarks) -> Iterator[bytes]:
    """The outermost objects, in arrays or not. Other text between them comes out as it is."""
    held = bytearray()
    inside, open_arrays, number = False, 0, 1
    for step, edges in _object_edges(chunks):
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
        _refuse_endless(held, remarks.file, number)
    if inside or open_arrays + held.count(b"[") > held.count(b"]"):
        remarks.cut()
    if not inside and held.strip(_BETWEEN_OBJECTS):
        yield bytes(held)


def _object_edges(chunks: Iterable[bytes]) -> Iterator[tuple[bytes, list[int]]]:
    """The text in steps, each with the places where outermost objects begin and end, by turns.

    A line that was cut would swallow the rest, so a line that starts an event ends any object.
    """
    braces, inside = _Braces(), False
    for step in _steps(chunks):
        while step:
            edges = braces.edges(step)
            begins = set(edges[inside::2])
            lines = _EVENT_LINE.finditer(step)
            swallowed = (m.start() for m in lines if step.index(b"{", m.start()) not in begins)
            end = next(swallowed, len(step))
            edges = [edge for edge in edges if edge <= end]
            inside ^= bool(len(edges) % 2)
            if end < len(step):
                edges += [end] * inside
                braces, inside = _Braces(), False
            yield step[:end], edges
            step = step[end:]


class _Braces:
    """Finds where outermost objects begin and end. In columns, as every token is an object."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def edges(self, data: bytes) -> list[int]:
        text = np.frombuffer(self._without_escapes(data), np.uint8)
        quotes = np.flatnonzero(text == ord('"'))
        braces = np.flatnonzero((text == ord("{")) | (text == ord("}")))
        braces = braces[np.searchsorted(quotes, braces) % 2 == self._in_string]
        self._in_string ^= bool(len(quotes) % 2)

        opens = text[braces] == ord("{")
        depth = np.concatenate(([self._depth], np.where(opens, 1, -1))).cumsum()
        depth -= np.minimum.accumulate(depth.clip(max=0))  # A stray brace closes nothing.
        self._depth = int(depth[-1])
        edges = (braces + ~opens)[np.diff(depth > 0)]
        return cast("list[int]", edges.tolist())

    def _without_escapes(self, data: bytes) -> bytes:
        if self._escaped and data.startswith((b"\\", b'"')):
            data = b"_" + data[1:]
        if b"\\" in data:
            data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        self._escaped = data.endswith(b"\\")
        return data


def _steps(chunks: Iterable[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        for start in range(0, len(chunk), _STEP_BYTES):
            yield chunk[start : start + _STEP_BYTES]


def _refuse_endless(held: bytearray, file: str, number: int) -> None:
    if len(held) > MAX_VALUE_BYTES:
        raise InputError(f"{file}:{number}: longer than {MAX_VALUE_BYTES >> 20} MiB")
