"""Whatever a file holds, a command gives a result or a clean refusal, and keeps its salts.

The default run tries a few seeds, and the slow tests more. KVAUDIT_FUZZ_SEEDS=2000 sets how many.
"""

import bz2
import gzip
import json
import lzma
import os
import shutil
import signal
from random import Random

import msgpack
import pytest
import zstandard

from kvaudit.evidence.recording import Message, pack_end, pack_header, pack_message
from kvaudit.probes.examiner import Examiner
from tests.captures import CAPTURES, FIXTURES, read_lines
from tests.fuzz.mutations import (
    SALT,
    json_document,
    json_lines,
    msgpack_values,
    mutated_bytes,
    safetensors_header,
)

FEW_SEEDS, MANY_SEEDS = 8, int(os.environ.get("KVAUDIT_FUZZ_SEEDS", "24"))
HANG_SECONDS = 120
SECRETS = (SALT, "tenant-red", "tenant-blue", "tenant-a", "tenant-b")
FORMATS = ("text", "json", "sarif", "junit", "html")
VLLM = CAPTURES / "vllm-0.30-store"
VLLM_EVIDENCE = "--requests", VLLM / "requests.jsonl", "--from", "vllm@0.30"


class Hang(BaseException):
    """Not an Exception, which the command line would report as its own."""


def fault_in(result, codes):
    if result.code not in codes or (result.code == 2 and not result.err.startswith("kvaudit: ")):
        return f"exit {result.code}: {result.err}"
    lines = (result.out + result.err).split("\n")
    return next((line for line in lines if any(s in line for s in (*SECRETS, "\x1b"))), None)


@pytest.fixture(params=[FEW_SEEDS, pytest.param(MANY_SEEDS, marks=pytest.mark.slow)])
def fuzz(request, kvaudit, tmp_path, no_syncs):
    def on_alarm(*_):
        raise Hang

    def run(file, original, mutate, *command, undamaged=(0, 1)):
        codes, faults = set(), {}
        file.parent.mkdir(exist_ok=True)
        for seed in range(-1, request.param):
            random = Random(seed)
            damage = mutate if seed % 3 else mutated_bytes
            file.write_bytes(original if seed < 0 else damage(original, random))
            shutil.rmtree(tmp_path / "out", ignore_errors=True)
            signal.alarm(HANG_SECONDS)
            result = kvaudit(*command, "--format", random.choice(FORMATS))
            if fault := fault_in(result, undamaged if seed < 0 else (0, 1, 2, 3)):
                faults.setdefault(fault, seed)
            codes.add(result.code)
        assert not faults, "\n".join(f"seed {seed}: {fault}" for fault, seed in faults.items())
        return codes

    before = signal.signal(signal.SIGALRM, on_alarm)
    yield run
    signal.alarm(0)
    signal.signal(signal.SIGALRM, before)


@pytest.fixture
def snapshot(tmp_path):
    """A copy, and the command that reads and rewrites all of it."""
    copy = shutil.copytree(FIXTURES / "snapshots/untagged", tmp_path / "snapshot")
    return copy, ("migrate", copy, "--to", "trtllm-v2-scope", "--out", tmp_path / "out")


def log(capture):
    rich = {
        "tokens": list(range(40)),
        "output_tokens": [1],
        "cache_salt": SALT,
        "tags": {SALT: SALT},
        "body": {"quota": {SALT: 1}, "user": SALT},
    }
    media = {"tokens": list(range(40)), "mm": [{"id": "a", "offset": 1, "length": 20}]}
    return [
        *read_lines(CAPTURES / capture / "requests.jsonl"),
        rich,
        *[media] * ("vllm" in capture),
    ]


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


@pytest.mark.parametrize("capture", ["vllm-0.30-store", "sglang-0.5.19-file", "lmcache-0.4.3-l2"])
def test_request_log(fuzz, tmp_path, capture):
    file = tmp_path / "log"
    command = "scan", CAPTURES / capture / "store", "--requests", file
    assert 2 in fuzz(file, jsonl(log(capture)), json_lines, *command)


def test_ledger(fuzz, tmp_path):
    file, sample = tmp_path / "ledger", (FIXTURES / "ledgers/v1/ledger.jsonl").read_bytes()
    assert 2 in fuzz(file, sample, json_lines, "scan", VLLM / "store", "--requests", file)


def test_request_log_as_a_mapped_array_with_bad_lines_skipped(fuzz, tmp_path):
    file, fields = tmp_path / "log", ("tokens", "salt", "lora_name", "lora_path", "lora_id")
    text = json.dumps([{"body": [record]} for record in log(VLLM.name)], indent=1).encode()
    mapping = [f"--field={name}=body[0].{name}" for name in fields]
    command = "scan", VLLM / "store", "--requests", file, "--skip-bad-lines", *mapping
    assert 1 in fuzz(file, text, json_document, *command)


@pytest.mark.parametrize(
    "pack",
    [
        lambda data: gzip.compress(data, mtime=0),
        zstandard.compress,
        bz2.compress,
        lzma.compress,
        lambda data: data.decode().encode("utf-16"),
    ],
    ids=["gzip", "zstd", "bzip2", "xz", "utf-16"],
)
def test_packed_request_log(fuzz, tmp_path, pack):
    file = tmp_path / "log"
    command = "scan", VLLM / "store", "--requests", file
    assert 2 in fuzz(file, pack(jsonl(log(VLLM.name))), mutated_bytes, *command)


@pytest.mark.parametrize("as_array", [False, True])
def test_salt_file(fuzz, tmp_path, as_array):
    file, items = tmp_path / "salts", ["tenant-red", 7, {"salt": SALT, "tags": {SALT: SALT}}]
    text, mutate = (
        (json.dumps(items).encode(), json_document) if as_array else (jsonl(items), json_lines)
    )
    command = "invalidate", VLLM / "store", *VLLM_EVIDENCE, "--salt-file", file, "--dry-run"
    assert 2 in fuzz(file, text, mutate, *command, undamaged=[3])  # two of them match nothing


@pytest.mark.parametrize(
    ("capture", "as_array"),
    [
        ("vllm-0.30-store", True),
        ("vllm-0.35-example-connector", False),
        ("sglang-0.5.19-file", False),
        ("lmcache-0.5.6-l2", False),
        ("lmcache-0.5.6-fs-sha256_cbor", False),
    ],
)
def test_listing(fuzz, tmp_path, capture, as_array):
    file, store = tmp_path / "listing", CAPTURES / capture / "store"
    names = sorted(
        path.relative_to(store).as_posix() for path in store.rglob("*") if path.is_file()
    )
    text = json.dumps(names) if as_array else "\n".join(names)
    evidence = "--requests", CAPTURES / capture / "requests.jsonl"
    assert fuzz(
        file, text.encode(), mutated_bytes, "scan", file, *evidence, "--entries", tmp_path / "plan"
    )


@pytest.mark.parametrize(
    ("name", "mutate"),
    [
        ("manifest.json", json_document),
        ("index.jsonl", json_lines),
        ("pages-00000.safetensors", safetensors_header),
    ],
)
def test_snapshot(fuzz, snapshot, name, mutate):
    folder, command = snapshot
    assert 0 in fuzz(folder / name, (folder / name).read_bytes(), mutate, *command)


@pytest.mark.parametrize("is_like", [False, True])
def test_vllm_config(fuzz, tmp_path, is_like):
    store = shutil.copytree(VLLM / "store", tmp_path / "store")
    (own,) = store.glob("*/config.json")
    like = shutil.copy(own, tmp_path / "like.json")
    command = "migrate", store, *VLLM_EVIDENCE, "--to", "vllm@0.31", "--trust-log", "--like", like
    file = like if is_like else own
    assert 2 in fuzz(file, own.read_bytes(), json_document, *command, "--out", tmp_path / "out")


def test_lock_file(fuzz, tmp_path, monkeypatch):
    monkeypatch.setattr(Examiner, "run", lambda examiner: examiner.board)  # no probe reads it
    file, lock = tmp_path / "lock", (FIXTURES / "locks/version-1.lock").read_bytes()
    assert 2 in fuzz(file, lock, json_document, "check", "vllm@0.31", "--lock", file)


@pytest.mark.parametrize(
    "capture", ["vllm-0.30-collision", "vllm-0.33-hybrid-reset", "sglang-0.5.23-events"]
)
def test_msgpack_events(fuzz, tmp_path, capture):
    file, events = tmp_path / "events", (CAPTURES / capture / "events.msgpack").read_bytes()
    evidence = "--requests", CAPTURES / capture / "requests.jsonl"
    assert fuzz(file, events, msgpack_values, "scan", file, *evidence)


@pytest.mark.parametrize("name", ["lora.v2_sha256.json", "scope-u32.v1_block_key.collapsed.json"])
def test_trtllm_events(fuzz, tmp_path, name):
    file, folder = tmp_path / "events", CAPTURES / "trtllm-events"
    evidence = "--requests", folder / "requests.jsonl"
    assert fuzz(file, (folder / name).read_bytes(), json_document, "scan", file, *evidence)


def test_recording(fuzz, tmp_path):
    file, unpacker = tmp_path / "recording", msgpack.Unpacker()
    unpacker.feed((CAPTURES / "vllm-0.30-collision/events.msgpack").read_bytes())
    messages = (Message(0, number, msgpack.packb(batch)) for number, batch in enumerate(unpacker))
    recording = b"".join([pack_header("zmq"), *map(pack_message, messages), pack_end()])
    assert 2 in fuzz(file, recording, msgpack_values, "scan", file)
