"""Batches that a subscriber saved as JSON lines read as the msgpack that the engine sent."""

import json

import msgpack
import msgspec
import pytest

from kvaudit.evidence.events.json_lines import as_msgpack
from tests.captures import CAPTURES
from tests.evidence.events.batches import is_event_file, read_events

SHAPES = {
    "arrays": lambda batch: [batch],
    "objects": lambda batch: [{"events": batch[1], "ts": batch[0], "data_parallel_rank": 0}],
    "events": lambda batch: batch[1],
}


def saved(path, capture, shape):
    with (CAPTURES / capture / "events.msgpack").open("rb") as file:
        values = [value for batch in msgpack.Unpacker(file) for value in SHAPES[shape](batch)]
    path.write_bytes(b"".join(msgspec.json.encode(value) + b"\n" for value in values))
    return path


def summary(stream):
    records = stream.records
    columns = (records.keys, records.parent, records.tokens, records.scope, stream.live)
    return [each.tolist() for each in columns], records.scopes, stream.senders, len(stream.gaps)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    "capture", ["vllm-0.16-collision", "vllm-0.31-repoint-bytes", "sglang-0.5.18-events"]
)
def test_the_stream_is_the_same(tmp_path, capture, shape):
    path = saved(tmp_path / "events", capture, shape)
    assert is_event_file(path)
    assert summary(read_events(path)) == summary(read_events(CAPTURES / capture / "events.msgpack"))


@pytest.mark.parametrize(("tail", "gap"), [(b"[1.5, [", "cut short"), (b"{}\n", "unknown format")])
def test_a_line_that_is_no_batch_is_a_gap(tmp_path, tail, gap):
    path = saved(tmp_path / "events", "vllm-0.30-clean", "arrays")
    path.write_bytes(path.read_bytes() + tail)
    assert gap in " ".join(read_events(path).gaps)


def test_ranks_hex_hashes_and_digests_of_embeddings_survive():
    digest = bytes(range(32))
    event = {"block_hashes": [digest, digest], "extra_keys": [["salt", digest], [digest]]}
    spelled = msgspec.to_builtins(event | {"block_hashes": [digest, digest.hex()]})
    line = json.dumps({"ts": 1, "events": [spelled], "attn_dp_rank": 2}).encode()
    assert msgpack.unpackb(as_msgpack(line))[1:] == [[event], 2]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("capture", ["vllm-0.16-collision", "vllm-0.31-repoint-bytes"])
def test_one_array_of_all_batches_is_named_as_the_cause(kvaudit, tmp_path, capture, shape, indent):
    path = saved(tmp_path / "events", capture, shape)
    path.write_text(json.dumps(list(map(json.loads, path.read_text().splitlines())), indent=indent))
    run = kvaudit("scan", path)
    assert (run.code, "one JSON array" in run.words) == (2, True), run
