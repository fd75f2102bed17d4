"""Past a limit there is a refusal, and under it real input is read."""

import bz2
import gzip
import json
import os
import shutil
import threading
import time
import tracemalloc
from random import Random

import msgpack
import pytest
import zstandard

from kvaudit.core.errors import InputError
from kvaudit.evidence.requests import RequestLog
from kvaudit.files import limits
from kvaudit.files.text import TextInput
from tests.captures import FIXTURES, store_and_log

STORE, _, LOG = store_and_log("vllm-0.30-store")
SNAPSHOT = FIXTURES / "snapshots/untagged"
MIB = 1 << 20
READERS = {
    "log": lambda path: ("scan", STORE, "--requests", path),
    "events": lambda path: ("scan", STORE, "--events", path),
    "target": lambda path: ("scan", path, "--requests", LOG),
    "salts": lambda path: ("invalidate", STORE, "--dry-run", "--salt-file", path),
    "like": lambda path: (
        *("migrate", STORE, "--requests", LOG),
        "--dry-run",
        "--to",
        "vllm@0.31",
        "--like",
        path,
    ),
    "lock": lambda path: ("check", "untagged", "--lock", path),
}


def read(path, data):
    path.write_bytes(data)
    return list(RequestLog([path]).requests())


def test_a_prompt_of_millions_of_tokens_is_read(tmp_path):
    (request,) = read(tmp_path / "log", b'{"tokens": [' + b"151643, " * 4_000_000 + b"1]}")
    assert len(request.tokens) == 4_000_001


def test_a_longer_one_is_refused_before_it_is_decoded(tmp_path):
    with pytest.raises(InputError, match="log:1: more than 16,777,216 tokens"):
        read(tmp_path / "log", b'{"tokens": [' + b"1," * (limits.MAX_TOKENS + 1) + b"no JSON")


def test_nesting(tmp_path):
    def nested(depth):
        return b'{"tokens": [1], "text": "%b", "x": %b%b}' % (
            b"[" * 999,
            b"[" * depth,
            b"]" * depth,
        )

    assert len(read(tmp_path / "log", nested(limits.MAX_DEPTH - 1))) == 1
    with pytest.raises(InputError, match="log:1: nested too deeply"):
        read(tmp_path / "log", nested(limits.MAX_DEPTH))


def test_a_log_of_one_repeated_prompt_is_no_bomb(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "RATIO_FREE_BYTES", 0)
    text = (
        json.dumps({"tokens": Random(0).choices(range(50_000), k=500)}) + "\n"
    ).encode() * 30_000
    packed = zstandard.compress(text)
    assert len(text) > 5000 * len(packed)
    (tmp_path / "log").write_bytes(packed)
    assert sum(len(piece.data) for piece in TextInput(tmp_path / "log").pieces()) == len(text)


@pytest.mark.parametrize("pack", [zstandard.compress, bz2.compress])
def test_a_bomb_is_refused_in_bounded_memory(tmp_path, pack):
    (tmp_path / "bomb").write_bytes(pack(b"\n" * (16 * MIB)) * 4096)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="inflates more than 20,000 times"):
            sum(map(len, TextInput(tmp_path / "bomb").chunks()))
        assert tracemalloc.get_traced_memory()[1] < 128 * MIB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("start", [b"", b'[{"event_id": 1, "x": "'])
@pytest.mark.parametrize("filler", [b"a", b"\n"])
def test_endless_input_is_refused(kvaudit, tmp_path, monkeypatch, reader, start, filler):
    for name in ("MAX_LINE_BYTES", "MAX_MESSAGE_BYTES", "MAX_DOCUMENT_BYTES"):
        monkeypatch.setattr(limits, name, MIB)
    (tmp_path / "endless").write_bytes(gzip.compress(start) + gzip.compress(filler * MIB) * 20_000)
    run = kvaudit(*READERS[reader](tmp_path / "endless"))
    assert (run.code, "endless" in run.err) == (2, True)


def test_a_batch_of_too_many_events_is_not_unpacked(kvaudit, tmp_path):
    (tmp_path / "events").write_bytes(
        msgpack.packb([1.0, [["AllBlocksCleared"]] * (limits.MAX_EVENTS + 1)])
    )
    run = kvaudit("scan", tmp_path / "events")
    assert (run.code, "holds no KV event" in run.err) == (2, True)


@pytest.mark.parametrize("reader", READERS)
def test_a_pipe_without_a_writer_or_a_device_does_not_hang(kvaudit, tmp_path, monkeypatch, reader):
    monkeypatch.setattr(limits, "PIPE_WAIT_SECONDS", 0.05)
    os.mkfifo(tmp_path / "pipe")
    for path, cause in ((tmp_path / "pipe", "nothing writes to it"), ("/dev/zero", "a device")):
        run = kvaudit(*READERS[reader](path))
        assert (run.code, cause in run.err) == (2, True)


def test_a_slow_writer_is_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "PIPE_WAIT_SECONDS", 0.05)
    os.mkfifo(tmp_path / "pipe")
    descriptor = os.open(tmp_path / "pipe", os.O_RDWR)

    def write():
        time.sleep(0.2)
        os.write(descriptor, b"late\n")
        opened.wait()
        os.close(descriptor)

    opened = threading.Event()
    threading.Thread(target=write, daemon=True).start()
    threading.Timer(0.3, opened.set).start()
    assert TextInput(tmp_path / "pipe").whole() == b"late\n"


@pytest.mark.parametrize("name", ["manifest.json", "index.jsonl", "pages-00000.safetensors"])
@pytest.mark.parametrize("kind", ["link", "pipe"])
def test_a_snapshot_reads_only_its_own_files(kvaudit, tmp_path, name, kind):
    copy = shutil.copytree(SNAPSHOT, tmp_path / "copy")
    (copy / name).unlink()
    os.mkfifo(copy / name) if kind == "pipe" else (copy / name).symlink_to(SNAPSHOT / name)
    run = kvaudit("verify", copy, "--format", "json")
    if (kind, name[:5]) == ("pipe", "pages"):
        assert run.json["entries"]["damaged"] == run.json["entries"]["total"]
    else:
        assert (run.code, name in run.err) == (2, True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"shards": [{"file": "../outside", "pages": 1}]}, "not a path inside"),
        ({"shards": [{"file": "/outside", "pages": 1}]}, "not a path inside"),
        ({"block_size": 2**30}, "block_size: expected `int` <= 1048576"),
        ({"note": json.loads("[" * 300 + "]" * 300)}, "nested too deeply"),
    ],
)
def test_a_manifest_past_a_limit(kvaudit, tmp_path, change, cause):
    manifest = shutil.copytree(SNAPSHOT, tmp_path / "copy") / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    run = kvaudit("scan", manifest.parent)
    assert (run.code, cause in run.err) == (2, True)


def test_links_in_a_store_are_not_followed(kvaudit, tmp_path):
    store, outside = shutil.copytree(STORE, tmp_path / "store"), tmp_path / "outside"
    outside.mkdir()
    (outside / "config.json").write_text("private")
    page, (config,) = next(store.rglob("*.bin")), store.glob("*/config.json")
    page.unlink()
    page.symlink_to(outside / "config.json")
    shutil.rmtree(config.parent)
    config.parent.symlink_to(outside)
    run = kvaudit("verify", store, "--requests", LOG, "--format", "json")
    assert run.json["entries"]["damaged"] == 1
    assert "not followed" in run.json["doubts"][0]
