"""Cuts a small run, or its rollback, at every request. An engine may then write or evict."""

import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path
from random import Random
from tempfile import mkdtemp

import pytest

import kvaudit as api
from kvaudit.core.changes import Changes, Move
from kvaudit.engines.lmcache.remote_store import RemoteLayout
from kvaudit.migration.journal_header import RunFingerprint, RunSettings
from kvaudit.migration.remote.commands import InServer, lock_store
from kvaudit.migration.remote.journal import open_server
from tests.captures import FIXTURES, store_and_log
from tests.remote.captures import L2, PAIRS, on

PLAN = {
    "kept": "kept",
    "plain": "renamed",
    "left": "right",
    "right": "left",
    "first": "second",
    "second": "poisoned",
    "poisoned": None,
    "old-kv_bytes": "new-kv_bytes",
    "old-metadata": "new-metadata",
    "bad-kv_bytes": None,
    "bad-metadata": None,
}
HEADER = b"all headers are alike"
BEFORE = {name: HEADER if name.endswith("metadata") else name.encode() for name in PLAN}
AFTER = {new: BEFORE[old] for old, new in PLAN.items() if new}
BODIES = sorted(name for name in {*BEFORE, *AFTER} if not name.endswith("metadata"))


@pytest.fixture(scope="module")
def report():
    store, _, log = store_and_log("vllm-0.30-store")
    return api.scan(store, requests=log)


class Trial:
    """One run on a server, and what an engine does between its commands."""

    def __init__(self, store, report):
        self.store, self._report, self._journal = store, report, Path(mkdtemp(dir="."))
        self.written, self.evicted = {}, []
        store.wipe()
        store.load(BEFORE)

    def migrate(self):
        url, moves = self.store.url, [Move(*move) for move in PLAN.items()]
        server, folder = open_server(url, self._journal, None)
        same = {"fingerprint": RunFingerprint("migrate", RunSettings(), []), "is_entry": bool}
        with lock_store(folder, url, exclusive=True):
            applier = InServer(root=folder, label=url, server=server, **same)
            if applier.resume() is None:
                changes = Changes(Path(), lambda: moves, body_of=RemoteLayout().body_of)
                applier.apply(changes, self._report)

    def rollback(self):
        with suppress(api.InputError):  # the cut came before there was a journal
            api.rollback(self.store.url, journal=self._journal)

    def is_midway(self):
        return any(self._journal.glob("*/.kvaudit/*ing"))

    def is_cut(self, command, requests):
        with self.store.cutter.after(requests), suppress(api.OperationFailed):
            command()
        return self.store.cutter.reached.is_set()

    def meddle(self, random):
        """Evicts one object, and stores a page under a vacant name as an engine would."""
        objects = self.store.dump()
        victim = random.choice(sorted(objects, key=lambda name: (objects[name], name[0] == ".")))
        self.evicted.append(objects.pop(victim))
        self.store.delete([victim])
        name = random.choice([name for name in BODIES if name not in objects])
        self.written[b"the engine's page"] = name
        pair = {name.replace("kv_bytes", "metadata"): HEADER} if name.endswith("kv_bytes") else {}
        self.store.load(pair | {name: b"the engine's page"})

    def check(self):
        """No page is lost, and each is under a name of its own."""
        objects = self.store.dump()
        assert {*BEFORE.values(), *self.written} - {*self.evicted} <= {*objects.values()}
        live = {name: data for name, data in objects.items() if not name.startswith(".kvaudit/")}
        for name, data in live.items():
            if data in self.written:
                assert name == self.written[data]
            elif data != HEADER:
                assert name in (data.decode(), PLAN[data.decode()])
            elif not self.evicted:
                assert name.replace("metadata", "kv_bytes") in live
        return live, objects


def sweep(store, report, cut, then, *, meddles, step):
    for requests in count(0, step):
        trial = Trial(store, report)
        if cut == "rollback":
            trial.migrate()
        if not trial.is_cut(getattr(trial, cut), requests):
            break
        trial.check()
        # Without a journal, a run would begin with a new audit.
        if meddles and trial.is_midway():
            trial.meddle(Random(requests))
        if then == "migrate":
            trial.migrate()
            live, _ = trial.check()
            assert trial.evicted or live == AFTER
            assert b"poisoned" not in live.values()
        trial.rollback()
        live, objects = trial.check()
        assert trial.evicted or objects == BEFORE
        assert all(name == data.decode() for name, data in live.items() if data.decode() in PLAN)
    assert requests > 20


ORDERS = pytest.mark.parametrize(
    ("cut", "then"), [(a, b) for a in ("migrate", "rollback") for b in ("migrate", "rollback")]
)


@ORDERS
@pytest.mark.parametrize("meddles", [False, True])
def test_every_request_to_redis(store, report, cut, then, meddles):
    sweep(store, report, cut, then, meddles=meddles, step=1)


@pytest.mark.slow
@on("cluster")
@ORDERS
def test_every_request_to_a_cluster(store, report, cut, then):
    sweep(store, report, cut, then, meddles=False, step=1)
    sweep(store, report, cut, then, meddles=True, step=3)


@on("s3")
@pytest.mark.parametrize(
    ("cut", "then", "meddles", "step"),
    [
        ("migrate", "migrate", False, 1),
        ("migrate", "rollback", False, 1),
        ("migrate", "migrate", True, 3),
        ("rollback", "rollback", False, 3),
    ],
)
def test_requests_to_s3(store, report, cut, then, meddles, step):
    sweep(store, report, cut, then, meddles=meddles, step=step)


@on("mooncake")
@pytest.mark.parametrize("then", ["migrate", "rollback"])
def test_requests_to_mooncake(store, report, then):
    sweep(store, report, "migrate", then, meddles=False, step=5)


@on("redis", "mooncake")
def test_a_header_does_not_join_an_engines_page(store, report):
    """An engine writes the new pair between the audit and the run."""
    trial, theirs = Trial(store, report), {"new-kv_bytes": b"theirs", "new-metadata": HEADER}
    store.load(theirs)
    trial.migrate()
    assert store.live() == AFTER | theirs
    trial.rollback()
    assert store.dump() == BEFORE | theirs


@on("redis", "mooncake")
def test_a_copy_that_left_both_names_is_finished(store, report):
    trial = Trial(store, report)
    store.load({"renamed": BEFORE["plain"]})
    trial.migrate()
    assert store.live() == AFTER
    trial.rollback()
    assert store.dump() == BEFORE


def test_the_stored_journal_of_version_1_still_works(kvaudit, store):
    """It is put back in the phase before its first rename."""
    _, folder = open_server(L2.into(store), None, None)
    run = folder / ".kvaudit/0001.withdrawing"
    run.mkdir(parents=True)
    (run / "journal").write_bytes((FIXTURES / "journals/remote-version-1.jsonl").read_bytes())
    assert "finished an interrupted run" in kvaudit("migrate", store.url, *L2.migration).words
    assert store.live() == L2.migrated
    assert kvaudit("rollback", store.url).code == 0
    assert store.dump() == L2.objects


def cut_while(phase, kvaudit, store, capture, objects):
    for requests in count(100, 20):
        shutil.rmtree("kvaudit", ignore_errors=True)
        store.wipe()
        store.load(objects)
        with store.cutter.after(requests):
            assert kvaudit("migrate", store.url, *capture.migration).code == 4
        if any(Path().glob(f"kvaudit/*/.kvaudit/*.{phase}")):
            return


@pytest.mark.parametrize("capture", [PAIRS, L2])
def test_a_rerun_finishes_on_a_server_that_came_back_from_a_snapshot(kvaudit, store, capture):
    cut_while("placing", kvaudit, store, capture, capture.objects)
    store.wipe()
    url = capture.into(store)
    run = kvaudit("migrate", url, *capture.migration)
    assert (run.code, "another process" in run.words, store.live()) == (0, False, capture.migrated)
    assert kvaudit("rollback", url).code == 0
    assert store.dump() == capture.objects


def test_pages_that_end_in_padding_are_told_apart(kvaudit, store):
    """Another tenant's page takes an old name between the cut and the rerun."""
    padded = {name: data + bytes(64) for name, data in L2.objects.items()}
    cut_while("withdrawing", kvaudit, store, L2, padded)
    name = next(name for name in L2.new_names if store.get(name))
    store.load({name: b"theirs" + bytes(64)})
    assert "1 added" in kvaudit("migrate", store.url, *L2.migration).words
    assert (store.get(name), store.get(L2.new_names[name])) == (b"theirs" + bytes(64), None)
