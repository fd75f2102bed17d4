"""A receipt claims no more than happened."""

import json
import os
import tarfile

import pytest

import kvaudit as api
from kvaudit.core.errors import OperationFailed
from kvaudit.pipeline import receipts
from kvaudit.stores.snapshot import Snapshot
from tests.captures import FIXTURES, read_lines
from tests.engines.lmcache.test_gds_store import PAGE, gds_store
from tests.migration import caches
from tests.stores.support import copy_of, names_in

pytestmark = pytest.mark.usefixtures("no_syncs")


@pytest.fixture
def receipt_of(kvaudit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        (tmp_path / "receipt.json").write_text("")  # as `mktemp` leaves it
        done = kvaudit(*arguments, "--receipt", "receipt.json")
        assert done.code == code, done.words
        return json.loads((tmp_path / "receipt.json").read_text())

    return run


@pytest.fixture
def store(tmp_path):
    return copy_of("vllm-0.30-store", tmp_path)[0]


@pytest.fixture
def command(store, tmp_path):
    log = tmp_path / "log.jsonl"
    log.write_bytes((FIXTURES / "captures/vllm-0.30-store/requests.jsonl").read_bytes())
    return "invalidate", store, "--requests", log, "--adapter", "acme"


def pages(store):
    return len(list(store.rglob("*.bin")))


def figures(receipt):
    return receipt["entries"], receipt["bytes"], receipt["erased"], receipt["kept_in"]


def test_receipts_equal_the_samples(receipt_of, command, store, tmp_path):
    (tmp_path / "salts").write_text("tenant-red\n")
    made = {
        "invalidate": receipt_of(
            command[0], "store", *command[2:], "--salt-file", "salts", "--in-place"
        ),
        "purge": receipt_of("purge", "store"),
    }
    for name, receipt in made.items():
        sample = json.loads((FIXTURES / f"receipts/version-1-{name}.json").read_text())
        assert receipt == sample | {"time": receipt["time"]}
        assert receipt["entries"] == 33 - pages(store) == receipt["bytes"] / 4096
        assert "tenant-red" not in str(receipt)


def test_a_page_that_another_folder_links_to_is_not_erased(receipt_of, command, store):
    receipt_of(command[0], store, *command[2:4], "--adapter", "sql", "--out", "other")
    gone = receipt_of(*command, "--in-place")["entries"]
    assert figures(receipt_of("purge", store)) == (gone, gone * 4096, False, "links")


def test_a_purged_symbolic_link_is_not_erased(receipt_of, command, store, tmp_path):
    for page in list(store.rglob("*.bin")):
        page.symlink_to(page.rename(tmp_path / page.name))
    gone = receipt_of(*command, "--in-place")["entries"]
    assert figures(receipt_of("purge", store)) == (gone, 0, False, "links")


def test_a_new_folder_leaves_the_pages_in_the_source(receipt_of, command, tmp_path):
    receipt = receipt_of(*command, "--out", "new")
    gone = 33 - pages(tmp_path / "new")
    assert figures(receipt) == (gone, gone * 4096, False, "source")


@pytest.mark.parametrize("log_changes", [False, True])
def test_a_repeated_run_removes_nothing(receipt_of, command, store, log_changes):
    first = receipt_of(*command, "--in-place")
    if log_changes:
        os.utime(command[3])
    again = receipt_of(*command, "--in-place")
    assert figures(again) == (0, 0, False, "quarantine")
    assert again["earlier"] == {"entries": first["entries"], "bytes": first["bytes"]}
    assert figures(receipt_of("purge", store)) == (first["entries"], first["bytes"], True, None)
    assert figures(receipt_of("purge", store)) == (0, 0, False, None)


@pytest.mark.parametrize("log_changes", [False, True])
def test_a_resumed_run_counts_the_whole_run(kvaudit, receipt_of, command, store, log_changes):
    prompts = store.with_name("prompts")
    prompts.write_text(json.dumps(read_lines(command[3])[0]))
    command = *command, "--prompts", prompts, "--in-place"
    with caches.interrupted_in("withdrawing", store):
        kvaudit(*command, "--receipt", "receipt.json")
    assert not os.path.exists("receipt.json")
    if log_changes:
        os.utime(command[3])
    receipt = receipt_of(*command)
    assert (receipt["entries"], receipt["selector"]["prompts"]) == (33 - pages(store), 1)


def test_a_page_that_the_engine_evicted_meanwhile_is_not_claimed(
    kvaudit, receipt_of, command, store
):
    with caches.interrupted_in("withdrawing", store, after=3):
        kvaudit(*command, "--in-place")
    moved = 33 - pages(store)
    for page in list(store.rglob("*.bin")):
        page.unlink()
    assert receipt_of(*command, "--in-place")["entries"] == moved


def test_entries_that_nothing_attributes_are_admitted(receipt_of, command):
    lines = command[3].read_text().splitlines(keepends=True)
    command[3].write_text("".join(lines[:7] + lines[8:]))
    receipt = receipt_of(*command, "--in-place", code=3)
    assert (receipt["unknown"], receipt["complete"]) == (3, False)


def test_metadata_and_temporary_files_are_not_entries(receipt_of, tmp_path):
    store, log = gds_store(tmp_path)
    before = names_in(store)
    (store / f"{min(before).replace('%400%40', '%409%40')}.tmp0123abcd").write_bytes(PAGE)
    adapter = next(filter(None, (each.get("lora_name") for each in read_lines(log[1]))))
    first = receipt_of("invalidate", store, *log, "--adapter", adapter, "--in-place")
    second = receipt_of("purge", store)
    gone = len(before - names_in(store)) // 2
    assert figures(first)[:2] == figures(second)[:2] == (gone, gone * len(PAGE))
    assert gone


def test_a_snapshot_counts_pages_and_not_shards(receipt_of, tmp_path):
    command = caches.invalidated_snapshot(tmp_path / "snapshot")
    before = len(read_lines(command[1] / "index.jsonl"))
    size = len(Snapshot.open(command[1]).read_row(0))
    first, second = receipt_of(*command, "--in-place"), receipt_of("purge", command[1])
    gone = before - len(read_lines(command[1] / "index.jsonl"))
    assert figures(first)[:2] == figures(second)[:2] == (gone, gone * size)
    assert gone


def test_a_purge_after_the_released_version_or_without_a_journal(receipt_of, tmp_path):
    with tarfile.open(FIXTURES / "journals/version-1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="fully_trusted")
    assert receipt_of("purge", "store/finished")["entries"] == 2
    next(tmp_path.glob("snapshot/finished/.kvaudit/*/journal")).unlink()
    receipt = receipt_of("purge", "snapshot/finished")
    assert (receipt["entries"], receipt["files"] > 0) == (0, True)


@pytest.mark.parametrize(
    "receipt", ["no/folder", ".", "store/inside", "/dev/full", "/proc/receipt", "x" * 300]
)
def test_nothing_changes_if_the_receipt_cannot_be_written(
    kvaudit, receipt_of, command, store, receipt
):
    assert (kvaudit(*command, "--in-place", "--receipt", receipt).code, pages(store)) == (2, 33)
    receipt_of(*command, "--in-place")
    before = names_in(store)
    assert (kvaudit("purge", store, "--receipt", receipt).code, names_in(store)) == (2, before)


@pytest.mark.parametrize(
    "other", ["--dry-run", "--in-place -o r", "--out r", "--out o --entries r"]
)
def test_a_receipt_needs_a_real_run_and_a_path_of_its_own(kvaudit, receipt_of, command, other):
    assert kvaudit(*command, *other.split(), "--receipt", "r").code == 2
    assert not os.path.exists("r")


def test_a_receipt_that_fails_late_is_in_the_error(command, store, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OperationFailed("disk full")

    monkeypatch.setattr(receipts, "write_output", fail)
    with pytest.raises(OperationFailed, match=r"finished.*kept_in"):
        api.invalidate(
            store, requests=command[3], adapters="acme", in_place=True, receipt=tmp_path / "r"
        )


def test_an_earlier_receipt_is_not_replaced(kvaudit, receipt_of, command, store, tmp_path):
    first, before = receipt_of(*command, "--in-place"), names_in(store)
    for again in (*command, "--in-place"), ("purge", store):
        run = kvaudit(*again, "--receipt", "receipt.json")
        assert (run.code, "already exists" in run.words, names_in(store)) == (2, True, before)
    assert json.loads((tmp_path / "receipt.json").read_text()) == first
