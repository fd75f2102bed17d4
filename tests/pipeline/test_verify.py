"""`verify`: `scan`, with every page read."""

import errno
import os

import pytest

from tests.captures import CAPTURES, read_lines
from tests.migration.caches import snapshot
from tests.migration.folders import state
from tests.stores.support import archive, copy_of, cut, names_in, vectors, write_store

STORES = [
    "vllm-0.35-store",
    "vllm-0.35-example-connector",
    "sglang-0.5.23-file",
    "lmcache-0.5.6-l2",
    "lmcache-0.5.6-fs-sha256_cbor",
    "lmcache-0.5.6-disk",
    "trtllm-connector",
]


@pytest.fixture(params=STORES)
def store(request, tmp_path):
    """A store, its evidence, and the file of a full block."""
    if request.param == "trtllm-connector":
        case = next(c for c in vectors("trtllm") if "connector" in c["scheme"] and c["keys"])
        files = {f"{int(key, 16)}.pt": archive(64) for key in case["keys"]}
        folder, evidence = write_store(tmp_path, files, [case["request"]])
        evidence += ("--from", case["scheme"], "--block-size", case["block_size"])
    else:
        folder, evidence = copy_of(request.param, tmp_path)
    pages = (folder / name for name in sorted(names_in(folder)) if not name.endswith(".json"))
    return folder, evidence, max(pages, key=lambda path: path.stat().st_size)


@pytest.fixture
def verify(kvaudit, tmp_path):
    def run(*arguments):
        """The run, and the names or keys of what is damaged."""
        entries = tmp_path / "entries.jsonl"
        run = kvaudit("verify", *arguments, "--format", "json", "--entries", entries)
        lines = read_lines(entries)
        return run, [line["name"] or line["key"] for line in lines if line["status"] == "damaged"]

    return run


def rules(run):
    return {finding["rule"] for finding in run.json["findings"]}


def test_a_whole_store_verifies_as_it_scans(kvaudit, verify, store):
    folder, evidence, _ = store
    before, scan = state(folder), kvaudit("scan", folder, *evidence, "--format", "json")
    run, damaged = verify(folder, *evidence)
    assert (run.code, run.json["entries"], damaged) == (scan.code, scan.json["entries"], [])
    assert f"Files read to their end: {run.json['entries']['total']}." in run.words
    assert state(folder) == before


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_short_file_is_damaged(verify, store, share):
    folder, evidence, page = store
    cut(page, int(page.stat().st_size * share))
    run, damaged = verify(folder, *evidence)
    assert (run.code, "damaged-entry" in rules(run)) == (1, True)
    assert str(page.relative_to(folder)) in damaged


def test_a_leftover_temporary_file_is_counted(verify, store):
    folder, evidence, page = store
    page.with_name(f"{page.name}.tmp").write_bytes(b"half")
    run, damaged = verify(folder, *evidence)
    assert "Leftover temporary files, which no engine reads: 1." in run.words
    assert damaged == []


def test_a_file_that_the_disk_cannot_read_is_damaged(verify, store, monkeypatch):
    (folder, evidence, page), read = store, os.read

    def failing(descriptor, size):
        if os.path.samestat(os.fstat(descriptor), page.stat()):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return read(descriptor, size)

    monkeypatch.setattr(os, "read", failing)
    run, damaged = verify(folder, *evidence)
    assert (run.code, str(page.relative_to(folder)) in damaged) == (1, True)


def test_a_file_that_may_not_be_read_fails_and_is_not_named(kvaudit, store, monkeypatch):
    (folder, evidence, page), open_ = store, os.open

    def refusing(path, *arguments, **keywords):
        if str(path) == str(page):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        return open_(path, *arguments, **keywords)

    monkeypatch.setattr(os, "open", refusing)
    run = kvaudit("verify", folder, *evidence)
    assert (run.code, run.out, page.name in run.err) == (4, "", False)
    assert "Permission denied" in run.err


def test_a_flipped_byte_in_a_snapshot_is_found_by_verify_alone(kvaudit, verify, tmp_path):
    folder = snapshot(tmp_path / "snapshot")
    shard = folder / "pages-00000.safetensors"
    data = shard.read_bytes()
    shard.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert kvaudit("scan", folder, "--format", "json").json["entries"]["damaged"] == 0
    run, damaged = verify(folder)
    (line,) = (line for line in read_lines(folder / "index.jsonl") if line["page"] == 11)
    assert (run.code, damaged, "damaged-entry" in rules(run)) == (1, [line["key"]], True)


def test_a_short_shard_and_a_leftover_file_in_a_snapshot_are_found(verify, tmp_path):
    folder = snapshot(tmp_path / "snapshot")
    cut(folder / "pages-00001.safetensors", -1)
    (folder / "index.jsonl.tmp").touch()
    run, damaged = verify(folder)
    assert (run.code, len(damaged)) == (1, 12)
    assert "Leftover files, which the manifest does not name: 1." in run.words


def test_what_has_no_pages_cannot_be_verified(kvaudit):
    run = kvaudit("verify", CAPTURES / "vllm-0.30-collision/events.msgpack")
    assert (run.code, "has no pages to verify" in run.err) == (2, True)
