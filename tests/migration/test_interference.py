"""An engine that was not stopped, or that has used the cache since."""

import itertools
import os
import shutil
from functools import partial

import pytest

from kvaudit.files.walk import walk
from kvaudit.migration import other_writers as interference
from tests.migration import caches
from tests.migration.caches import interrupted_in, visible
from tests.migration.folders import before_each_write, contents, fill
from tests.migration.power import picture
from tests.migration.trials import apply_plan, plan_of

pytestmark = pytest.mark.usefixtures("no_syncs")

FOREIGN = b"written by the engine"


def add(path):
    path.with_name("added").write_bytes(FOREIGN)


def replace(path):
    path.with_name("fresh").write_bytes(FOREIGN)
    path.with_name("fresh").replace(path)


def rewrite(path):
    path.write_bytes(FOREIGN)


MISCHIEF = {add: "1 added", replace: "1 replaced", rewrite: "1 replaced", os.unlink: "1 evicted"}


class Intruder:
    """Acts before the given one of the writes at which its file is there."""

    def __init__(self, step, mischief, path):
        self._countdown, self._mischief, self._path = step, mischief, path
        self.has_acted = False

    def __call__(self):
        if self._path.exists() and not self.has_acted:
            if not self._countdown:
                self._mischief(self._path)
                self.has_acted = True
            self._countdown -= 1


def disturbed_runs(cache, out, fate, mischief):
    """One for each write up to the run's last look at the cache. Yields what it reported."""
    changes, result = plan_of(caches.migrated_store(cache, each=1))
    name, new_name, _ = next(move for move in changes.moves() if move.stamp and fate(*move[:2]))
    pristine = shutil.copytree(cache, cache.with_name("pristine"), copy_function=os.link)
    original, times = (cache / name).read_bytes(), (cache / name).stat()
    for step in itertools.count():
        intruder, last_look = Intruder(step, mischief, cache / name), []
        with pytest.MonkeyPatch.context() as patch:
            before_each_write(patch, partial(_unless, last_look, intruder))
            patch.setattr(interference, "walk", partial(_noting_walk, last_look))
            said = apply_plan(cache, out, changes, result)
        if not intruder.has_acted:
            assert step > 5
            return
        yield name, new_name, " ".join((*said.notes, *said.doubts))
        for folder in filter(None, (cache, out)):
            shutil.rmtree(folder)
        (pristine / name).write_bytes(original)
        os.utime(pristine / name, ns=(times.st_atime_ns, times.st_mtime_ns))
        shutil.copytree(pristine, cache, copy_function=os.link)


def _unless(is_over, intruder, *_):
    return is_over or intruder()


def _noting_walk(calls, root):
    calls.append(root)
    return walk(root)


FATES = {
    "kept": lambda name, new_name: new_name == name,
    "rekeyed": lambda name, new_name: new_name not in (name, None),
    "invalidated": lambda name, new_name: new_name is None,
}


@pytest.mark.parametrize("mischief", MISCHIEF)
@pytest.mark.parametrize("fate", FATES)
@pytest.mark.parametrize("in_place", [True, False], ids=["in place", "out"])
def test_a_change_at_any_write_is_reported_and_never_rekeyed(cache, in_place, fate, mischief):
    out = None if in_place else cache.with_name("out")
    for name, new_name, said in disturbed_runs(cache, out, FATES[fate], mischief):
        assert f"changed during the run: {MISCHIEF[mischief]}." in said
        result = {path: data for path, (_, data) in visible(out or cache).items()}
        if out:
            assert FOREIGN not in result.values()
        elif new_name != name:
            assert result.get(new_name) != FOREIGN
            assert mischief is os.unlink or FOREIGN in contents(cache).values()


def during(monkeypatch, operation, action, after=0):
    calls = itertools.count(-after)
    before_each_write(
        monkeypatch, lambda name, *_: name == operation and not next(calls) and action()
    )


def test_an_entry_added_during_an_invalidation_makes_it_incomplete(kvaudit, cache, monkeypatch):
    command = caches.salted_store(cache)
    name = f"acme-SEP-tiny-llm@0x01000100@0@{'0' * 64}@{caches.SALTS[0]}.data"
    during(monkeypatch, "rename", lambda: fill(cache, {name: FOREIGN}))
    run = kvaudit(*command, "--in-place")
    assert (run.code, "1 added" in run.words, caches.SALTS[0] in run.words) == (3, True, False)


def test_a_file_added_to_another_store_is_no_concern(kvaudit, cache, monkeypatch):
    command = caches.salted_store(cache)
    during(monkeypatch, "rename", lambda: fill(cache, {"another-model": FOREIGN}))
    run = kvaudit(*command, "--in-place", "--only", "tiny-llm")
    assert (run.code, "another process" in run.words) == (0, False)


def test_a_new_name_that_is_taken_meanwhile_is_not_overwritten(kvaudit, cache, monkeypatch):
    command = caches.migrated_store(cache)
    new_name = next(new for name, new, _ in plan_of(command)[0].moves() if new not in (name, None))
    before = contents(cache)
    during(monkeypatch, "rename", lambda: fill(cache, {new_name: FOREIGN}))
    assert "1 replaced" in kvaudit(*command, "--in-place").words
    kvaudit("rollback", cache)
    assert contents(cache) == before | {new_name: FOREIGN}


@pytest.mark.parametrize("name", ["index.jsonl", "pages-00000.safetensors"])
@pytest.mark.parametrize("where", ["--in-place", "--out"])
def test_a_snapshot_that_changes_is_left_as_its_writer_made_it(
    kvaudit, cache, monkeypatch, name, where
):
    command, before = caches.migrated_snapshot(cache), contents(cache)
    during(
        monkeypatch, "rename" if where == "--in-place" else "mkdir", lambda: replace(cache / name)
    )
    run = kvaudit(*command, where, *[cache.with_name("out")] * (where == "--out"))
    assert (run.code, "changed while in use" in run.err) == (4, True)
    assert (contents(cache), os.listdir(cache.parent)) == (before | {name: FOREIGN}, ["cache"])


def test_a_manifest_is_never_set_over_another_writers_index(kvaudit, cache):
    command, before = (*caches.migrated_snapshot(cache), "--in-place"), picture(cache)
    with interrupted_in("placing", cache, 0):
        kvaudit(*command)
    fill(cache, {"index.jsonl": FOREIGN})
    for run in (kvaudit(*command), kvaudit("rollback", cache)):
        assert (run.code, "Move that file away" in run.err) == (4, True)
        assert "manifest.json" not in visible(cache)
    (cache / "index.jsonl").unlink()
    assert (kvaudit("rollback", cache).code, picture(cache)) == (0, before)


def test_a_snapshot_that_was_rewritten_is_not_rolled_back(kvaudit, cache):
    kvaudit(*caches.migrated_snapshot(cache), "--in-place")
    replace(cache / "index.jsonl")
    before, run = picture(cache), kvaudit("rollback", cache)
    assert (run.code, picture(cache)) == (4, before)
    assert "would mix two snapshots" in run.err


def test_a_rollback_after_an_engine_has_run_overwrites_nothing(kvaudit, cache):
    command, before = caches.migrated_store(cache), contents(cache)
    moves = list(plan_of(command)[0].moves())
    dropped = next(name for name, new, _ in moves if new is None)
    (rewritten, its_name), (evicted, its_other) = [m[:2] for m in moves if m[1] not in (m[0], None)]
    kvaudit(*command, "--in-place")
    fill(cache, {dropped: FOREIGN})
    replace(cache / its_name)
    (cache / its_other).unlink()

    run = kvaudit("rollback", cache)

    expected = before | {dropped: FOREIGN, its_name: FOREIGN}
    del expected[rewritten], expected[evicted]
    assert {name: data for name, data in contents(cache).items() if name[0] != "."} == expected
    assert before[dropped] in contents(cache).values()
    assert "1 added, 1 replaced, 2 evicted" in run.out
    assert "newer files now have their names: 1" in run.out
    assert (kvaudit("purge", cache).code, contents(cache)) == (0, expected)


def test_a_rollback_leaves_a_folder_that_was_made_private(kvaudit, cache):
    kvaudit(*caches.migrated_store(cache), "--in-place")
    folders = cache, next(cache.glob("*_r0"))
    for folder in folders:
        folder.chmod(0o700)
    kvaudit("rollback", cache)
    assert {folder.stat().st_mode & 0o777 for folder in folders} == {0o700}


@pytest.mark.parametrize("place", ["same", "above", "below"])
def test_a_second_kvaudit_is_refused(kvaudit, scratch, monkeypatch, place):
    cache, runs = scratch / "above/cache", []
    command = caches.migrated_store(cache)
    other = {"same": cache, "above": cache.parent, "below": next(cache.glob("*_r0"))}[place]

    def second():
        for where in (("--in-place",), ("--out", scratch / "out"), ("--dry-run", "--in-place")):
            runs.append(kvaudit(command[0], other, *command[2:], *where))
        runs.extend([kvaudit("rollback", other), kvaudit("purge", other)])

    during(monkeypatch, "rename", second, after=2)
    assert kvaudit(*command, "--in-place").code == 0
    expected = [(4, "another kvaudit")] * 5
    if place == "above":  # Readers share the run's lock on that folder. Its phase stops them.
        expected[1:3] = (3, "half-migrated"), (2, "half-migrated")
    for run, (code, words) in zip(runs, expected, strict=True):
        assert (run.code, words in run.err) == (code, True)
