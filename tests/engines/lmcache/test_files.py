"""What LMCache's files hold, what lies beside them, and the secrets in their names."""

import errno
import os
import shutil
import struct

import pytest

from kvaudit.files import disk
from tests.captures import CAPTURES, read_lines, store_and_log
from tests.stores.support import copy_of, cut, having, names_in, plan, vectors, write_store

FS, DISK, L2 = "lmcache-0.5.6-fs-sha256_cbor", "lmcache-0.5.6-disk", "lmcache-0.5.6-l2"
SECRETS = ("tenant-a", "tenant-b", "alice", "region%")
UNFULL = next(
    case
    for case in vectors("lmcache-options")
    if case["scheme"] == "lmcache-0.4.6:algo=sha256,seed=42,unfull=true"
    and len(case["request"]["tokens"]) % case["block_size"]
    and len(case["keys"]) > 2
)


def damaged_after(change, capture, kvaudit, tmp_path):
    store, evidence = copy_of(capture, tmp_path)
    name = min(having("sound", plan(kvaudit, tmp_path, store, *evidence)[1]))
    change(store / name)
    return name, having("damaged", plan(kvaudit, tmp_path, store, *evidence)[1])


@pytest.mark.parametrize("capture", [FS, DISK, L2])
@pytest.mark.parametrize("length", [0, 10, 28, 284, -20, -1])
def test_a_cut_file_of_a_full_chunk_is_damaged(kvaudit, tmp_path, capture, length):
    name, damaged = damaged_after(lambda path: cut(path, length), capture, kvaudit, tmp_path)
    assert damaged == {name}


@pytest.mark.parametrize(
    "edit",
    [
        lambda data: data + bytes(20),
        lambda data: struct.pack("<i", 1024) + data[4:],
        lambda data: bytes(len(data)),
    ],
)
def test_a_file_that_its_header_does_not_describe_is_damaged(kvaudit, tmp_path, edit):
    def change(path):
        path.write_bytes(edit(path.read_bytes()))

    name, damaged = damaged_after(change, FS, kvaudit, tmp_path)
    assert damaged == {name}


def test_headers_show_a_cut_that_most_files_have(kvaudit, tmp_path):
    store, evidence = copy_of(FS, tmp_path)
    *most, _ = sorted(names_in(store), key=lambda name: "%" not in name)
    for name in most:
        cut(store / name, 256)
    assert having("damaged", plan(kvaudit, tmp_path, store, *evidence)[1]) == set(most)


@pytest.mark.parametrize(
    ("extension", "groups"), [("pt", 0), ("data", 0), ("data", 1), ("data", 3)]
)
def test_a_partial_last_chunk_is_sound(kvaudit, tmp_path, extension, groups):
    tokens, size, files = len(UNFULL["request"]["tokens"]), UNFULL["block_size"], {}
    for number, key in enumerate(UNFULL["keys"]):
        count = min(size, tokens - number * size)
        header = struct.pack("<2i", 16 * count, 1) + struct.pack("<5i", 3, 2, 1, count, 4) * groups
        name = f"m@1@0@{int(key, 16):x}@bfloat16.{extension}"
        files[name] = header * bool(groups) + bytes(16 * count)
    store, evidence = write_store(tmp_path, files, [UNFULL["request"]])
    options = "--from", UNFULL["scheme"], "--block-size", size
    assert having("sound", plan(kvaudit, tmp_path, store, *evidence, *options)[1]) == files.keys()


def tenants_store(kvaudit, tmp_path):
    """An L2 store that scans clean."""
    store, _, log = store_and_log(L2)
    _, evidence = write_store(tmp_path, {}, [r for r in read_lines(log) if not r["lora_name"]])
    options = "--to", "lmcache-mp@0.5.6", "--min-coverage", "0", "--trust-log"
    kvaudit("migrate", store, *evidence, *options, "--out", tmp_path / "clean")
    assert kvaudit("scan", tmp_path / "clean", *evidence).code == 0
    return tmp_path / "clean", evidence


@pytest.mark.parametrize("other", [FS, "sglang-0.5.19-file", "vllm-0.30-store"])
def test_one_name_of_another_layout_makes_a_scan_inconclusive(kvaudit, tmp_path, other):
    store, evidence = tenants_store(kvaudit, tmp_path)
    name = max(names_in(CAPTURES / other / "store"), key=len)
    (store / name).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(CAPTURES / other / "store" / name, store / name)

    run = kvaudit("scan", store, *evidence)
    assert run.code == 3
    assert "which are not audited: 1." in run.words
    assert "--only" in run.words
    options = "--to", "lmcache-mp@0.5.6", "--trust-log", "--out", tmp_path / "new"
    assert kvaudit("migrate", store, *evidence, *options).code == 3
    assert kvaudit("migrate", store, *evidence, *options, "--only", "@0x").code == 0
    assert names_in(tmp_path / "new") == names_in(store)


def test_stray_names_are_counted_and_are_a_doubt_once_they_are_most(kvaudit, tmp_path):
    store, evidence = tenants_store(kvaudit, tmp_path)
    entries = len(names_in(store))
    for number in range(entries):
        (store / f"tenant-a-{number}.bak").touch()
    run = kvaudit("scan", store, *evidence)
    assert (run.code, f"left untouched: {entries}." in run.words) == (0, True)
    (store / "tenant-a.bak").touch()
    run = kvaudit("scan", store, *evidence)
    assert (run.code, "--only" in run.words, "tenant-a" in run.words) == (3, True, False)


def assert_discreet(run):
    assert run.words
    assert not [secret for secret in SECRETS if secret in run.out + run.err]


@pytest.mark.parametrize("capture", [FS, DISK, L2])
@pytest.mark.parametrize("form", ["text", "json", "sarif", "junit", "html"])
def test_no_report_holds_a_salt_or_a_tag(kvaudit, tmp_path, capture, form):
    store, evidence = copy_of(capture, tmp_path)
    secret = [name for name in sorted(names_in(store)) if any(s in name for s in SECRETS)]
    cut(store / secret[0], 5)
    (store / secret[1]).rename(store / f"{secret[1]}.tmp")
    (store / secret[2]).rename(store / f"{secret[2]}.bak")
    (store / "m@0x01000100@0@0123456789abcdef@tenant-b.data").write_bytes(b"x")
    (store / "m@1@0@1f@half@user%alice.data").write_bytes(b"x")
    listing = tmp_path / "listing.txt"
    listing.write_text("\n".join(names_in(store)))
    for target in (store, listing):
        assert_discreet(kvaudit("scan", target, *evidence, "--format", form))
        assert_discreet(kvaudit("scan", target, "--format", form))


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC, errno.ENAMETOOLONG, errno.EEXIST])
def test_a_failed_migration_names_no_file(kvaudit, tmp_path, monkeypatch, code):
    link = disk.link

    def failing(source, target):
        if "tenant" in source:
            raise OSError(code, os.strerror(code), source, None, target)
        link(source, target)

    monkeypatch.setattr(disk, "link", failing)
    options = "--to", "lmcache-mp@0.5.6", "--trust-log", "--out", tmp_path / "new"
    run = kvaudit("migrate", *store_and_log(L2), *options)
    assert (run.code, list(tmp_path.iterdir())) == (4, [])
    assert_discreet(run)


def test_an_unreadable_header_names_no_file(kvaudit, tmp_path, monkeypatch):
    store, evidence = copy_of(FS, tmp_path)
    cut(store / next(name for name in names_in(store) if "alice" in name), 100)
    real = os.open

    def failing(path, *arguments, **options):
        if "alice" in str(path):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
        return real(path, *arguments, **options)

    monkeypatch.setattr(os, "open", failing)
    run = kvaudit("scan", store, *evidence)
    assert (run.code, "Permission denied" in run.err) == (4, True)
    assert_discreet(run)
