"""A command's exit code matches what it did, and every command that it suggests can be run."""

import shlex
import shutil

import pytest

import kvaudit as api
from tests.audit.caches import (
    SQL_ADAPTER,
    audit,
    index_lines,
    keys,
    migrate,
    request,
    stored_pages,
    vllm_name,
    write_index,
    write_l2,
    write_lines,
    write_store,
)
from tests.captures import CAPTURES, FIXTURES, read_lines, store_and_log
from tests.stores.support import copy_of

OLD, NEW = "vllm-0.29", "vllm-0.31"
TENANT, OTHER = request({"salt": "tenant-a"}, 1, 2), request({"salt": "tenant-b"}, 3, 4)
ADAPTER = request(SQL_ADAPTER, 5, 6)
LOG = [TENANT, OTHER, ADAPTER]
EVIDENCE = "store", "--requests", "log.jsonl"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch, no_syncs):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "log.jsonl", LOG)


@pytest.fixture
def store(tmp_path):
    return write_store(tmp_path / "store", OLD, LOG)


def suggestions(run):
    lines = map(str.strip, run.out.replace("\\\n", " ").splitlines())
    return [shlex.split(line)[1:] for line in lines if line.startswith("kvaudit ")]


# Suggested commands

TARGETS = [
    *(path for name in ("store", "events.msgpack") for path in sorted(CAPTURES.glob(f"*/{name}"))),
    *(path.parent for path in sorted(FIXTURES.glob("snapshots/*/manifest.json"))),
]


@pytest.mark.parametrize("target", TARGETS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_what_a_scan_suggests_runs(kvaudit, target):
    log = target.with_name("requests.jsonl")
    for command in suggestions(kvaudit("scan", target, *["--requests", log] * log.exists())):
        run = kvaudit(*command)
        assert run.code == 0, run.words


def test_a_suggestion_avoids_the_store_and_names_that_are_taken(kvaudit, store, monkeypatch):
    monkeypatch.chdir(store)
    for out in "../migrated", "../migrated-2":
        (command,) = suggestions(kvaudit("scan", ".", "--requests", "../log.jsonl"))
        assert (command[-1], kvaudit(*command).code) == (out, 0)


def test_a_store_whose_name_looks_like_an_option(kvaudit, store):
    store.rename("-store")
    evidence = "./-store", "--requests", "log.jsonl"
    assert kvaudit(*suggestions(kvaudit("scan", *evidence))[0]).code == 0
    run = kvaudit("invalidate", *evidence, "--adapter", "sql", "--in-place")
    assert kvaudit(*suggestions(run)[0]).code == 0


def test_what_a_migration_lacks_is_said_in_place_of_a_command(kvaudit, store, tmp_path):
    write_lines(tmp_path / "log.jsonl", [TENANT, OTHER, request({"lora_name": "sql"}, 5, 6)])
    run = kvaudit("scan", *EVIDENCE)
    assert (suggestions(run), "To migrate" in run.out, "--adapter-path" in run.out) == (
        [],
        True,
        True,
    )
    assert kvaudit("migrate", *EVIDENCE, "--to", NEW, "--dry-run").code == 3


def test_a_store_that_needs_no_migration_hears_of_none(kvaudit):
    run = kvaudit("scan", *store_and_log("vllm-0.35-store"))
    assert (run.code, "igrat" in run.out) == (0, False)


# Dry runs, and the oldest writer


def test_a_dry_run_that_the_real_run_would_refuse_exits_3_with_its_plan(kvaudit, store, tmp_path):
    dry_run = "migrate", *EVIDENCE, "--to", NEW, "--dry-run", "--entries", "plan.jsonl"
    assert kvaudit(*dry_run).code == 0
    write_lines(tmp_path / "log.jsonl", [TENANT])
    assert (kvaudit(*dry_run).code, len(read_lines(tmp_path / "plan.jsonl"))) == (3, 6)


def test_an_older_generation_that_would_change_a_status_is_a_doubt(kvaudit, tmp_path):
    log = [TENANT, request({}, 1, 2)]
    (tmp_path / "store").mkdir()
    for key in keys("sglang-0.4.10", TENANT):
        (tmp_path / "store" / f"{key}_m_0_1.bin").write_text(key)
    write_lines(tmp_path / "log.jsonl", log)
    (tmp_path / "salts").write_text("tenant-a")
    for command in ("scan",), ("invalidate", "--salt-file", "salts", "--dry-run"):
        run = kvaudit(*command, *EVIDENCE)
        assert (run.code, "Pass --from" in run.words) == (3, True)
    assert kvaudit("scan", *EVIDENCE, "--from", "sglang@0.5.19").code == 1
    assert kvaudit("scan", *EVIDENCE, "--from", "sglang@0.5.23").code == 0


def test_a_sample_is_refused_for_a_migration(store):
    with pytest.raises(TypeError, match="sample"):
        api.migrate(store, to_scheme=NEW, model="model", sample=2, dry_run=True)


# Adapters

MOVED = ADAPTER | {"lora_path": "/mnt/sql"}


@pytest.mark.parametrize("old", [OLD, NEW])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_moved_adapter_gets_the_keys_of_its_new_path(kvaudit, tmp_path, old, in_place):
    write_store(tmp_path / "store", old, LOG)
    where = ["--in-place"] if in_place else ["--out", "out"]
    options = "--to", NEW, "--trust-log", "--new-adapter-path", "sql=/mnt/sql", "--format", "json"
    run = kvaudit("migrate", *EVIDENCE, *options, *where)
    assert (run.code, run.json["to"]) == (0, NEW)
    new_keys = [key for record in (TENANT, OTHER, MOVED) for key in keys(NEW, record)]
    old_keys = [key for record in LOG for key in keys(old, record)]
    result = tmp_path / ("store" if in_place else "out")
    assert stored_pages(result) == dict(zip(new_keys, old_keys, strict=True))


def test_a_snapshot_records_the_new_path(tmp_path):
    snapshot = write_index(tmp_path / "snapshot", OLD, index_lines(OLD, LOG, foreign=True))
    out = migrate(snapshot, None, NEW, new_adapter_paths={"sql": "/mnt/sql"}).result.written
    assert audit(out).of("status", keys(NEW, MOVED)) == ["sound"] * 2


def test_sglang_derives_a_moved_adapters_id_anew(tmp_path):
    logged = request({"lora_name": "sql", "lora_path": "/sql", "lora_id": "0" * 32}, 1)
    (key,) = keys("sglang-0.5.20", logged)
    listing = tmp_path / "names.txt"
    listing.write_text(f"{key}_m_0_1.bin")
    found = migrate(
        listing, [logged], "sglang@0.5.23", dry_run=True, new_adapter_paths={"sql": "/b"}
    )
    moved = request({"lora_name": "sql", "lora_path": "/b"}, 1)
    assert found.of("new_key", [key]) == keys("sglang-0.5.20", moved)


@pytest.mark.parametrize(("name", "cause"), [("sql", "has 2 paths"), ("slq", "no request has")])
def test_a_new_path_for_no_one_adapter_is_refused(store, name, cause):
    with pytest.raises(api.InputError, match=cause):
        migrate(store, [*LOG, MOVED], NEW, dry_run=True, new_adapter_paths={name: "/new"})


def test_an_adapter_path_that_the_log_contradicts_is_pointed_out(kvaudit, store):
    said = [
        kvaudit("scan", *EVIDENCE, "--adapter-path", f"sql={p}") for p in ("/b", "/adapters/sql")
    ]
    assert ["--new-adapter-path sql=" in run.words for run in said] == [True, False]


def test_adapter_id_0_is_an_id(tmp_path):
    log = [ADAPTER | {"lora_id": number} for number in (0, 2)]
    result = audit(write_store(tmp_path / "store", "vllm-0.10.2:seed=0", log), log).result
    assert "order-sensitive" in {finding.rule for finding in result.findings}


# invalidate


def test_a_selector_that_nothing_matches_exits_3_and_the_others_apply(kvaudit, store, tmp_path):
    (tmp_path / "salts").write_text("tenant-a\ntenant_b\n")
    write_lines(tmp_path / "prompts", [OTHER | {"salt": "tenant-c"}, {"tokens": [1]}])
    selectors = "--salt-file", "salts", "--adapter", "slq", "--prompts", "prompts"
    run = kvaudit("invalidate", *EVIDENCE, *selectors, "--in-place")
    assert (run.code, len(stored_pages(store)), "tenant_b" in run.words) == (3, 4, False)
    for place in "salts:2", "adapter slq", "prompts:1", "prompts:2":
        assert place in run.words


@pytest.mark.parametrize("selector", [("--adapter", "sql"), ("--prompts", "prompts")])
def test_a_known_selector_whose_pages_are_gone_is_done(kvaudit, tmp_path, selector):
    write_store(tmp_path / "store", OLD, [TENANT, OTHER])
    write_lines(tmp_path / "prompts", [ADAPTER])
    assert kvaudit("invalidate", *EVIDENCE, *selector, "--in-place").code == 0


def test_a_prompt_goes_under_every_spelling_of_its_namespace(tmp_path):
    scheme = "vllm-0.10.2:seed=0"
    log = [ADAPTER, ADAPTER | {"lora_id": 2}, request(SQL_ADAPTER | {"lora_id": 2}, 7)]
    store = write_store(tmp_path / "store", scheme, log)
    options = {"prompts": write_lines(tmp_path / "prompts", log[:1]), "out": tmp_path / "out"}
    assert not audit(store, log, command=api.invalidate, **options).result.doubts
    assert list(stored_pages(tmp_path / "out")) == keys(scheme, log[2])


@pytest.mark.parametrize("where", [("--out", "out"), ("--in-place",)])
@pytest.mark.parametrize("layout", ["vllm", "l2", "l2 without its ending"])
def test_unfinished_writes_go_unless_they_are_anothers(kvaudit, tmp_path, where, layout):
    store, unlogged = tmp_path / "store", request({"salt": "tenant-a"}, 9)
    if layout == "vllm":
        write_store(store, NEW, [*LOG, unlogged])
        last = [store / vllm_name(keys(NEW, each)[-1]) for each in (TENANT, unlogged, OTHER)]
        temporary = [path.with_name(f"{path.name}_42.tmp") for path in last]
    else:
        last = [chain[-1] for chain in write_l2(store, [TENANT, unlogged, OTHER])]
        temporary = [path.with_suffix(".data.tmp" if layout == "l2" else ".tmp") for path in last]
    for path, name in zip(last, temporary, strict=True):
        shutil.move(path, name)
    (store / "notes.tmp").write_text("not the engine's")
    (tmp_path / "salts").write_text("tenant-a")
    run = kvaudit("invalidate", *EVIDENCE, "--salt-file", "salts", *where)
    assert (run.code, "may hold the same KV: 2." in run.words) == (0, True)
    left = tmp_path / where[-1] if where[0] == "--out" else store
    assert {path.name for path in left.rglob("*.tmp")} == {temporary[2].name, "notes.tmp"}


def test_sglangs_nameless_temporary_files_go_with_any_tenant(kvaudit, tmp_path):
    store, evidence = copy_of("sglang-0.5.23-file", tmp_path)
    (store / f".{'0' * 32}.tmp").write_text("whose page this is, nothing shows")
    adapter = next(filter(None, (line.get("lora_name") for line in read_lines(evidence[1]))))
    options = "--from", "sglang@0.5.23", "--adapter", adapter, "--in-place"
    assert kvaudit("invalidate", store, *evidence, *options).code == 0
    assert not list(store.glob(".*.tmp"))


def test_an_invalidate_that_saw_nothing_or_was_given_nothing_is_not_done(kvaudit, store, tmp_path):
    command = "invalidate", *EVIDENCE, "--from", OLD, "--block-size", 4, "--in-place"
    assert kvaudit(*command, "--adapter", "sql", "--only", "dmeo").code == 3
    (tmp_path / "prompts").touch()
    assert kvaudit(*command, "--prompts", "prompts").code == 2


def test_a_plan_for_a_listing_says_that_it_leaves_temporary_files(kvaudit, store, tmp_path):
    names = [vllm_name(key) for key in stored_pages(store)]
    (tmp_path / "names").write_text("\n".join([*names, f"{names[0]}_42.tmp"]))
    run = kvaudit("invalidate", "names", *EVIDENCE[1:], "--adapter", "sql", "--dry-run")
    assert (run.code, "Temporary files in the listing" in run.words) == (3, True)
