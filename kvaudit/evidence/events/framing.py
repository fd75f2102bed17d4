"""Cuts a stream of bytes into msgpack values or JSON objects, without decoding them."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Iterator

import msgpack

from kvaudit.core.errors import InputError
from kvaudit.evidence.events.remarks import Remarks
from kvaudit.files import limits
from kvaudit.files.chunks import CHUNK_BYTES
from kvaudit.files.nesting import Nesting, steps

_BETWEEN_OBJECTS = b"[], \t\r\n" + codecs.BOM_UTF8
_EVENT_LINE = re.compile(rb'\n\[?\{"event_id"')


def msgpack_values(chunks: Iterable[bytes], remarks: Remarks) -> Iterator[bytes]:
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
    braces, inside = Nesting(), False
    for step in steps(chunks):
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
                braces, inside = Nesting(), False
            yield step[:end], edges
            step = step[end:]


def _refuse_endless(held: bytearray, file: str, number: int) -> None:
    if len(held) > limits.MAX_MESSAGE_BYTES:
        raise InputError(f"{file}:{number}: longer than {limits.MAX_MESSAGE_BYTES >> 20} MiB")
