import msgpack
import pytest

from kvaudit.core.errors import InputError
from kvaudit.evidence import recording
from kvaudit.evidence.recording import (
    Message,
    RecordingReader,
    is_recording,
    pack_end,
    pack_header,
    pack_message,
)
from tests.captures import CAPTURES, FIXTURES
from tests.evidence.recorded_engines import payloads_of, read

MESSAGES = [Message(0, 0, b"first" * 20), Message(1, 2**63, b"second"), Message(0, None, b"x")]
HEADER = pack_header("zmq")
PARTS = [HEADER, *map(pack_message, MESSAGES), pack_end()]
WHOLE = b"".join(PARTS)


def parse(data, step=1 << 20):
    reader = RecordingReader((data[n : n + step] for n in range(0, len(data), step)), "file")
    return list(reader.messages()), reader.cut


def whole_messages(size):
    return [m for n, m in enumerate(MESSAGES) if len(b"".join(PARTS[: n + 2])) <= size]


def test_the_sample_of_version_1_holds_its_captures_payloads():
    messages, cut = read(FIXTURES / "recordings/version-1.kvrec")
    payloads = payloads_of("vllm-0.30-clean")
    assert messages == [Message(0, *numbered) for numbered in enumerate(payloads)]
    assert not cut


def test_the_file_is_plain_msgpack():
    unpacker = msgpack.Unpacker()
    unpacker.feed(WHOLE)
    header = {"format": "kvaudit-recording", "version": 1, "transport": "zmq"}
    assert list(unpacker) == [header, *map(list, MESSAGES), {"end": True}]


@pytest.mark.parametrize("step", [1, 7, 1000])
def test_chunks_may_end_anywhere(step):
    assert parse(WHOLE + WHOLE, step) == (MESSAGES * 2, False)


@pytest.mark.parametrize("step", [5, 1000])
def test_a_recording_is_read_up_to_any_cut_and_so_is_one_joined_after_it(step):
    for size in range(len(HEADER), len(WHOLE)):
        assert parse(WHOLE[:size], step) == (whole_messages(size), True)
        assert parse(WHOLE[:size] + WHOLE, step) == (whole_messages(size) + MESSAGES, True)


def test_a_cut_after_an_end_mark_is_a_cut():
    for size in range(1, len(WHOLE)):
        assert parse(WHOLE + WHOLE[:size]) == (MESSAGES + whole_messages(size), True)


def test_recordings_are_told_from_other_event_files():
    reordered = msgpack.packb({"version": 9, "format": "kvaudit-recording"})
    assert is_recording(WHOLE[:64])
    assert is_recording(reordered)
    assert not is_recording(b"")
    for path in [*CAPTURES.glob("*/events.msgpack"), *CAPTURES.glob("trtllm-events/*.json")]:
        assert not is_recording(path.read_bytes())


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a recording"),
        (HEADER[:-2], "cut inside its header"),
        (msgpack.packb({"format": "kvaudit-recording", "version": 2}), "version 2.*upgrade"),
        (msgpack.packb({"format": "kvaudit-recording", "version": 1}), "value 1: .*transport"),
        (WHOLE + pack_header("http"), "cannot be joined"),
        (HEADER + msgpack.packb([0, 0, "secret"]), "value 2: not a message"),
        (HEADER + msgpack.packb([-1, 0, b"secret"]), "value 2: not a message"),
        (HEADER + msgpack.packb({1: "secret"}), "value 2: corrupt"),
        (HEADER + b"\xc1", "value 2: corrupt"),
        (HEADER + b"\xdd\xff\xff\xff\xff", "value 2: corrupt"),
        (HEADER + b"\x91" * 5000, "value 2: corrupt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused_without_being_quoted(data, cause):
    with pytest.raises(InputError, match=f"^file: .*{cause}") as caught:
        parse(data)
    assert "secret" not in str(caught.value)


def test_the_length_of_a_value_is_bounded(monkeypatch):
    monkeypatch.setattr(recording, "MAX_PAYLOAD_BYTES", 1 << 20)
    longest = Message(0, 0, bytes(1 << 20))
    assert parse(HEADER + pack_message(longest) * 3) == ([longest] * 3, True)
    with pytest.raises(InputError, match="value 2: longer than 1 MiB"):
        parse(HEADER + pack_message(Message(0, 0, bytes(3 << 20))))
