import json
import os
import subprocess
import sys
from random import Random

import numpy as np
import pytest
import xxhash
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from kvaudit.core.changes import file_stamp
from kvaudit.core.columns import NONE
from kvaudit.core.errors import InputError, OperationFailed
from kvaudit.core.records import LOST
from kvaudit.core.request import Media
from kvaudit.migration.publish import publish_changes
from kvaudit.stores.snapshot import Snapshot, is_snapshot, write_snapshot
from kvaudit.stores.snapshot import shards as shard

POOL = np.random.default_rng(0).normal(size=(9, 2, 2, 3, 4, 5)).astype(np.float16)
OPTIONS = {"scheme": "untagged", "block_size": 4}
SHARDS = ["a.safetensors", "b.safetensors", "sub/c.safetensors"]
ALL = np.ones(9, bool)


def key(n):
    return bytes([n]) * 8


def line(n, **fields):
    return {
        "key": key(n).hex(),
        "parent": key(n - 1).hex() if n else None,
        "tokens": [n, 31337, 2, 3],
        "scope": {"salt": "hunter2", "lora_id": 7},
        "page": n,
    } | fields


def read_index(path):
    return [json.loads(text) for text in (path / "index.jsonl").read_text().splitlines()]


def write_index(path, lines):
    (path / "index.jsonl").write_text("".join(json.dumps(item) + "\n" for item in lines))


def edit_line(path, row, **fields):
    lines = read_index(path)
    lines[row] |= fields
    write_index(path, lines)


def edit_manifest(path, **fields):
    manifest = path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | fields))


def edit_bytes(file, edit):
    file.write_bytes(edit(file.read_bytes()))


def damaged(path, read_pages):
    return np.flatnonzero(Snapshot.open(path).damaged(read_pages)).tolist()


def rekeyed(snapshot, carried):
    keys = np.repeat(np.arange(100, 109, dtype=np.uint8), 32).reshape(9, 32)
    return snapshot.rewrite(carried, keys, keys - 1, "trtllm-v2-scope")


@pytest.fixture
def path(tmp_path):
    """A snapshot of nine pages in three shards, made without kvaudit."""
    path = tmp_path / "snapshot"
    (path / "sub").mkdir(parents=True)
    for number, name in enumerate(SHARDS):
        save_file({"kv": POOL[3 * number : 3 * number + 3]}, path / name, {"by": "test"})
    shards = [{"file": name, "pages": 3, "rank": 0} for name in SHARDS]
    manifest = {"format": "kvaudit-snapshot", "version": 1, "layout": "HND", "shards": shards}
    (path / "manifest.json").write_text(json.dumps(manifest | OPTIONS))
    write_index(path, [line(n, digest=xxhash.xxh3_128_hexdigest(POOL[n])) for n in range(9)])
    return path


def test_reads_what_the_safetensors_library_wrote(path):
    snapshot = Snapshot.open(path)
    assert (snapshot.scheme, snapshot.block_size, snapshot.layout) == ("untagged", 4, "HND")
    assert (snapshot.dtype, snapshot.page_shape) == ("F16", POOL.shape[1:])
    assert b"".join(map(snapshot.read_page, snapshot.lines())) == POOL.tobytes()
    assert damaged(path, True) == []


def test_records_link_lines_in_any_order(path):
    media = [{"id": "image", "offset": -2, "length": 3}]
    slots = [2**40, {"digest": "AB" * 32}]
    write_index(path, [line(1, mm=media), line(5, tokens=slots), line(0)])
    records = Snapshot.open(path).records()
    assert records.parent.tolist() == [2, LOST, NONE]
    assert records.tokens[4:6].tolist() == [2**40, 0]
    assert records.media == {0: (Media("image", -2, 3),)}
    assert records.digests == {1: {1: b"\xab" * 32}}
    assert [s.fields for s in records.scopes] == [(("salt", "hunter2"), ("lora_id", 7))]
    assert records.foreign is None
    write_index(path, [line(0, foreign=False), line(1, foreign=True)])
    assert Snapshot.open(path).records().foreign.tolist() == [False, True]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"foreign": False}, "every line or on none"),
        ({"key": "00" * 4, "parent": None}, "key has 4 bytes"),
        ({"parent": "00" * 4}, "parent is not 8 bytes"),
        ({"key": "hunter2"}, "key is not hex"),
        ({"digest": "00"}, "digest is not 16 bytes"),
        ({"tokens": [31337, True]}, "got `bool`"),
        ({"tokens": [2**64]}, "64 bits"),
        ({"tokens": []}, "tokens is empty"),
        ({"scope": "hunter2"}, "scope is not an object"),
        ({"scope": {"salt": ["hunter2"]}}, "salt: expected"),
        ({"mm": [{"id": "a", "offset": -2, "length": 2}]}, "does not overlap"),
    ],
)
def test_a_bad_line_is_named_and_not_quoted(path, fields, cause):
    edit_line(path, 4, **fields)
    with pytest.raises(InputError, match=r"index\.jsonl:5: ") as caught:
        Snapshot.open(path).records()
    message = str(caught.value).removeprefix(str(path))
    assert cause in message
    assert "hunter2" not in message
    assert "31337" not in message


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"version": 2}, "version 2 is unknown"),
        ({"version": True}, "version is missing"),
        ({"format": "other"}, "format is not"),
        ({"layout": "DNH"}, "layout is not"),
        ({"block_size": 0}, "block_size"),
        ({"shards": [{"file": "sub/../../x", "pages": 1}]}, "inside the snapshot"),
        ({"shards": [{"file": "/x", "pages": 1}]}, "inside the snapshot"),
        ({"shards": [{"file": "./index.jsonl", "pages": 1}]}, "already in use"),
        ({"shards": [{"file": "a", "pages": 1}] * 2}, "already in use"),
    ],
)
def test_a_bad_manifest_is_refused(path, fields, cause):
    edit_manifest(path, **fields)
    assert is_snapshot(path)
    with pytest.raises(InputError, match=rf"manifest\.json: .*{cause}"):
        Snapshot.open(path)


@pytest.mark.parametrize("name", ["a.safetensors", "sub", "index.jsonl", "manifest.json"])
def test_no_link_leads_out(path, tmp_path, name):
    (path / name).symlink_to((path / name).rename(tmp_path / "outside"))
    with pytest.raises(InputError, match="symbolic link"):
        Snapshot.open(path)


def test_is_recognised_by_content(path):
    (path / "index.jsonl").unlink()
    assert is_snapshot(path)
    with pytest.raises(InputError, match=r"index\.jsonl: no such file"):
        Snapshot.open(path)
    (path / "manifest.json").write_text("{}")
    assert not any(map(is_snapshot, [path, path / "sub", path / "absent", path / SHARDS[0]]))


SHARD_FAULTS = {
    "absent": lambda file: file.unlink(),
    "empty": lambda file: file.write_bytes(b""),
    "cut": lambda file: edit_bytes(file, lambda data: data[:-1]),
    "too long": lambda file: edit_bytes(file, lambda data: data + b"\0"),
    "huge header": lambda file: edit_bytes(file, lambda data: b"\xff" * 8 + data[8:]),
    "wrong length": lambda file: edit_bytes(file, lambda data: data.replace(b"F16", b"F32")),
    "page count": lambda file: save_file({"kv": POOL[:2]}, file),
    "block size": lambda file: save_file({"kv": POOL[:3].reshape(3, 2, 2, 3, 5, 4)}, file),
    "other dtype": lambda file: save_file({"kv": POOL[:3].view(np.int16)}, file),
    "two tensors": lambda file: save_file({"kv": POOL[:3], "more": POOL[:0]}, file),
}


@pytest.mark.parametrize("fault", SHARD_FAULTS.values(), ids=SHARD_FAULTS)
def test_a_bad_shard_damages_its_pages_alone(path, tmp_path, fault):
    fault(path / SHARDS[0])
    assert damaged(path, False) == damaged(path, True) == [0, 1, 2]
    snapshot = Snapshot.open(path)
    with pytest.raises(InputError, match=":1: its page is missing"):
        snapshot.read_page(next(snapshot.lines()))
    with pytest.raises(ValueError, match="cannot be carried"):
        rekeyed(snapshot, ALL)
    publish_changes(rekeyed(snapshot, np.arange(9) > 2), tmp_path / "new")
    assert damaged(tmp_path / "new", True) == []


@pytest.mark.parametrize(
    ("page", "rows"), [(9, [1]), (-1, [1]), (2**70, [1]), (None, [1]), (7, [1, 7])]
)
def test_a_page_number_must_be_the_lines_own(path, page, rows):
    edit_line(path, 1, page=page)
    assert damaged(path, False) == damaged(path, True) == rows


@pytest.mark.parametrize("chunk", [7, 480, 1000, 1 << 20])
def test_a_flipped_bit_shows_only_when_pages_are_read(path, monkeypatch, chunk):
    monkeypatch.setattr(shard, "CHUNK_BYTES", chunk)
    write_index(path, read_index(path)[::-1])
    edit_bytes(path / SHARDS[1], lambda data: data[:-1] + bytes([data[-1] ^ 1]))
    assert (damaged(path, False), damaged(path, True)) == ([], [3])
    snapshot = Snapshot.open(path)
    with pytest.raises(InputError, match=":4: its page does not match"):
        list(map(snapshot.read_page, snapshot.lines()))


@pytest.mark.parametrize("count", [120, pytest.param(600, marks=pytest.mark.slow)])
def test_mutated_files_are_read_or_refused_cleanly(path, count):
    random, outcomes = Random(2), set()
    for _ in range(count):
        file = path / random.choice(["manifest.json", "index.jsonl", SHARDS[0]])
        original = file.read_bytes()
        at = random.randrange(200)
        file.write_bytes(
            original[:at]
            + random.choice(b'"{}[],:-.09\xff').to_bytes(1, "big")
            + original[at + 1 :]
        )
        try:
            outcomes.add(bool(damaged(path, True)))
        except InputError as error:
            outcomes.add("leak" if "hunter" in str(error) else "refused")
        file.write_bytes(original)
    assert outcomes == {True, False, "refused"}


def test_rewrite_keeps_shrinks_and_drops_shards(path, tmp_path):
    lines = [line(n, note={"n": 1.50}) for n in range(9)]
    write_index(path, lines)
    edit_manifest(path, model="tiny")
    (path / "notes").write_text("mine")
    (path / "link").symlink_to("notes")
    rows = [0, 2, 6, 7, 8]
    changes = rekeyed(Snapshot.open(path), np.isin(np.arange(9), rows))
    assert [file.name for file in changes.new_files] == [SHARDS[0], "index.jsonl", "manifest.json"]
    assert {move.new_name for move in changes.moves()} == {None, SHARDS[2], "notes", "link"}
    for move in changes.moves():
        status = os.lstat(path / move.name)
        assert move.stamp == file_stamp(status)

    publish_changes(changes, new := tmp_path / "new")
    manifest = json.loads((new / "manifest.json").read_text())
    assert (manifest["scheme"], manifest["model"]) == ("trtllm-v2-scope", "tiny")
    assert manifest["shards"] == [
        {"file": SHARDS[0], "pages": 2, "rank": 0},
        {"file": SHARDS[2], "pages": 3, "rank": 0},
    ]
    assert np.array_equal(load_file(new / SHARDS[0])["kv"], POOL[[0, 2]])
    assert safe_open(new / SHARDS[0], "np").metadata() == {"by": "test"}
    assert read_index(new) == [
        lines[n]
        | {
            "key": f"{100 + n:x}" * 32,
            "parent": f"{99 + n:x}" * 32 if n else None,
            "page": page,
            "digest": xxhash.xxh3_128_hexdigest(POOL[n]),
        }
        for page, n in enumerate(rows)
    ]
    assert list(read_index(new)[0]["scope"]) == ["salt", "lora_id"]


@pytest.mark.parametrize(("lines", "new_files"), [(9, 0), (8, 3)])
def test_same_keys_change_nothing_unless_a_page_has_no_line(path, lines, new_files):
    write_index(path, read_index(path)[:lines])
    snapshot = Snapshot.open(path)
    keys = snapshot.records().keys
    changes = snapshot.rewrite(ALL[:lines], keys, keys - 1, "untagged")
    assert len(changes.new_files) == new_files
    assert sum(move.new_name != move.name for move in changes.moves()) == new_files


def test_carrying_nothing_leaves_an_empty_snapshot(path, tmp_path):
    publish_changes(rekeyed(Snapshot.open(path), ~ALL), tmp_path / "new")
    assert sorted(os.listdir(tmp_path / "new")) == ["index.jsonl", "manifest.json"]
    assert len(Snapshot.open(tmp_path / "new").records()) == 0


@pytest.mark.parametrize("name", ["index.jsonl", SHARDS[0]])
def test_a_file_that_changed_since_the_audit_is_not_rewritten(path, tmp_path, name):
    changes = rekeyed(Snapshot.open(path), np.arange(9) > 0)
    edit_bytes(path / name, lambda data: data + b"\n")
    with pytest.raises(OperationFailed, match="changed while in use"):
        publish_changes(changes, tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_an_index_alone_has_no_damage_and_is_rekeyed(tmp_path):
    write_snapshot(tmp_path / "old", None, [line(n, page=None) for n in range(9)], **OPTIONS)
    snapshot = Snapshot.open(tmp_path / "old")
    assert not snapshot.has_pages
    assert not snapshot.damaged(True).any()
    publish_changes(rekeyed(snapshot, np.arange(9) < 2), tmp_path / "new")
    assert [item["key"] for item in read_index(tmp_path / "new")] == ["64" * 32, "65" * 32]


@pytest.mark.parametrize("pool", [POOL, np.asfortranarray(POOL), POOL.astype(">f2")])
def test_writes_only_the_pages_in_the_index(tmp_path, pool):
    rows = [7, 2, 5]
    index = (
        line(n, key=key(n), page=np.int64(row), tokens=np.arange(4)) for n, row in enumerate(rows)
    )
    write_snapshot(path := tmp_path / "new", pool, index, **OPTIONS, pages_per_shard=2)
    shards = [load_file(file)["kv"] for file in sorted(path.glob("pages-*"))]
    assert [len(pages) for pages in shards] == [2, 1]
    assert np.array_equal(np.concatenate(shards), POOL[rows])
    assert read_index(path) == [
        line(n, tokens=[0, 1, 2, 3], digest=xxhash.xxh3_128_hexdigest(POOL[row]))
        for n, row in enumerate(rows)
    ]
    assert not any(file.stat().st_mode & 0o077 for file in [path, *path.iterdir()])
    with pytest.raises(InputError):
        write_snapshot(path, pool, [], **OPTIONS)


class Layers:
    """A pool held as one tensor a layer, as engines hold theirs."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __len__(self):
        return len(self.tensor)

    def __getitem__(self, rows):
        import torch

        return torch.stack([layer[rows] for layer in self.tensor.unbind(1)], 1)


@pytest.mark.parametrize("wrap", [lambda pool: pool, Layers])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_writes_torch_pools(tmp_path, dtype, wrap):
    torch = pytest.importorskip("torch")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    pool = torch.tensor(POOL, requires_grad=True).to(device, getattr(torch, dtype)).transpose(3, 4)
    write_snapshot(tmp_path / "new", wrap(pool), [line(8), line(1)], **OPTIONS, layout="NHD")
    stored = safe_open(tmp_path / "new/pages-00000.safetensors", "pt").get_tensor("kv")
    assert stored.dtype == pool.dtype
    assert torch.equal(stored.float(), pool.float()[[8, 1]].cpu())
    assert damaged(tmp_path / "new", True) == []


@pytest.mark.parametrize(
    ("index", "options", "cause"),
    [
        ([line(9)], {}, "index:1: page is not one of"),
        ([line(0, page=-1)], {}, "index:1: page is not one of"),
        ([line(0), line(1, page=0)], {}, "index:2: page is the same"),
        ([line(0, scope={"salt": object()})], {}, "index:1: cannot be written"),
        ([line(0), line(1, foreign=True)], {}, "index:2: only one"),
        ([line(0)], {"block_size": 8}, "not a block of 8 tokens"),
        ([line(0)], {"layout": "NHD"}, "in layout NHD"),
        ([line(0)], {"pages_per_shard": 0}, "at least 1"),
    ],
)
def test_a_refused_write_leaves_nothing(tmp_path, index, options, cause):
    with pytest.raises(InputError, match=cause):
        write_snapshot(tmp_path / "new", POOL, index, **OPTIONS | options)
    assert not list(tmp_path.iterdir())


def test_torch_is_never_imported(tmp_path):
    program = f"""
import sys, numpy
from kvaudit.stores.snapshot import Snapshot, write_snapshot
write_snapshot(sys.argv[1], numpy.ones((1, 3)), [{line(0)}], **{OPTIONS}, layout="opaque")
print(Snapshot.open(sys.argv[1]).damaged(True), "torch" in sys.modules)"""
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "new"], text=True)
    assert printed == "[False] False\n"
