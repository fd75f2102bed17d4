"""Stores that real engines wrote, scanned and migrated with the real command."""

import json
import shutil

import pytest

from tests.captures import CAPTURES, MIGRATIONS, read_lines, store_and_log
from tests.migration.folders import contents, state

CASES = list(MIGRATIONS)
STORE, _, LOG = store_and_log("vllm-0.30-store")
UPGRADE = "--requests", LOG, "--to", "vllm@0.31", "--trust-log"


def entries_of(folder):
    return {name: data for name, data in contents(folder).items() if "config.json" not in name}


@pytest.mark.parametrize("capture", CASES)
def test_scan_detects_the_scheme_and_gives_the_expected_statuses(kvaudit, capture):
    case = MIGRATIONS[capture]
    run = kvaudit("scan", *store_and_log(capture), "--format", "json")
    assert (run.code, run.json["verdict"]) == (1, "findings")
    assert (run.json["from"], run.json["to"]) == (case["from"], case["to"])
    assert run.json["block_size"] == case["block_size"]
    assert run.json["entries"] == case["entries"] | {"damaged": 0}


@pytest.mark.parametrize("capture", CASES)
def test_migrate_writes_the_expected_files_and_leaves_its_source(kvaudit, tmp_path, capture):
    case, (store, *evidence) = MIGRATIONS[capture], store_and_log(capture)
    source = shutil.copytree(store, tmp_path / "old")
    before, out = state(source), tmp_path / "new"

    run = kvaudit("migrate", source, *evidence, "--to", case["to"], "--trust-log", "--out", out)

    assert run.code == 0
    assert state(source) == before
    assert entries_of(out).keys() == case["result"].keys()
    for name, data in entries_of(out).items():
        assert data in [(source / old).read_bytes() for old in case["result"][name]]
    after = kvaudit("scan", out, *evidence, "--from", case["to"], "--format", "json").json
    assert after["entries"]["sound"] == after["actions"]["keep"] == len(case["result"])


def test_the_migrated_store_scans_clean(kvaudit, tmp_path):
    kvaudit("migrate", STORE, *UPGRADE, "--out", tmp_path / "new")
    run = kvaudit("scan", tmp_path / "new", "--requests", LOG)
    assert (run.code, run.out.split()[0]) == (0, "CLEAN")


def test_a_dry_run_gives_the_plan_that_a_run_applies(kvaudit, tmp_path):
    plan = tmp_path / "plan.jsonl"
    run = kvaudit("migrate", STORE, *UPGRADE[:-1], "--dry-run", "--entries", plan)
    assert run.code == 0
    assert list(tmp_path.iterdir()) == [plan]
    assert plan.stat().st_mode & 0o777 == 0o600
    carried = {line["new_name"]: [line["name"]] for line in read_lines(plan) if line["new_name"]}
    assert carried == MIGRATIONS["vllm-0.30-store"]["result"]


def test_an_existing_destination_is_refused(kvaudit, tmp_path):
    run = kvaudit("migrate", STORE, *UPGRADE, "--out", tmp_path)
    assert (run.code, list(tmp_path.iterdir())) == (2, [])
    assert "already exists" in run.err


def test_like_gives_the_names_that_the_new_release_wrote(kvaudit, tmp_path):
    newer = CAPTURES / "vllm-0.35-store/store"
    (config,) = newer.glob("*/config.json")
    options = STORE, "--requests", LOG, "--to", "vllm@0.35", "--trust-log"
    assert "--like" in kvaudit("migrate", *options, "--dry-run").words

    assert kvaudit("migrate", *options, "--like", config, "--out", tmp_path / "new").code == 0

    assert len(entries_of(tmp_path / "new")) == 17
    assert entries_of(tmp_path / "new").keys() < entries_of(newer).keys()
    assert (tmp_path / "new" / config.relative_to(newer)).read_bytes() == config.read_bytes()


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("model_name", "other", "model"),
        ("dtype", "float16", "dtype"),
        ("tokens_per_hash", 32, "block size"),
        ("tp_size", 2, "tensor parallelism"),
    ],
)
def test_like_refuses_a_store_of_other_pages(kvaudit, tmp_path, key, value, cause):
    (config,) = (CAPTURES / "vllm-0.35-store/store").glob("*/config.json")
    like = tmp_path / "config.json"
    like.write_text(json.dumps(json.loads(config.read_text()) | {key: value}))
    run = kvaudit("migrate", STORE, *UPGRADE, "--like", like, "--out", tmp_path / "new")
    assert (run.code, list(tmp_path.iterdir())) == (2, [like])
    assert f"its {cause} differs" in run.err
