"""One planned change to a small cache, on a disk that can fail, and what must hold throughout."""

import re
from contextlib import suppress

import pytest

from kvaudit.api import purge, rollback
from kvaudit.cli import main
from kvaudit.core.errors import InputError
from kvaudit.migration.appliers import DryRun
from kvaudit.pipeline.apply import apply_changes, open_applier
from kvaudit.pipeline.options import WriteOptions
from tests.migration import caches
from tests.migration.folders import changes_to, fill
from tests.migration.power import Machine, Moment, picture

MIDWAY = re.compile(r"cache/\.kvaudit/\d+\.(withdrawing|placing|recalling|restoring)")
TANGLE = {"a": "b", "b": "dropped", "dropped": None, "x/c": "x/d", "x/d": "x/c", "kept": "kept"}
"""A chain that ends at an invalidated name, and a cycle."""


def plan_of(arguments):
    """What the real command hands over to be written. Each trial then needs no audit."""
    plans = []
    with pytest.MonkeyPatch.context() as patch, suppress(SystemExit):
        patch.setattr(DryRun, "apply", lambda _, *plan: plans.append(plan) or plan[1])
        main([*map(str, arguments), "--dry-run"])
    return plans[0]


def apply_plan(cache, out, changes, result):
    """In place, unless `out` is given."""
    with open_applier(WriteOptions(cache, out=out, in_place=not out), "the command") as applier:
        return applier.resume() or apply_changes(applier, changes, result)


def tangle(path):
    """No two real schemes are known to swap names, so this plan is made by hand."""
    _, result = plan_of(caches.migrated_store(path.parents[1] / "other"))
    return changes_to(fill(path, {name: name[-1].encode() for name in TANGLE}), TANGLE), result


PLANS = {
    make.__name__: lambda path, make=make: plan_of(make(path))
    for make in (
        caches.migrated_snapshot,
        caches.invalidated_snapshot,
        caches.store_in_new_folders,
        caches.connector,
    )
} | {"tangle": tangle}


def below(folder, whole):
    """What an engine can reach."""
    inside = re.compile(rf"{folder}(?:$|/(?!\.kvaudit(/|$)))")
    return {path[len(folder) :]: value for path, value in whole.items() if inside.match(path)}


def files(seen):
    return {(name, content) for name, (_, content) in seen.items() if content is not None}


def gist(whole):
    """A journal holds times and inodes, so two of one run differ. A whole one is as any other."""
    return frozenset(
        (path, mode, b'{"end"' in content if path.endswith("/journal") else content)
        for path, (mode, content) in whole.items()
    )


class Trial:
    def __init__(self, plan, folder, *, in_place):
        self.top, self.in_place = folder / "top", in_place
        self.cache = self.top / "cache"
        self.top.mkdir()
        (folder / "vault").mkdir()
        self.changes, self._result = plan(self.cache)
        self.machine = Machine(self.top, folder / "vault")
        self.start = self.machine.now
        self.before = below("cache", self.start.picture)
        moves = [(f"/{name}", new and f"/{new}") for name, new, _ in self.changes.moves()]
        planned = {(new, self.before[name][1]) for name, new in moves if new}
        planned |= {(f"/{f.name}", b"".join(f.chunks())) for f in self.changes.new_files}
        self._condemned = {(name, self.before[name][1]) for name, new in moves if not new}

        self.moments = self.attempt(self.run, self.start)
        self.end = self.machine.now
        self.after = below("cache" if in_place else "new/out", self.end.picture)
        assert files(self.after) == planned
        assert planned
        assert self._condemned
        folders = {name for name, (_, content) in self.after.items() if content is None}
        assert all(any(name.startswith(f"{folder}/") for name, _ in planned) for folder in folders)

    def run(self):
        out = None if self.in_place else self.top / "new/out"
        if self.in_place or not out.exists():
            result = apply_plan(self.cache, out, self.changes, self._result)
            assert not result.doubts
            assert not any("another process" in note for note in result.notes)

    def roll_back(self):
        try:
            assert rollback(self.cache).notes == ()
        except InputError as error:
            if "no in-place run" not in str(error):
                raise

    def purge(self):
        purge(self.cache)

    def attempt(self, action, moment, fault=None):
        """Every moment of the action, the last included."""
        self.machine.restore(moment)
        with self.machine.running(fault):
            action()
        return [*self.machine.moments, self.machine.now]

    def recovers(self, action, moment):
        """Asserts that the action gives its usual result, durably. Returns its moments."""
        moments = self.attempt(action, moment)
        real, durable = picture(self.top), Moment(moments[-1].durable).picture
        assert real == moments[-1].picture
        if action == self.run:
            assert gist(real) == gist(self.end.picture)
            assert gist(durable) == gist(real) or len(moments) == 1
        else:
            expected = self.before if action == self.roll_back else self.after
            assert below("cache", real) == below("cache", durable) == expected
            assert "cache/.kvaudit" not in real
            assert not any(path.startswith("cache/.kvaudit/") for path in durable)
        return moments

    def check(self, whole, *, may_lose=False):
        """What holds at every moment."""
        seen = below("cache", whole)
        if not self.in_place:
            assert seen == self.before
            assert below("new/out", whole) in ({}, self.after)
            return
        old, new, now = files(self.before), files(self.after), files(seen)
        assert now <= old | new, "a page has a name that is neither its old nor its planned one"
        assert not (now - old and now & self._condemned), "a rename came before an invalidation"
        if "/manifest.json" in seen or not any(map(MIDWAY.fullmatch, whole)):
            assert seen in (self.before, self.after), "half a cache passes for a whole one"
        if not may_lose:
            assert {content for _, content in old} <= {content for _, content in files(whole)}
