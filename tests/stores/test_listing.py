"""A listing stands for a store that we cannot reach."""

import gzip
import io
import sys
from random import Random

import pytest

from kvaudit.engines.catalog import layouts
from kvaudit.engines.vllm.store import VllmLayout
from kvaudit.stores.listing import read_listing
from tests.captures import CAPTURES, store_and_log
from tests.stores.support import names_in, plan

STORES = sorted(path.parent.name for path in CAPTURES.glob("*/store"))
STORE, *EVIDENCE = store_and_log("vllm-0.30-store")


def find(store, prefix="./"):
    """What `find` prints: folders too."""
    names = sorted(path.relative_to(store).as_posix() for path in store.rglob("*"))
    return "".join(f"{line}\n" for line in (prefix.rstrip("/"), *(prefix + n for n in names)))


def listed(tmp_path, data):
    path = tmp_path / "listing"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return path


@pytest.mark.parametrize("capture", STORES)
def test_a_listing_gives_the_statuses_and_plan_of_its_folder(kvaudit, tmp_path, capture):
    store, *evidence = store_and_log(capture)
    folder, expected = plan(kvaudit, tmp_path, store, *evidence)
    listing, lines = plan(kvaudit, tmp_path, listed(tmp_path, find(store)), *evidence)
    assert expected
    assert (listing.code, lines) == (folder.code, expected)
    for field in ("from", "to", "block_size", "entries", "actions", "findings"):
        assert listing.json[field] == folder.json[field]
    assert "no known format" not in listing.out


@pytest.mark.parametrize("capture", ["vllm-0.30-store", "sglang-0.5.19-file", "lmcache-0.4.3-l2"])
@pytest.mark.parametrize("prefix", ["/mnt/kv cache/", "s3://bucket/a@b/"])
def test_a_prefix_stays_in_the_plan(kvaudit, tmp_path, capture, prefix):
    store, *evidence = store_and_log(capture)
    _, expected = plan(kvaudit, tmp_path, store, *evidence)
    run, lines = plan(kvaudit, tmp_path, listed(tmp_path, find(store, prefix)), *evidence)
    assert {name: line["new_name"] for name, line in lines.items()} == {
        prefix + name: line["new_name"] and prefix + line["new_name"]
        for name, line in expected.items()
    }
    assert "no known format" not in run.out


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode(),
        lambda text: gzip.compress(text.encode()),
        lambda text: "\n\n".join(text.splitlines()[::-1]),
        lambda text: text + text.replace("./", ""),
    ],
    ids=["windows", "gzip", "folders-last", "repeated"],
)
def test_other_ways_to_write_it(kvaudit, tmp_path, encode):
    run, lines = plan(kvaudit, tmp_path, listed(tmp_path, encode(find(STORE))), *EVIDENCE)
    assert lines == plan(kvaudit, tmp_path, STORE, *EVIDENCE)[1]
    assert (run.json["entries"]["total"], "no known format" in run.out) == (33, False)


def test_standard_input(kvaudit, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(find(STORE).encode())))
    run = kvaudit("scan", "-", *EVIDENCE, "--format", "json")
    assert (run.code, run.json["entries"]["total"]) == (1, 33)


def test_stray_lines_are_counted_once(kvaudit, tmp_path):
    listing = listed(tmp_path, find(STORE).encode() + b"notes\nnotes\nnot utf-8 \xff\n")
    assert "left untouched: 2." in kvaudit("scan", listing, *EVIDENCE).words


def test_only_selects_lines(kvaudit, tmp_path):
    listing = listed(tmp_path, find(STORE, "a/") + find(STORE, "b/"))
    run = kvaudit("scan", listing, *EVIDENCE, "--only", "b/demo", "--format", "json")
    assert run.json["entries"]["total"] == 33
    assert f"not audited: {len(names_in(STORE))}." in run.out
    assert kvaudit("scan", listing, *EVIDENCE, "--only", "c/demo").code == 3


def test_it_is_read_only(kvaudit, tmp_path):
    options = "--to", "vllm@0.31", "--trust-log", "--out", tmp_path / "new"
    run = kvaudit("migrate", listed(tmp_path, find(STORE)), *EVIDENCE, *options)
    assert (run.code, (tmp_path / "new").exists()) == (2, False)
    assert "--dry-run --entries" in run.words


@pytest.mark.parametrize("data", [b"", b"secret\nwords\n", bytes(range(128, 256)) * 9])
def test_a_file_that_lists_no_store(kvaudit, tmp_path, data):
    run = kvaudit("scan", listed(tmp_path, data), *EVIDENCE)
    assert (run.code, "secret" in run.err, "--requests" in run.err) == (2, False, False)
    assert "A target is a snapshot" in run.words


def test_a_request_log_is_sent_to_its_option(kvaudit):
    run = kvaudit("scan", EVIDENCE[1])
    assert (run.code, "pass it with --requests" in run.words) == (2, True)


def test_no_object_is_kept_for_a_line(tmp_path):
    count = 30_000
    lines = (f"{number:064x}_m_0_1.bin\nstray-{number}\n" for number in range(count))
    path = listed(tmp_path, "".join(lines))
    read_listing(path, layouts())
    before = sys.getallocatedblocks()
    listing = read_listing(path, layouts())
    assert len(listing.entries) == count
    assert sys.getallocatedblocks() - before < count / 10


@pytest.mark.parametrize("only", [None, "_r1", "abc"])
@pytest.mark.parametrize("shuffled", [False, True])
def test_names_read_many_at_a_time_are_those_read_one_by_one(tmp_path, monkeypatch, only, shuffled):
    random, names = Random(0), []
    for _ in range(1500):
        key = random.randbytes(32).hex()
        folder = f"./m_0123456789ab_r{random.randrange(2)}/{key[:3]}/{key[3:5]}_g0"
        name = f"{folder}/{key}.bin"
        at = random.randrange(2, len(name))
        spoiled = name[:at] + random.choice("0aFg/_") + name[at + 1 :]
        names += [folder, name, *random.choice([[], [], [name], [spoiled]])]
    if shuffled:
        random.shuffle(names)
    (path := tmp_path / "names").write_text("\n".join(names))

    def read():
        listing = read_listing(path, layouts(), only)
        found = map(listing.entries.name_as_given, range(len(listing.entries)))
        return sorted(name.lower() for name in found), sorted(listing.notices)

    together = read()
    monkeypatch.setattr(VllmLayout, "spells_keys_in_hex", False)
    assert together == read()
    assert len(together[0]) > (1400 if only is None else 5)
