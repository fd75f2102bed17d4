"""However the hashing is spread or cut short, the result is the same."""

import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from random import Random

import numpy as np
import pytest

import kvaudit
from kvaudit.api import migrate
from kvaudit.core.hasher import Hasher
from kvaudit.core.progress import LISTENER
from kvaudit.engines.catalog import ENGINES, candidates
from kvaudit.evidence.requests import RequestLog, log
from kvaudit.pipeline import workers
from tests.audit.caches import audit, write_lines
from tests.captures import MIGRATIONS, store_and_log

STORE, _, LOG = store_and_log("vllm-0.30-store")


@pytest.fixture
def many_batches(monkeypatch):
    monkeypatch.setattr("kvaudit.files.records._HEAD_BYTES", 256)
    monkeypatch.setattr(log, "_BATCH_BYTES", 1)
    monkeypatch.setattr("kvaudit.files.text.CHUNK_BYTES", 256)
    monkeypatch.setattr(workers, "WORTH_A_POOL", 1)


@pytest.fixture
def in_one_process():
    found = audit(STORE, requests=LOG, jobs=1)
    assert found.result.entries == MIGRATIONS["vllm-0.30-store"]["entries"] | {"damaged": 0}
    return found


@pytest.mark.parametrize("in_threads", [True, False])
def test_workers_give_the_same_result(in_one_process, many_batches, monkeypatch, in_threads):
    monkeypatch.setattr(RequestLog, "has_long_prompts", lambda _: in_threads)
    assert len(list(RequestLog([LOG]).batches())) > 5
    assert audit(STORE, requests=LOG, jobs=2) == in_one_process


def test_any_executor_gives_the_same_result_and_stays_open(in_one_process, many_batches):
    with ThreadPoolExecutor(3) as threads:
        assert audit(STORE, requests=LOG, executor=threads) == in_one_process
        assert threads.submit(int, "7").result() == 7


def test_a_dask_cluster_gives_the_same_result(in_one_process, many_batches):
    distributed = pytest.importorskip("distributed")
    on_loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=2, **on_loopback) as cluster:
        found = audit(STORE, requests=LOG, scheduler=cluster.scheduler_address)
        assert cluster.scheduler.n_tasks > 5
    assert found == in_one_process


def test_a_missing_extra_is_named(kvaudit, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    run = kvaudit("scan", STORE, "--requests", LOG, "--scheduler", "tcp://127.0.0.1:1")
    assert (run.code, "`dask` extra" in run.err) == (2, True)


def test_the_first_bad_line_is_the_one_reported(kvaudit, tmp_path, many_batches):
    lines = LOG.read_text().splitlines()
    lines[3] = lines[9] = '{"tokens": [-1], "salt": "hunter2"}'
    (bad := tmp_path / "bad.jsonl").write_text("\n".join(lines))
    stated = "--from", "vllm@0.30", "--block-size", 16
    run = kvaudit("scan", STORE, "--requests", bad, *stated, "--jobs", 2)
    assert (run.code, "bad.jsonl:4:" in run.err, "hunter2" in run.err) == (2, True, False)


def test_a_worker_that_dies_is_a_failure(many_batches):
    with workers.Workers(2, None, None) as pool:
        pool.expect(1, frees_gil=False)
        with pytest.raises(kvaudit.OperationFailed, match="lower --jobs"):
            list(pool.map(os._exit, [1]))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_repeated_prefix_has_the_keys_that_it_would_have_alone(engine):
    random, tokens = Random(0), list(range(1, 90))
    adapter = {
        "lora_id": "a" * 32 if engine == "sglang" else 7,
        "lora_name": "x",
        "lora_path": "/x",
    }
    requests = [
        kvaudit.Request.of({"tokens": tokens[: random.randrange(90)] + [0] * tail, **scope})
        for scope in ({}, adapter | {"salt": "s"})
        for tail in (0, 9, 0, 3, 0, 40)
    ]
    schemes = candidates(engine)
    hasher = Hasher(schemes, 4)
    together, alone = hasher(requests), [hasher([request]) for request in requests]
    for column in range(len(schemes)):
        assert np.array_equal(
            together.fingerprints[column], np.vstack([a.fingerprints[column] for a in alone])
        )


@pytest.mark.parametrize(
    "tokens", [[0, 2**32 - 1], [1, 2**32], [1, 2**64 - 1], [], [5, {"digest": "ab" * 32}]]
)
@pytest.mark.parametrize("indent", [None, 1])
def test_a_long_line_is_read_like_a_short_one(tmp_path, tokens, indent):
    record = {"input_ids": tokens, "output_tokens": [3, {"digest": "cd" * 32}], "salt": "s"}
    lines = (json.dumps(record | {"x": "y" * pad}, indent=indent) for pad in (0, 5000))
    (path := tmp_path / "log").write_text("\n".join(line.replace("\n", "") for line in lines))
    expected = kvaudit.Request.of(record | {"tokens": tokens})
    for request in RequestLog([path]).requests():
        assert (request.tokens.tolist(), request.digests) == (
            expected.tokens.tolist(),
            expected.digests,
        )
        assert (request.scope, request.output_length) == (expected.scope, 2)


@pytest.mark.parametrize("token", [-1, 1.5, 2**64, 2**64 + 5, 10**30, True, None, "7", [1]])
def test_a_long_line_is_refused_like_a_short_one(tmp_path, token):
    path = write_lines(tmp_path / "log", [{"tokens": [*range(2000), token]}])
    with pytest.raises(kvaudit.InputError, match="log:1: "):
        list(RequestLog([path]).requests())


@pytest.mark.parametrize(("where", "title"), [("out", "Carrying"), ("in_place", "Placing")])
def test_a_migration_reports_its_progress_to_the_end(tmp_path, where, title):
    stages = []

    @contextmanager
    def listen(stage):
        amounts = []
        yield amounts.append
        stages.append((stage, sum(amounts)))

    store = shutil.copytree(STORE, tmp_path / "store")
    options = {"to_scheme": "vllm@0.31", "trust_log": True, where: tmp_path / "out"}
    context = copy_context()
    context.run(LISTENER.set, listen)
    context.run(migrate, store, requests=LOG, **options)
    assert (title, 34) in [(stage.title, done) for stage, done in stages]
    assert all(stage.total in (None, done) for stage, done in stages)


def test_plain_python_gives_the_same_result_and_a_large_scan_says_so(in_one_process, monkeypatch):
    monkeypatch.setattr("kvaudit.core.kernel.IN_USE", False)
    assert audit(STORE, requests=LOG) == in_one_process
    monkeypatch.setattr("kvaudit.pipeline.notices._LARGE_SCAN_BLOCKS", 10)
    notes = kvaudit.scan(STORE, requests=LOG).notes
    assert sum("plain Python" in note for note in notes) == 1
