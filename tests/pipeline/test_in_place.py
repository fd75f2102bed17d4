"""`--in-place`, `rollback` and `purge`, through the real command."""

import errno
import io
import os
import shutil
import stat
import sys

import pytest

from kvaudit.files import disk
from tests.captures import CAPTURES, MIGRATIONS
from tests.migration import caches
from tests.migration.caches import SALTS, interrupted_in, phases, visible
from tests.migration.folders import contents, fill, refuse, state
from tests.migration.power import picture
from tests.stores.support import copy_of

pytestmark = pytest.mark.usefixtures("no_syncs")

BOTH = pytest.mark.parametrize("make", [caches.migrated_snapshot, caches.migrated_store])
JSON = "--format", "json"


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def replacing(arguments, option, value):
    place = arguments.index(option) + 1
    return *arguments[:place], value, *arguments[place + 1 :]


def evidence_of(command):
    return command[2:4] if "--requests" in command else ()


@pytest.mark.parametrize("capture", MIGRATIONS)
def test_in_place_gives_what_out_gives_and_rolls_back_exactly(
    kvaudit, tmp_path, monkeypatch, capture
):
    store, (_, log) = copy_of(capture, tmp_path)
    command = "migrate", store, "--to", MIGRATIONS[capture]["to"], "--trust-log", "--requests"
    before = state(store)
    kvaudit(*command, log, "--out", tmp_path / "out")
    assert kvaudit(*command, log, "--in-place").code == 0
    assert visible(store) == picture(tmp_path / "out")

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(log.read_bytes())))
    again = kvaudit(*command, "-", "--in-place")
    assert (again.code, phases(store)) == (0, ["done"])
    assert "already did this" in again.words

    run = kvaudit("rollback", store)
    assert (run.code, state(store)) == (0, before)
    assert "poisoned pages included" in run.err


@pytest.mark.parametrize(
    "make",
    [caches.migrated_snapshot, caches.invalidated_snapshot, caches.store_in_new_folders],
)
def test_a_repeat_changes_nothing_and_keeps_the_rollback(kvaudit, cache, make):
    command, before = (*make(cache), "--in-place", *JSON), state(cache)
    first, after = kvaudit(*command), state(cache)
    again = kvaudit(*command)
    assert (first.code, again.code, state(cache)) == (0, 0, after)
    assert again.json | {"notes": []} == first.json | {"notes": []}
    assert (kvaudit("rollback", cache).code, state(cache)) == (0, before)
    assert kvaudit("rollback", cache).code == 2


@pytest.mark.parametrize("capture", ["vllm-0.30-store", "sglang-0.5.19-file"])
@pytest.mark.parametrize("is_emptied", [False, True])
def test_a_repeat_with_a_touched_log_changes_nothing(kvaudit, cache, tmp_path, capture, is_emptied):
    command = *caches.migrated_store(cache, capture), "--in-place"
    for name in contents(cache).keys() if is_emptied else ():
        if any(name in olds for olds in MIGRATIONS[capture]["result"].values()):
            (cache / name).unlink()
    log = shutil.copy(CAPTURES / capture / "requests.jsonl", tmp_path)
    command = replacing(command, "--requests", log)
    assert kvaudit(*command).code == 0
    assert is_emptied != any(name.endswith(".bin") for name in visible(cache))
    after = state(cache)
    os.utime(log, ns=(1, 1))
    assert (kvaudit(*command).code, state(cache)) == (0, after)


def test_the_same_invalidate_acts_on_what_has_come_back(kvaudit, cache):
    command, original = (*caches.salted_store(cache), "--in-place"), contents(cache)
    kvaudit(*command)
    after = visible(cache)
    name = next(name for name in original if SALTS[0] in name)
    fill(cache, {name: original[name]})
    assert kvaudit(*command, *JSON).json["actions"]["invalidate"] == 1
    assert (visible(cache), phases(cache)) == (after, ["done", "done"])


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_the_same_invalidate_acts_on_a_log_that_has_changed(kvaudit, tmp_path, is_interrupted):
    store, (_, original) = copy_of("vllm-0.30-store", tmp_path)
    log, text = tmp_path / "log", original.read_text()
    command = "invalidate", store, "--requests", log, "--adapter", "support"
    log.write_text(text)
    kvaudit(*command, "--out", tmp_path / "out")
    times = log.stat()

    def rewrite(text):  # with its size and its times as they were
        log.write_text(text)
        os.utime(log, ns=(times.st_atime_ns, times.st_mtime_ns))

    rewrite(text.replace('"lora_name": "support"', '"lora_name": "SUPPORT"', 2))
    if is_interrupted:
        with interrupted_in("withdrawing", store):
            kvaudit(*command, "--in-place")
    else:
        assert kvaudit(*command, "--in-place").code == 3
    rewrite(text)
    assert kvaudit(*command, "--in-place").code == 0
    assert (visible(store), phases(store)) == (picture(tmp_path / "out"), ["done", "done"])


def test_a_run_is_finished_even_if_its_log_is_gone(kvaudit, cache, tmp_path):
    command = *caches.migrated_store(cache), "--in-place"
    command = replacing(command, "--requests", shutil.copy(command[3], tmp_path))
    with interrupted_in("placing", cache):
        kvaudit(*command)
    os.unlink(command[3])
    assert "This finished an interrupted run" in kvaudit(*command).err
    assert phases(cache) == ["done"]


def test_runs_stack_and_roll_back_one_at_a_time(kvaudit, cache):
    first, states = caches.invalidated_snapshot(cache), []
    for command in (first, ("migrate", cache, "--to", "trtllm-v2-scope")):
        states.append(picture(cache))
        assert kvaudit(*command, "--in-place").code == 0
    assert "1 earlier run can still be undone" in kvaudit("rollback", cache).out
    assert picture(cache) == states[1]
    kvaudit("rollback", cache)
    assert picture(cache) == states[0]


@BOTH
@pytest.mark.parametrize("phase", ["withdrawing", "placing", "recalling", "restoring"])
def test_half_a_cache_is_refused_and_never_clean(kvaudit, cache, tmp_path, make, phase):
    command = make(cache)
    with interrupted_in(phase, cache):
        if kvaudit(*command, "--in-place").code == 0:
            kvaudit("rollback", cache)
    before, evidence = state(tmp_path), evidence_of(command)
    others = [
        (*command, "--out", tmp_path / "out"),
        (*command, "--in-place", "--dry-run"),
        ("invalidate", cache, *evidence, "--unknown", "--in-place"),
        ("purge", cache),
    ]
    for other in others:
        run = kvaudit(*other)
        assert (run.code, "half-migrated" in run.err) == (2, True), other
    for audit in (
        ("scan",),
        ("verify", "--from", "untagged"),
        ("scan", "--fail-on", "high", *JSON),
    ):
        run = kvaudit(*audit, cache, *evidence)
        assert (run.code in (1, 3), "half-migrated" in run.words) == (True, True), audit
    assert state(tmp_path) == before


def test_half_a_cache_is_noticed_from_above_from_below_and_in_a_listing(kvaudit, tmp_path):
    cache, listing = tmp_path / "above/cache", tmp_path / "listing"
    command = caches.migrated_store(cache)
    with interrupted_in("placing", cache):
        kvaudit(*command, "--in-place")
    listing.write_text("\n".join(picture(cache)))
    for target in (cache.parent, next(cache.glob("*_r0")), listing):
        assert "half-migrated" in kvaudit("scan", target, *evidence_of(command)).words
        removal = kvaudit("invalidate", target, *evidence_of(command), "--unknown", "--in-place")
        assert removal.code == 2


def without_empty_folders(source, target):
    for name in contents(source):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source / name, target / name)


@BOTH
@pytest.mark.parametrize("carry", [shutil.copytree, os.rename, without_empty_folders])
@pytest.mark.parametrize(("phase", "moved"), [("withdrawing", 0), ("placing", 1)])
def test_half_a_cache_can_be_copied_or_moved(kvaudit, cache, tmp_path, make, carry, phase, moved):
    command, other, before = make(cache), tmp_path / "other", contents(cache)
    kvaudit(*command, "--out", tmp_path / "out")
    with interrupted_in(phase, cache, moved):
        kvaudit(*command, "--in-place")
    carry(cache, other)
    run = kvaudit(command[0], other, *command[2:], "--in-place")
    assert (run.code, "another process" in run.words) == (0, False)
    assert {k: v for k, v in contents(other).items() if k[0] != "."} == contents(tmp_path / "out")
    for copy in filter(os.path.exists, (cache, other)):
        assert (kvaudit("rollback", copy).code, contents(copy)) == (0, before)


def test_a_copy_that_split_a_file_with_two_names_is_finished(kvaudit, cache, tmp_path, monkeypatch):
    command, other = caches.migrated_store(cache), tmp_path / "other"
    kvaudit(*command, "--out", tmp_path / "out")
    with monkeypatch.context() as patch:
        patch.setattr(disk, "_libc", object())
        refuse(patch, "unlink", errno.EIO)
        assert kvaudit(*command, "--in-place").code == 4
    shutil.copytree(cache, other)
    assert kvaudit(command[0], other, *command[2:], "--in-place").code == 0
    assert visible(other) == picture(tmp_path / "out")


@BOTH
def test_a_copy_without_times_is_refused(kvaudit, cache, tmp_path, make):
    command, other = make(cache), tmp_path / "other"
    with interrupted_in("placing", cache):
        kvaudit(*command, "--in-place")
    shutil.copytree(cache, other)
    for name in contents(other):
        os.utime(other / name, ns=(1, 1))
    before = state(other)
    for run in kvaudit(command[0], other, *command[2:], "--in-place"), kvaudit("rollback", other):
        assert (run.code, "cp -a" in run.err, state(other)) == (2, True, before)


def test_only_a_purge_says_that_anything_is_gone(kvaudit, cache):
    command, original = (*caches.salted_store(cache), "--in-place"), contents(cache)
    runs = [kvaudit(*command, "--format", f) for f in ("text", "json", "sarif", "junit")]
    runs.append(kvaudit("scan", cache, *evidence_of(command)))
    assert "Quarantined files are still on disk" in runs[0].words
    assert "holds a quarantine" in runs[-1].words
    for word in ("erased", "deleted", "destroyed"):
        assert not any(word in run.words.lower() for run in runs)
    after, run = visible(cache), kvaudit("purge", cache)
    assert f"Erased {len(original) - len(after)} quarantined files" in run.out
    assert "No rollback is possible now" in run.out
    assert picture(cache) == after
    assert kvaudit("rollback", cache).code == 2
    assert kvaudit("purge", cache) == (0, f"{cache} has no quarantine.\n", "")


def test_the_quarantine_is_neither_carried_nor_listed(kvaudit, cache, tmp_path):
    command, listing = caches.salted_store(cache), tmp_path / "listing"
    kvaudit(*command, "--in-place")
    kvaudit(*command, "--out", tmp_path / "out")
    assert picture(tmp_path / "out") == visible(cache)
    reports = []
    for names in (picture(cache), visible(cache)):
        listing.write_text("".join(f"{cache}/{name}\n" for name in names))
        reports.append(kvaudit("scan", listing, *evidence_of(command), *JSON).json)
    assert reports[0] == reports[1]


def test_the_run_is_private_and_no_salt_is_printed(kvaudit, cache, monkeypatch):
    command, umask = (*caches.salted_store(cache), "--in-place"), os.umask(0)
    try:
        with interrupted_in("withdrawing", cache):
            runs = [kvaudit(*command, "--reveal")]
    finally:
        os.umask(umask)
    own = [cache / ".kvaudit", *cache.glob(".kvaudit/*"), *cache.glob(".kvaudit/*/*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in own} == {0o700, 0o600}
    with monkeypatch.context() as patch:
        refuse(patch, "rename", errno.EIO)
        runs += kvaudit(*command), kvaudit("rollback", cache)
    runs += (kvaudit(*command, *JSON), kvaudit("rollback", cache), kvaudit(*command))
    runs.append(kvaudit("purge", cache))
    assert [run.code for run in runs] == [130, 4, 4, 0, 0, 0, 0]
    assert not any(salt in run.out + run.err for run in runs for salt in SALTS)


def test_a_report_that_revealed_salts_is_not_shown_again_without_reveal(kvaudit, tmp_path):
    store, evidence = copy_of("vllm-0.30-store", tmp_path)
    command = "migrate", store, *evidence, "--to", "vllm@0.31", "--trust-log", "--in-place", *JSON
    first, again = kvaudit(*command, "--reveal"), kvaudit(*command)
    assert ("acme" in first.out, "acme" in again.out) == (True, False)
    assert again.json["verdict"] == first.json["verdict"] == "findings"
