"""`invalidate` removes what was asked for and all that rests on it, and nothing else."""

import json
import shutil

import pytest

import kvaudit as api
from kvaudit.engines.trtllm.hashes import SALT_IDS
from tests.audit import caches
from tests.audit.announcers import write_sglang, write_sglang_store, write_vllm
from tests.audit.caches import SQL_ADAPTER, SQL_SALT, keys, request, write_lines, write_store
from tests.captures import CAPTURES, FIXTURES, read_lines, store_and_log, truth
from tests.migration.folders import contents, state

OLD, NEW = "vllm-0.29", "vllm-0.31"
ALICE, BOB = {"salt": "alice"}, {"salt": "bob"}


def salt_file(tmp_path, *lines):
    path = tmp_path / "salts.txt"
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def removed(target, log, **options):
    run = caches.audit(target, log, command=api.invalidate, dry_run=True, **options)
    return {line["key"] for line in run.entries if line["action"] == "invalidate"}


def hashes(capture, wanted):
    """The engine's own hashes for the requests that `wanted` picks."""
    logged = read_lines(CAPTURES / capture / "requests.jsonl")
    served = zip(logged, truth(capture)["requests"], strict=True)
    return {key for line, did in served if wanted(line) for key in did["block_hashes"]}


def test_an_adapter_goes_under_both_generations_of_a_real_store(kvaudit, tmp_path):
    store, *evidence = store_and_log("vllm-0.31-store-upgraded")
    before = state(store)
    run = kvaudit("invalidate", store, *evidence, "--adapter", "acme", "--out", tmp_path / "new")
    assert (run.code, state(store)) == (0, before)
    assert "own copy in memory" in run.words

    def is_acme(line):
        return line["lora_name"] == "acme"

    def is_unrelated(line):
        return "acme" not in (line["lora_name"], line["salt"])

    gone = {name[-68:-4] for name in contents(store).keys() - contents(tmp_path / "new").keys()}
    stored = {path.stem for path in store.rglob("*.bin")}
    for capture in ("vllm-0.30-store", "vllm-0.31-store-upgraded"):
        assert gone >= hashes(capture, is_acme) & stored != set()
        assert gone.isdisjoint(hashes(capture, is_unrelated))
    assert contents(tmp_path / "new").items() <= contents(store).items()


def test_what_shares_its_keys_goes_and_so_does_what_rests_on_that(tmp_path):
    log = [request(SQL_ADAPTER, 1, 2), request(SQL_SALT, 1, 3), request(SQL_SALT, 4, 5)]
    store = write_store(tmp_path / "store", OLD, log)
    assert removed(store, log, adapters="sql") == {*keys(OLD, log[0]), *keys(OLD, log[1])}


def test_another_namespaces_equal_tokens_stay_under_a_sound_scheme(tmp_path):
    log = [request(SQL_ADAPTER, 1, 2), request(SQL_SALT, 1, 2), request({}, 1, 2)]
    store = write_store(tmp_path / "store", NEW, log)
    assert removed(store, log, salt_files=salt_file(tmp_path, "sql")) == set(keys(NEW, log[1]))


@pytest.mark.parametrize("word", ["sql", "/adapters/sql", "1"])
def test_an_adapter_is_known_by_name_path_or_id(tmp_path, word):
    log = [request(SQL_ADAPTER, 1), request({}, 1)]
    store = write_store(tmp_path / "store", NEW, log)
    assert removed(store, log, adapters=word) == set(keys(NEW, log[0]))


def test_a_name_outranks_another_adapters_id(tmp_path):
    named = {"lora_id": 2, "lora_name": "1", "lora_path": "/1"}
    log = [request(SQL_ADAPTER, 1), request(named, 1)]
    store = write_store(tmp_path / "store", NEW, log)
    assert removed(store, log, adapters="1") == set(keys(NEW, log[1]))


def test_a_prompt_takes_its_continuations_and_says_who_else_has_it(tmp_path):
    log = [request(ALICE, 1, 2, 3), request(ALICE, 4), request(BOB, 1, 2)]
    store = write_store(tmp_path / "store", NEW, log)
    prompts = write_lines(tmp_path / "prompts.jsonl", [request(ALICE, 1)])
    assert removed(store, log, prompts=prompts) == set(keys(NEW, log[0]))
    run = caches.audit(store, log, command=api.invalidate, dry_run=True, prompts=prompts)
    assert any("for other namespaces: 1" in note for note in run.result.notes)


def test_selectors_add_up(tmp_path):
    log = [request(ALICE, 1), request(BOB, 1), request(SQL_ADAPTER, 1), request({}, 1)]
    store = write_store(tmp_path / "store", NEW, log)
    gone = removed(store, log, adapters="sql", salt_files=salt_file(tmp_path, "alice\r", "", "bob"))
    assert gone == {key for line in log[:3] for key in keys(NEW, line)}


def test_entries_that_no_evidence_attributes_stay_and_exit_3(kvaudit, tmp_path):
    logged, unlogged = [request(ALICE, 1), request(BOB, 1)], [request(ALICE, 7, 8)]
    store = write_store(tmp_path / "store", NEW, logged + unlogged)
    options = "--requests", write_lines(tmp_path / "log", logged), "--format", "json"
    options += "--salt-file", salt_file(tmp_path, "alice")

    run = kvaudit("invalidate", store, *options, "--out", tmp_path / "some")
    assert (run.code, run.json["unattributed"], len(contents(tmp_path / "some"))) == (3, 2, 3)
    run = kvaudit("invalidate", store, *options, "--unknown", "--out", tmp_path / "all")
    assert (run.code, run.json["unattributed"]) == (0, 0)
    assert list(caches.stored_pages(tmp_path / "all")) == keys(NEW, logged[1])
    assert "alice" not in run.words


def test_events_that_hide_the_salt_attribute_nothing_to_a_tenant(tmp_path):
    stream = CAPTURES / "vllm-0.16-collision/events.msgpack"
    result = api.invalidate(stream, salt_files=salt_file(tmp_path, "acme"), dry_run=True)
    assert result.unattributed == result.entries["total"]


def test_nothing_is_removed_where_no_scheme_fits(kvaudit, tmp_path):
    store = CAPTURES / "vllm-0.30-store/store"
    run = kvaudit("invalidate", store, "--unknown", "--out", tmp_path / "new")
    assert (run.code, list(tmp_path.iterdir())) == (3, [])
    assert "--requests" in run.err


def test_lmcache_names_give_their_tenant_away_without_a_log(kvaudit, tmp_path):
    store, salts = CAPTURES / "lmcache-0.5.6-l2/store", salt_file(tmp_path, "tenant-a")
    run = kvaudit("invalidate", store, "--salt-file", salts, "--out", tmp_path / "new")
    assert (run.code, "tenant-a" in run.words) == (3, False)
    files = truth("lmcache-0.5.6-l2")["files"]
    others = {name for name, file in files.items() if file["owner"]["salt"] != "tenant-a"}
    assert contents(tmp_path / "new").keys() == others != files.keys()


def test_a_tenant_can_be_a_tag(tmp_path):
    store, _, log = store_and_log("lmcache-0.5.6-fs-sha256_cbor")
    name, value = next(
        iter(next(line["tags"] for line in read_lines(log) if line.get("tags")).items())
    )
    salts = salt_file(tmp_path, json.dumps({"tags": {name: value}}))
    api.invalidate(store, requests=log, salt_files=salts, out=tmp_path / "new")
    gone = contents(store).keys() - contents(tmp_path / "new").keys()
    assert gone
    assert all(f"@{name}%{value}" in each for each in gone)


def test_the_example_connector_can_be_invalidated(kvaudit, tmp_path):
    store, *evidence = store_and_log("vllm-0.35-example-connector")
    run = kvaudit("invalidate", store, *evidence, "--adapter", "acme", "--out", tmp_path / "new")
    logged, left = read_lines(evidence[1]), {path.name for path in (tmp_path / "new").iterdir()}
    writers = truth("vllm-0.35-example-connector")["store"]["folder_writers"]
    assert run.code == 0
    assert all(logged[writers[folder]]["lora_name"] != "acme" for folder in left)
    assert left < writers.keys()


@pytest.mark.parametrize("salt", [7, SALT_IDS["blake3"](b"alice")])
def test_a_snapshot_keeps_its_scheme_and_its_other_lines(tmp_path, salt):
    scheme, log = "trtllm-v2-scope", [request({"salt": salt}, 1, 2), request({"salt": 8}, 1, 2, 3)]
    lines = caches.index_lines(scheme, log)
    del lines[2]  # the other tenant's chain is broken, and must stay so
    source = caches.write_index(tmp_path / "snapshot", scheme, lines)
    api.invalidate(source, salt_files=salt_file(tmp_path, "7", "alice"), out=tmp_path / "new")
    assert read_lines(tmp_path / "new/index.jsonl") == lines[2:]
    assert json.loads((tmp_path / "new/manifest.json").read_text())["scheme"] == scheme


def test_a_snapshots_shards_lose_the_pages(kvaudit, tmp_path):
    source = shutil.copytree(
        next((FIXTURES / "snapshots").glob("*/manifest.json")).parent, tmp_path / "old"
    )
    lines = read_lines(source / "index.jsonl")
    adapter = next(line["scope"]["lora_id"] for line in lines if line["scope"].get("lora_id"))
    assert kvaudit("invalidate", source, "--adapter", adapter, "--out", tmp_path / "new").code == 0
    left = read_lines(tmp_path / "new/index.jsonl")
    shards = json.loads((tmp_path / "new/manifest.json").read_text())["shards"]
    assert all(line["scope"].get("lora_id") != adapter for line in left)
    assert sum(shard["pages"] for shard in shards) == len(left) > 0


@pytest.mark.parametrize(
    ("lines", "cause"),
    [((), "holds no salt"), (('{"salt": "hunter2"',), ":1: not valid"), (('{"x": 1}',), "none of")],
)
def test_a_bad_salt_file_is_refused(kvaudit, tmp_path, lines, cause):
    options = "--salt-file", salt_file(tmp_path, *lines), "--dry-run"
    run = kvaudit("invalidate", *store_and_log("vllm-0.30-store"), *options)
    assert (run.code, cause in run.err, "hunter2" in run.err) == (2, True, False)


def test_something_must_be_selected(kvaudit):
    run = kvaudit("invalidate", *store_and_log("vllm-0.30-store"), "--dry-run")
    assert (run.code, "choose what to remove" in run.err) == (2, True)


def plan(target, log, **options):
    return caches.audit(target, log, command=api.invalidate, dry_run=True, **options).result


@pytest.mark.parametrize("word", ["sql", "/adapters/sql"])
def test_an_adapter_goes_where_the_log_gives_only_its_id(tmp_path, word):
    named = SQL_ADAPTER | {"lora_id": "a" * 32}
    log = [request(named, 1), request({"lora_id": "a" * 32}, 2), request({"lora_id": "b" * 32}, 2)]
    store = write_sglang_store(tmp_path / "store", "sglang-0.5.20", log)
    expected = {key for line in log[:2] for key in keys("sglang-0.5.20", line)}
    assert removed(store, log, adapters=word) == expected


def test_an_id_stands_for_its_adapter_after_a_reload_too(tmp_path):
    log = [request(SQL_ADAPTER, 1), request(SQL_ADAPTER | {"lora_id": 2}, 2)]
    assert len(removed(write_store(tmp_path / "store", NEW, log), log, adapters="1")) == 2


def test_a_path_finds_the_blocks_that_only_events_show(tmp_path):
    served = [request(SQL_ADAPTER, 1), request(SQL_ADAPTER, 2), request({}, 3)]
    stream = write_vllm(tmp_path / "events", OLD, served)
    assert plan(stream, served[:1], adapters="/adapters/sql").actions["invalidate"] == 2
    assert plan(stream, None, adapters="/adapters/sql").unattributed == 2


def test_a_name_is_not_done_with_where_the_evidence_has_only_ids(tmp_path):
    log = [request({"lora_id": "a" * 32}, 1, 2), request({}, 3)]
    store = write_sglang_store(tmp_path / "store", "sglang-0.5.20", log)
    assert plan(store, log, adapters="sql").unattributed == 2


def test_a_block_with_an_unnamed_second_claimant_is_unattributed(tmp_path):
    served = [request(SQL_ADAPTER | {"lora_id": "a" * 32}, 1), request({}, 1)]
    stream = write_sglang(tmp_path / "events", "sglang-0.5.18-events", served, arrays=True)
    store = write_sglang_store(tmp_path / "store", "sglang-0.4.10", served)
    options = {"events": stream, "adapters": "sql", "from_scheme": "sglang@0.5.19"}
    assert plan(store, served[1:], **options).unattributed == 1
    assert plan(store, served[1:], unknown=True, **options).actions["keep"] == 0


def test_a_tenant_that_only_an_older_generation_would_place_wants_from(tmp_path):
    log = [request(ALICE, 1, 2), request({}, 1, 2)]
    store = write_sglang_store(tmp_path / "store", "sglang-0.4.10", log)
    salts = salt_file(tmp_path, "alice")
    assert "--from" in plan(store, log, salt_files=salts).doubts[0]
    stated = plan(store, log, salt_files=salts, from_scheme="sglang@0.5.19")
    assert (stated.doubts, stated.actions["keep"]) == ((), 0)


@pytest.mark.parametrize(("foreign", "kept"), [(None, 1), (True, 1), (False, 3)])
def test_what_may_have_been_copied_under_a_shared_root_goes(tmp_path, foreign, kept):
    log = [request({"lora_id": 7}, 1), request({"salt": 7}, 2, 3), request({"salt": 8}, 1)]
    lines = caches.index_lines("untagged", log, foreign=foreign is not None)
    for line in lines[1:3] if foreign else ():
        line["foreign"] = True
    snapshot = caches.write_index(tmp_path / "snapshot", "untagged", lines)
    assert plan(snapshot, None, adapters="7").actions["keep"] == kept


def test_fields_that_no_selector_needs_leave_no_doubt(tmp_path):
    served = [request(ALICE, 1), request(BOB, 1)]
    stream = write_sglang(tmp_path / "events", "sglang-0.5.18-events", served, arrays=True)
    result = plan(stream, None, salt_files=salt_file(tmp_path, "alice"))
    assert (result.doubts, result.actions["keep"]) == ((), 1)


def test_a_name_with_several_tags_gives_each_of_them_away(tmp_path):
    suffixes = "@user%al@team%x", "@team%x@user%al", "@user%alice", "@team%x"
    listing = tmp_path / "listing"
    listing.write_text("".join(f"m@1@0@{'ab' * 8}@bfloat16{each}.data\n" for each in suffixes))
    salts = salt_file(tmp_path, json.dumps({"tags": {"user": "al"}}))
    run = caches.audit(listing, command=api.invalidate, dry_run=True, salt_files=salts)
    assert [line["action"] for line in run.entries] == ["invalidate"] * 2 + ["keep"] * 2


@pytest.mark.parametrize(
    ("scheme", "absent"), [("trtllm-v2-scope", [2, 3]), ("trtllm-v2-lora", [3])]
)
def test_each_tenant_of_a_salt_file_that_has_no_entry_is_named(kvaudit, tmp_path, scheme, absent):
    """Under a root without the salt, the first tenant's block may hold the second one's KV."""
    log = [request({"salt": 1}, 1), request({"salt": 2}, 2), request({"salt": 3, "lora_id": 1}, 3)]
    lines = [{**line, "foreign": None} for line in caches.index_lines(scheme, log[:1])]
    source = caches.write_index(tmp_path / "snapshot", scheme, lines)
    (tmp_path / "log").write_text("".join(f"{json.dumps(each)}\n" for each in log))
    salts = salt_file(tmp_path, 1, 2, 3)
    options = "--requests", tmp_path / "log", "--salt-file", salts, "--dry-run"
    named = " and ".join(f"the tenant at {salts}:{line}" for line in absent)
    assert (
        f"No entry is known to belong to {named}." in kvaudit("invalidate", source, *options).words
    )
