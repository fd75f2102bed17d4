"""However events are packed, cut or damaged, they are read or refused with a reason."""

import codecs
import gzip
import io
import json
import sys
from contextlib import suppress
from random import Random

import msgpack
import pytest
import zstandard

from kvaudit.core.errors import InputError
from kvaudit.evidence.recording import Message, pack_end, pack_header, pack_message
from kvaudit.files import limits
from kvaudit.files import objects as nesting
from kvaudit.files.text import TextInput
from tests.captures import CAPTURES
from tests.evidence.events.batches import is_event_file, read_events

BATCHES = (CAPTURES / "vllm-0.30-collision/events.msgpack").read_bytes()
ARRAY = (CAPTURES / "trtllm-events/scope-u32.v1_block_key.json").read_bytes()
EVENTS = json.loads(ARRAY)
LINES = [json.dumps(event).encode() + b"\n" for event in EVENTS]


def recording(transport, payloads):
    numbered = ((n if transport == "zmq" else None, data) for n, data in enumerate(payloads))
    messages = (pack_message(Message(0, number, data)) for number, data in numbered)
    return pack_header(transport) + b"".join(messages) + pack_end()


def summary(stream):
    records = stream.records
    columns = (records.line, records.keys, records.parent, records.tokens, stream.live)
    return [column.tolist() for column in columns], stream.gaps


@pytest.fixture
def file(tmp_path):
    def write(data):
        (tmp_path / "events").write_bytes(data)
        return tmp_path / "events"

    return write


PACKINGS = {
    "gzip": (BATCHES, gzip.compress(BATCHES)),
    "zstd": (ARRAY, zstandard.compress(ARRAY)),
    "lines": (ARRAY, codecs.BOM_UTF8 + b"".join(LINES).replace(b"\n", b"\r\n")),
    "indented": (ARRAY, json.dumps(EVENTS, indent=0, sort_keys=True).encode()),
    "arrays": (ARRAY, b"[]\n" * 3000 + b"".join(b"[" + line + b"][]" for line in LINES)),
    "escapes": (ARRAY, json.dumps([{"x": '\\"}{\\\\"]\\', **e} for e in EVENTS]).encode()),
    "zmq": (BATCHES, recording("zmq", map(msgpack.packb, msgpack.Unpacker(io.BytesIO(BATCHES))))),
    "http": (ARRAY, recording("http", (b"[" + line + b"]" for line in LINES))),
}


@pytest.mark.parametrize("step", [23, 1 << 18])
@pytest.mark.parametrize("packing", PACKINGS)
def test_every_packing_reads_alike(file, monkeypatch, packing, step):
    plain, packed = PACKINGS[packing]
    expected = summary(read_events(file(plain)))
    monkeypatch.setattr(nesting, "CHUNK_BYTES", step)
    assert is_event_file(file(packed))
    assert summary(read_events(file(packed))) == expected


def test_a_pipe_is_recognised_and_then_read(file, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(BATCHES))))
    pipe = TextInput("-")
    assert is_event_file(pipe)
    assert summary(read_events(pipe)) == summary(read_events(file(BATCHES)))


@pytest.mark.parametrize(
    "data",
    [BATCHES[:-9], ARRAY[:-300], ARRAY.rstrip()[:-1], gzip.compress(BATCHES)[:-40]],
    ids=["msgpack", "json", "open array", "gzip"],
)
def test_a_cut_file_is_read_up_to_the_cut(file, data):
    stream = read_events(file(data))
    assert len(stream.records) > 20
    assert stream.gaps == (f"{file(data)} is cut short, so its last events may be missing.",)


@pytest.mark.parametrize("length", [1, 5, 14, 40])
def test_a_cut_line_hides_no_later_event(file, length):
    whole = summary(read_events(file(ARRAY)))[0]
    columns, gaps = summary(
        read_events(file(b"".join([*LINES[:11], LINES[11][:length], b"\n", *LINES[12:]])))
    )
    assert columns == whole
    assert any("an unknown format, which were left out: 1" in gap for gap in gaps)


@pytest.mark.parametrize(
    "data",
    [b"", b"a.bin\nb.bin\n", b"[x]/a.bin\n", b'{"tokens": [1], "event_id": 1}\n', b'{"tokens": [1'],
)
def test_listings_and_logs_are_not_event_files(file, data):
    assert not is_event_file(file(data))
    with pytest.raises(InputError, match=r"events: (not an event file|holds no KV event)"):
        read_events(file(data))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"[]\n[]\n", "holds no KV event"),
        (msgpack.packb([1.0, [{"type": "secret"}]]), "holds no KV event .* left out: 1"),
        (msgpack.packb([1.0, []]) + b"\xc1", "events:2: not valid msgpack"),
    ],
)
def test_a_file_in_which_nothing_fits_is_refused(file, data, message):
    assert is_event_file(file(data))
    with pytest.raises(InputError, match=message):
        read_events(file(data))


def test_an_endless_value_is_refused(file, monkeypatch):
    monkeypatch.setattr(limits, "MAX_MESSAGE_BYTES", 1 << 20)
    for start in (b"\x92\x01\xdd\x7f\xff\xff\xff", b'{"event_id": "'):
        with pytest.raises(InputError, match="events:1: longer than 1 MiB"):
            read_events(file(start + b"1" * (3 << 20)))


@pytest.mark.parametrize("original", [BATCHES[:3000], b"".join(LINES[:3])], ids=["msgpack", "json"])
def test_damage_never_raises_anything_but_an_input_error(file, original):
    random, read = Random(0), 0
    for _ in range(200):
        data = bytearray(original)
        for _ in range(3):
            data[random.randrange(len(data))] = random.choice([*b'"{}-', random.randrange(256)])
        with suppress(InputError):
            read += len(read_events(file(data)).records) > 0
    assert read > 100
