"""What sizes, zeros and the names of a folder's files show."""

import json

import numpy as np
import pytest

import kvaudit
from tests.audit.caches import (
    BLOCK,
    PAGE_BYTES,
    audit,
    index_lines,
    migrate,
    request,
    write_l2,
    write_lines,
    write_store,
)
from tests.captures import read_lines
from tests.stores.support import copy_of, cut, having, plan

NEW = "vllm-0.31"
LOG = [request({"salt": "tenant"}, number) for number in range(1, 13)]


def damaged(store, log=LOG, **options):
    return audit(store, log, **options).result.entries["damaged"]


@pytest.fixture(params=["vllm", "l2"])
def files(request, tmp_path):
    if request.param == "l2":
        return [path for (path,) in write_l2(tmp_path, LOG)]
    return sorted(write_store(tmp_path, NEW, LOG).rglob("*.bin"))


@pytest.mark.parametrize("lengths", [[32] * 10, range(20, 30), [32]])
def test_files_that_agree_on_a_larger_size_are_the_whole_ones(tmp_path, files, lengths):
    for path, length in zip(files, lengths, strict=False):
        cut(path, length)
    assert damaged(tmp_path) == len(lengths)


def test_one_long_file_is_the_damaged_one(tmp_path, files):
    files[0].write_bytes(files[0].read_bytes() + b"\n")
    assert damaged(tmp_path) == 1


def test_sizes_prove_nothing_under_a_compressing_serde(tmp_path):
    log = [*LOG, LOG[-1] | {"salt": "same prompt"}]
    for number, (path,) in enumerate(write_l2(tmp_path, log)):
        path.write_bytes(b"z" * 10 * min(number, 10))
    result = audit(tmp_path, log).result
    assert (result.entries["damaged"], "a serde compresses" in result.notes[0]) == (1, True)


@pytest.mark.parametrize(
    ("capture", "header"),
    [("vllm-0.35-store", 0), ("sglang-0.5.23-file", 0), ("lmcache-0.5.6-fs-sha256_cbor", 28)],
)
def test_a_page_of_zeros_is_found_and_not_carried(kvaudit, tmp_path, capture, header):
    store, evidence = copy_of(capture, tmp_path)
    run, lines = plan(kvaudit, tmp_path, store, *evidence)
    page = store / min(having("sound", lines))
    page.write_bytes(page.read_bytes()[:header].ljust(page.stat().st_size, b"\0"))
    dry_run = "migrate", "--dry-run", "--to", run.json["to"]
    for command in ("verify",), dry_run:
        assert (
            kvaudit(*command, store, *evidence, "--format", "json").json["entries"]["damaged"] == 1
        )


def test_data_after_many_zeros_is_a_page(tmp_path, files):
    for path in files:
        path.write_bytes(bytes(300_000) + b"\1")
    assert damaged(tmp_path, command=kvaudit.verify) == 0


def test_a_store_of_placeholders_is_migrated_with_a_note_and_fails_verify(tmp_path, files):
    for path in files:
        path.write_bytes(bytes(PAGE_BYTES))
    to_scheme = audit(tmp_path, LOG).result.to_scheme
    result = migrate(tmp_path, LOG, to_scheme, dry_run=True).result
    assert (result.actions["keep"], "only zeros" in result.notes[0]) == (len(LOG), True)
    assert damaged(tmp_path, command=kvaudit.verify) == len(LOG)


def test_a_snapshots_page_of_zeros_needs_a_digest_to_pass(tmp_path):
    pool, snapshot = np.ones((len(LOG), 8), np.float16), tmp_path / "snapshot"
    pool[0] = 0
    lines = [line | {"page": page} for page, line in enumerate(index_lines(NEW, LOG))]
    kvaudit.write_snapshot(snapshot, pool, lines, scheme=NEW, block_size=BLOCK, layout="opaque")
    assert damaged(snapshot, command=kvaudit.verify) == 0
    index = snapshot / "index.jsonl"
    write_lines(index, [line | {"digest": None} for line in read_lines(index)])
    assert damaged(snapshot, command=kvaudit.verify) == 1
    assert migrate(snapshot, None, NEW).result.actions["invalidate"] == 1


def test_two_models_are_audited_one_at_a_time(tmp_path):
    store = tmp_path / "store"
    for model in "org-SEP-alpha", "beta":
        write_l2(store, LOG, model=model)
    assert "2 models (beta, org/alpha)" in audit(store, LOG).result.doubts[0]
    with pytest.raises(kvaudit.NotEnoughEvidence, match="--only"):
        migrate(store, LOG, "lmcache-mp@0.5.7", trust_log=True)
    assert audit(store, LOG, only="alpha").result.verdict == "clean"


def test_a_rank_without_files_is_pointed_out(kvaudit, tmp_path):
    store, evidence = copy_of("vllm-0.35-store", tmp_path)
    assert "rank" not in kvaudit("scan", store, *evidence).out.replace(str(store), "")
    (config,) = store.rglob("config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tp_size": 4}))
    assert "4 ranks, and only 1 of them has files" in kvaudit("scan", store, *evidence).words
