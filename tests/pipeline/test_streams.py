"""Event streams that real engines sent, against what those engines really did."""

import msgpack
import pytest

from tests.audit.caches import audit, write_lines
from tests.captures import CAPTURES, MIGRATIONS, read_lines, store_and_log, truth

VLLM = sorted(path.parent.name for path in CAPTURES.glob("vllm-*/events.msgpack"))
SGLANG = sorted(path.parent.name for path in CAPTURES.glob("sglang-*/events.msgpack"))
TRTLLM = CAPTURES / "trtllm-events"
# These hits went through a store, of which the pool's events say nothing.
BY_STORE = ("vllm-0.35-example-connector",)
INHERITED = {"vllm-0.30-store-restart": ["vllm-0.30-store"]}


def events(capture):
    return CAPTURES / capture / "events.msgpack"


def log(capture):
    return CAPTURES / capture / "requests.jsonl"


def scan(capture, **options):
    return audit(events(capture), requests=[log(capture)], **options)


def requests_behind_findings(result, capture):
    places = (place for found in result.findings if found.impact for place in found.locations)
    return {place.line - 1 for place in places if place.file == str(log(capture))}


def sound_keys(scanned):
    return {line["key"] for line in scanned.entries if line["status"] == "sound"}


def batches(capture):
    with events(capture).open("rb") as file:
        return list(msgpack.Unpacker(file))


def write_batches(path, values):
    path.write_bytes(b"".join(map(msgpack.packb, values)))
    return path


@pytest.mark.parametrize("capture", [name for name in VLLM if name not in BY_STORE])
def test_a_vllm_stream_and_its_log_give_what_the_engine_did(capture):
    known = truth(capture)
    logs = map(log, [capture, *INHERITED.get(capture, ())])
    scanned = audit(events(capture), requests=list(logs))
    result, keys = scanned.result, {line["key"] for line in scanned.entries}

    width = len(next(iter(keys)))
    assert keys == {key[-width:] for key in known["live_hashes"]}
    assert requests_behind_findings(result, capture) >= set(known["cross_namespace_requests"])
    poisoned = known["shared_hashes"] + known["tainted_hashes"]
    assert sound_keys(scanned).isdisjoint(key[-width:] for key in poisoned)
    if not known["cross_namespace_requests"]:
        assert {found.rule for found in result.findings} <= {"weak-key"}
        assert sound_keys(scanned) == keys


@pytest.mark.parametrize("capture", [name for name in VLLM if name not in INHERITED])
def test_a_stream_alone_calls_no_tainted_block_sound_if_it_shows_the_crossing(capture):
    known, scanned = truth(capture), audit(events(capture))
    rules = {found.rule for found in scanned.result.findings}
    if "repoint" in capture or not known.get("tainted_hashes"):
        assert "foreign-prefix" not in rules
        return
    assert "foreign-prefix" in rules
    assert sound_keys(scanned).isdisjoint(key[-16:] for key in known["tainted_hashes"])


def test_a_random_root_leaves_no_scheme_and_still_a_finding(kvaudit):
    capture = "vllm-0.22-collision-random-root"
    run = kvaudit("scan", events(capture), "--format", "json")
    assert (run.code, run.json["from"], run.json["entries"]["sound"]) == (1, None, 0)
    assert "random root" in run.err

    rooted = scan(capture, from_scheme=f"vllm@0.22:root={truth(capture)['root']}").result
    assert (rooted.entries["unknown"], rooted.doubts) == (0, ())


@pytest.mark.parametrize("capture", SGLANG)
def test_an_sglang_stream_and_its_log_give_what_the_engine_did(capture):
    known, scanned = truth(capture), scan(capture)
    assert (scanned.result.from_scheme, scanned.result.block_size) == (known["scheme"], 16)
    assert requests_behind_findings(scanned.result, capture) >= set(known["cross_namespace_hits"])
    assert sound_keys(scanned).isdisjoint(known["hashes_stored_by_several_requests"])
    assert scanned.result.entries["unknown"] == 0


@pytest.mark.parametrize(
    ("capture", "storage"),
    [
        ("sglang-0.5.10-events", "sglang-0.4.10"),
        ("sglang-0.5.18-events", "sglang-0.4.10"),
        ("sglang-0.5.23-events", "sglang-0.5.20"),
        ("sglang-0.5.23-events-dynamo", "sglang-0.5.20"),
    ],
)
def test_a_streams_scopes_are_tried_under_its_releases_storage_scheme(capture, storage):
    findings = scan(capture).result.findings
    assert {found.scheme for found in findings if found.impact != "misrouting"} == {storage}


@pytest.mark.parametrize(
    ("file", "scheme", "collides"),
    [
        ("lora.v2_sha256", "trtllm-v2-lora", True),
        ("taskid.v2_sha256", "trtllm-v2-taskid", False),
        ("tagged.v2_sha256", "trtllm-v2-tagged", False),
        ("scope.v2_sha256", "trtllm-v2-scope", False),
        ("scope-u32.v2_sha256", "trtllm-v2-scope-u32", False),
        ("scope-u32.v2_sha256_64", "trtllm-v2-event-64", False),
        ("scope-u32.v1_block_key", "trtllm-v2-event-v1", False),
        ("scope-u32.v1_block_key.collapsed", "trtllm-v1-collapsed", True),
    ],
)
def test_a_trtllm_generation_is_told_by_recomputing(file, scheme, collides):
    result = audit(TRTLLM / f"{file}.json", requests=TRTLLM / "requests.jsonl").result
    assert (result.from_scheme, result.block_size, result.coverage) == (scheme, 16, 1)
    assert result.verdict == ("findings" if collides else "clean")
    if file.startswith("lora"):
        assert requests_behind_findings(result, "trtllm-events") >= {1, 2, 5}


def test_the_collapsed_stream_is_flagged_without_a_log():
    (finding,) = audit(TRTLLM / "scope-u32.v1_block_key.collapsed.json").result.findings
    assert (finding.rule, finding.scheme) == ("namespace-collision", None)


def test_a_stream_that_hides_its_owners_is_never_clean_alone():
    result = audit(TRTLLM / "lora.v2_sha256.json", min_coverage=0).result
    assert result.verdict == "inconclusive"


def test_a_stream_with_lost_batches_is_not_clean(tmp_path):
    late = write_batches(tmp_path / "late.msgpack", batches("vllm-0.30-clean")[12:])
    result = audit(late, requests=log("vllm-0.30-clean")).result
    assert (result.verdict, result.coverage) == ("inconclusive", 1)


def test_an_adapter_loaded_again_is_no_stranger_once_the_log_gives_its_path(tmp_path):
    capture, values = "vllm-0.35-tagged", batches("vllm-0.35-tagged")
    for _, announced, _ in values:
        for event in announced:
            if event.get("lora_id") and event["parent_block_hash"] is not None:
                event["lora_id"] += 100
    stream = write_batches(tmp_path / "reloaded.msgpack", values)
    first = read_lines(log(capture))
    again = [line | {"lora_id": line["lora_id"] + 100} for line in first if line["lora_id"]]

    assert "foreign-prefix" in {found.rule for found in audit(stream).result.findings}
    assert audit(stream, first + again).result.verdict == "clean"


@pytest.mark.parametrize("capture", ["vllm-0.30-store", "vllm-0.30-store-chunk2"])
def test_events_beside_a_log_change_no_status(capture):
    store = CAPTURES / capture / "store"
    result = audit(store, requests=log(capture), events=events(capture)).result
    assert result.entries == MIGRATIONS[capture]["entries"] | {"damaged": 0}
    assert "foreign-prefix" in {found.rule for found in result.findings}


@pytest.mark.parametrize("paths", [False, True])
def test_events_alone_migrate_a_store_as_far_as_they_show_every_field(kvaudit, tmp_path, paths):
    capture, plan = "vllm-0.30-store", tmp_path / "plan.jsonl"
    adapters = {line["lora_name"]: line["lora_path"] for line in read_lines(log(capture))}
    given = [f"--adapter-path={name}={path}" for name, path in adapters.items() if name and paths]
    options = "--events", events(capture), *given, "--to", "vllm@0.31", "--entries", plan
    assert kvaudit("migrate", CAPTURES / capture / "store", *options, "--dry-run").code == 0

    carried = {line["new_name"]: [line["name"]] for line in read_lines(plan) if line["new_name"]}
    expected = MIGRATIONS[capture]["result"]
    # A silent hit leaves no event, so its block has one claimant, who did write it.
    assert len(carried.keys() - expected.keys()) <= 1
    assert (carried.items() >= expected.items()) == paths


def test_sglang_events_beside_a_log_change_no_status_of_a_store():
    store, requests = CAPTURES / "sglang-0.5.23-file/store", log("sglang-0.5.23-file")
    logs = [requests, log("sglang-0.5.23-events")]
    with_events = audit(store, requests=logs, events=events("sglang-0.5.23-events"))
    without = audit(store, requests=logs)
    assert (with_events.entries, with_events.result.doubts) == (
        without.entries,
        without.result.doubts,
    )


def test_vllm_events_do_not_vouch_for_lmcaches_tags(tmp_path):
    capture = "lmcache-0.5.6-fs-sha256_cbor"
    tokens = next(line for line in read_lines(log(capture)) if not line.get("tags"))["tokens"][:16]
    stored = {"type": "BlockStored", "block_hashes": [1], "parent_block_hash": None}
    stored |= {"token_ids": tokens, "block_size": 16, "lora_id": None, "lora_name": None}
    stored |= {"medium": "GPU", "extra_keys": [None], "group_idx": 0}
    stream = write_batches(tmp_path / "events.msgpack", [[0.0, [stored], 0]])
    result = audit(CAPTURES / capture / "store", events=stream).result
    assert result.entries["sound"] == 1
    assert result.actions["invalidate"] == result.entries["total"]


def test_a_stream_is_read_only(kvaudit, tmp_path):
    run = kvaudit(
        "migrate", events("vllm-0.30-clean"), "--to", "vllm@0.31", "--out", tmp_path / "x"
    )
    assert run.code == 2
    assert "--dry-run --entries" in run.err


def test_a_log_given_as_events_is_refused(kvaudit, tmp_path):
    requests = write_lines(tmp_path / "requests.jsonl", [{"tokens": [1], "salt": "hunter2"}])
    run = kvaudit("scan", CAPTURES / "vllm-0.30-store/store", "--events", requests)
    assert run.code == 2
    assert "hunter2" not in run.words


@pytest.mark.parametrize("form", ["text", "json", "sarif", "junit", "html"])
def test_no_salt_of_a_stream_reaches_a_report(kvaudit, form):
    run = kvaudit("scan", events("sglang-0.5.18-events"), "--format", form)
    assert run.code == 1
    assert "tenant-" not in run.words


@pytest.mark.parametrize(
    ("stream", "release", "scheme"),
    [
        (events("sglang-0.5.23-events"), "sglang@0.5.23", "sglang-0.5.23-events"),
        (events("sglang-0.5.23-events-dynamo"), "sglang@0.5.23", "sglang-0.5.22-events-dynamo"),
        (TRTLLM / "scope-u32.v2_sha256_64.json", "trtllm@1.3.0rc25", "trtllm-v2-event-64"),
        (TRTLLM / "scope-u32.v1_block_key.json", "trtllm@1.3.0rc25", "trtllm-v2-event-v1"),
    ],
)
def test_a_release_stands_for_whichever_hashes_it_was_set_to_send(stream, release, scheme):
    options = {"from_scheme": release, "to_scheme": release}
    result = audit(stream, requests=stream.with_name("requests.jsonl"), **options).result
    assert (result.from_scheme, result.to_scheme, result.coverage) == (scheme, scheme, 1)


def test_files_are_never_renamed_to_event_hashes(kvaudit):
    options = "--to", "sglang-0.5.23-events", "--dry-run"
    run = kvaudit("migrate", *store_and_log("sglang-0.5.19-file"), *options)
    assert (run.code, "event hashes" in run.words) == (2, True)


def test_a_shared_event_hash_is_not_called_a_bad_page(kvaudit):
    assert "must not be served" not in kvaudit("scan", events("sglang-0.5.10-events")).words
    assert "must not be served" in kvaudit("scan", events("vllm-0.30-collision")).words


@pytest.mark.parametrize(
    ("capture", "options", "words"),
    [
        ("sglang-0.5.23-file", (), "Upgrading does not fix it"),
        (
            "vllm-0.30-store",
            ("--to", "vllm@0.30"),
            "Staying on vllm-0.29 (vLLM 0.29 to 0.30) does not fix it",
        ),
    ],
)
def test_nobody_is_told_of_an_upgrade_to_the_scheme_in_use(kvaudit, capture, options, words):
    assert words in kvaudit("scan", *store_and_log(capture), *options).words


def test_no_migration_is_suggested_for_files_that_a_restart_kills(kvaudit):
    run = kvaudit("scan", *store_and_log("lmcache-0.5.6-disk"))
    assert ("never reads its .pt" in run.words, "kvaudit migrate" in run.words) == (
        True,
        False,
    )
