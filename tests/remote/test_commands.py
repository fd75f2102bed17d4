"""The commands on real servers, filled with what the engines' connectors wrote."""

import json
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest

import kvaudit as api
from tests.captures import read_lines
from tests.remote import servers
from tests.remote.captures import FLAT_L2, L2, PAIRS, SGLANG, VLLM, on

EVERY = on(
    ("redis", PAIRS),
    ("redis", L2),
    ("cluster", PAIRS),
    ("s3", FLAT_L2),
    ("s3", VLLM),
    ("mooncake", SGLANG),
    names="store, capture",
)
OTHERS = {"cart:7": b"1", "ann@example.org": b"2", "site/metadata": b"3", "5a" * 32: b"4"}


@EVERY
def test_a_migration_from_scan_to_purge(kvaudit, store, capture):
    url = capture.into(store)
    store.load(OTHERS)
    scan = kvaudit("verify", url, *capture.log, "--format", "json")
    assert (scan.code, scan.json["target"], scan.json["coverage"]) == (1, url, 1)
    assert capture.truth["entries"].items() <= scan.json["entries"].items()

    assert kvaudit("migrate", url, *capture.migration, "--dry-run").code == 0
    assert store.dump() == capture.objects | OTHERS

    done = kvaudit("migrate", url, *capture.migration)
    assert (done.code, store.live()) == (0, capture.migrated | OTHERS)
    assert "tenant-" not in done.words
    assert "another process" not in done.words
    assert "already did this" in kvaudit("migrate", url, *capture.migration).words

    assert kvaudit("rollback", url).code == 0
    assert store.dump() == capture.objects | OTHERS

    assert kvaudit("migrate", url, *capture.migration).code == 0
    assert kvaudit("purge", url).code == 0
    assert store.dump() == capture.migrated | OTHERS
    assert kvaudit("rollback", url).code == 2


@on(("redis", PAIRS), ("s3", VLLM), ("mooncake", SGLANG), names="store, capture")
def test_receipts_count_what_left_the_server(kvaudit, store, capture):
    url, receipt = capture.into(store), Path("receipt.json")
    removal = "--adapter", "chat", "--in-place", "--receipt", receipt
    assert kvaudit("invalidate", url, *capture.evidence, *removal).code == 0
    gone = [capture.objects[name] for name in capture.objects.keys() - store.names()]
    counts = {"target": url, "entries": len(gone), "bytes": sum(map(len, gone))}
    assert gone
    assert (counts | {"kept_in": "quarantine"}).items() <= json.loads(receipt.read_text()).items()
    receipt.unlink()
    assert kvaudit("purge", url, "--receipt", receipt).code == 0
    assert (counts | {"erased": True}).items() <= json.loads(receipt.read_text()).items()


def test_the_inventory_and_the_python_api(store):
    url = L2.into(store)
    inventory = api.scan(url).inventory
    assert (inventory.models, inventory.entries) == (("acme/tiny-llm",), len(L2.objects))
    assert inventory.bytes == sum(map(len, L2.objects.values()))
    options = {"to_scheme": "lmcache-mp@0.5.6", "engine": "none", "trust_log": True}
    api.migrate(url, requests=L2.folder / "requests.jsonl", in_place=True, journal="j", **options)
    assert store.live() == L2.migrated
    assert api.rollback(url, journal="j").restored == len(L2.objects)


def test_suggested_commands_run_as_printed(kvaudit, store):
    def suggested(run, command):
        text = run.out.replace("\\\n", " ")
        return shlex.split(text[text.rindex(f"kvaudit {command} redis://") :].splitlines()[0])[1:]

    scan = kvaudit("scan", L2.into(store), *L2.evidence, "--journal", "my journals")
    migration = kvaudit(*suggested(scan, "migrate"))
    assert store.live() == L2.migrated
    assert kvaudit("rollback", store.url).code == 2
    assert kvaudit(*suggested(migration, "rollback")).code == 0
    assert store.dump() == L2.objects


def test_a_url_from_the_projects_file_stays_a_url(kvaudit, store):
    Path("kvaudit.toml").write_text(f'target = "{L2.into(store)}"\n')
    run = kvaudit("scan", *L2.evidence, "--format", "sarif")
    category = run.json["runs"][0]["automationDetails"]["id"]
    assert category == f"kvaudit/scan/redis/127.0.0.1%3A{store.port}/"


@on("redis", "cluster")
def test_expiry_times_stay(kvaudit, store):
    url, deadline = L2.into(store), int(time.time() + 3600) * 1000
    expiring, lasting = list(L2.new_names)[:2]
    store.client.pexpireat(expiring, deadline)
    kvaudit("migrate", url, *L2.migration)
    assert [store.client.pexpiretime(L2.new_names[n]) for n in (expiring, lasting)] == [
        deadline,
        -1,
    ]
    kvaudit("rollback", url)
    assert [store.client.pexpiretime(name) for name in (expiring, lasting)] == [deadline, -1]


@on("cluster")
def test_any_node_finds_the_journal(kvaudit, store):
    kvaudit("migrate", L2.into(store), *L2.migration)
    assert kvaudit("rollback", store.other_url).code == 0
    assert store.dump() == L2.objects


@on(
    ("redis", PAIRS, "metadata"),
    ("redis", PAIRS, "kv_bytes"),
    ("redis", SGLANG, "_v"),
    names="store, capture, ending",
)
def test_half_a_pair_is_set_aside(kvaudit, store, capture, ending):
    url, evicted = capture.into(store), capture.last_carried(ending)
    store.delete([evicted])
    assert "other half" in kvaudit("migrate", url, *capture.migration).words
    pair = {
        new for old, new in capture.new_names.items() if old.startswith(evicted[: -len(ending)])
    }
    assert len(pair) == 2
    assert capture.migrated.keys() - store.live().keys() == pair


def test_a_header_of_the_wrong_size_is_damaged(kvaudit, store):
    url, header = PAIRS.into(store), PAIRS.last_carried("metadata")
    store.load({header: PAIRS.objects[header] + b"odd"})
    assert kvaudit("scan", url, *PAIRS.evidence, "--format", "json").json["entries"]["damaged"] == 2


@on(("redis", PAIRS, "kv_bytes"), ("redis", L2, ""), names="store, capture, ending")
@pytest.mark.parametrize("size", [0, 100, 1024])
def test_a_value_of_the_wrong_size_is_damaged(kvaudit, store, capture, ending, size):
    url = capture.into(store)
    store.load({capture.last_carried(ending): b"x" * size})
    run = kvaudit("scan", url, *capture.evidence, "--format", "json")
    assert run.json["entries"]["damaged"] == 2  # with its other half, or its other rank


def test_two_engines_need_only(kvaudit, store):
    url = L2.into(store)
    store.load(SGLANG.objects)
    for capture in (L2, SGLANG):
        run = kvaudit("migrate", url, *capture.migration)
        assert (run.code in (2, 3), "--only" in run.err) == (True, True)
    run = kvaudit("migrate", url, *L2.migration, "--only", "acme/")
    assert "another process" not in run.words
    assert store.live() == L2.migrated | SGLANG.objects


@on("s3")
def test_a_flattened_model_needs_its_name(kvaudit, store):
    url = FLAT_L2.into(store)
    for option in ((), ("--model-name", "acme/other")):
        run = kvaudit("migrate", url, *FLAT_L2.upgrade, "--in-place", *option)
        assert (run.code, "--model-name" in run.err) == (3, True)
    assert store.dump() == FLAT_L2.objects


@on("s3")
def test_names_that_obstore_cannot_write_are_refused(kvaudit, store):
    objects = {f"_{name}": data for name, data in FLAT_L2.objects.items()}
    store.load(objects)
    model = "--model-name", "/acme_labs/tiny_llm"
    run = kvaudit("migrate", store.url, *FLAT_L2.upgrade, "--in-place", *model)
    assert (run.code, "starts with /" in run.words, store.dump()) == (2, True, objects)


@on("s3")
def test_a_versioned_bucket_is_not_called_erased(kvaudit, store):
    bucket = servers.S3(store.port, "versioned")
    bucket.client.create_bucket(Bucket=bucket.bucket)
    enabled = {"Status": "Enabled"}
    bucket.client.put_bucket_versioning(Bucket=bucket.bucket, VersioningConfiguration=enabled)
    url = VLLM.into(bucket)
    assert kvaudit("invalidate", url, *VLLM.evidence, "--adapter", "chat", "--in-place").code == 0
    assert "keeps versions" in kvaudit("purge", url, "--receipt", "receipt.json").words
    receipt = json.loads(Path("receipt.json").read_text())
    assert (receipt["erased"], receipt["kept_in"]) == (False, "versions")


def test_redis_does_not_flatten_a_model(kvaudit, store):
    url = FLAT_L2.into(store)
    assert kvaudit("migrate", url, *FLAT_L2.upgrade, "--in-place").code == 0
    assert store.live() == {n.replace("/", "_"): data for n, data in FLAT_L2.migrated.items()}


def test_rate_spaces_the_operations(kvaudit, store, monkeypatch):
    url, now = L2.into(store), [0.0]
    clock = type(
        "Clock",
        (),
        {"monotonic": lambda: now[0], "sleep": lambda s: now.__setitem__(0, now[0] + s)},
    )
    monkeypatch.setattr("kvaudit.stores.remote.server.time", clock)
    before = store.client.info("stats")["total_commands_processed"]
    assert kvaudit("migrate", url, *L2.migration, "--rate", 50).code == 0
    sent = store.client.info("stats")["total_commands_processed"] - before
    assert 0.9 * sent < 50 * now[0] <= sent


def test_a_killed_run_is_a_doubt_until_it_is_finished(kvaudit, store, monkeypatch):
    url = PAIRS.into(store)
    command = [sys.executable, "-m", "kvaudit", "migrate", url, *map(str, PAIRS.migration)]
    with store.cutter.after(220), subprocess.Popen(command) as process:
        monkeypatch.setattr(store.cutter, "before_cut", process.kill)
    assert process.returncode == -9
    assert store.live() not in (PAIRS.objects, PAIRS.migrated)
    assert "half-migrated" in kvaudit("scan", url, *PAIRS.evidence).words
    assert kvaudit("purge", url).code == 2
    assert kvaudit("invalidate", url, *PAIRS.evidence, "--unknown", "--in-place").code == 2
    assert "finished an interrupted run" in kvaudit("migrate", url, *PAIRS.migration).words
    assert store.live() == PAIRS.migrated


def test_rollback_says_what_it_could_not_restore(kvaudit, store):
    url = L2.into(store)
    kvaudit("migrate", url, *L2.migration)
    evicted, taken = list(L2.new_names)[:2]
    store.delete([L2.new_names[evicted]])
    store.load({taken: b"newer"})
    run = kvaudit("rollback", url)
    assert (run.code, "evicted: 1." in run.words, "their names: 1." in run.words) == (0, True, True)
    assert store.live() == {n: d for n, d in L2.objects.items() if n != evicted} | {taken: b"newer"}
    assert "Erased 1 quarantined object" in kvaudit("purge", url).words


def test_a_rollback_on_a_flushed_server_does_not_say_that_nothing_was_removed(kvaudit, store):
    kvaudit("migrate", L2.into(store), *L2.migration)
    store.wipe()
    run = kvaudit("rollback", store.url)
    assert (run.code, f"evicted: {len(L2.objects)}." in run.words, run.err) == (0, True, "")


def test_each_spelling_of_a_url_finds_its_journal(kvaudit, store):
    kvaudit("migrate", L2.into(store), *L2.migration)
    assert kvaudit("rollback", f"{store.url}/1").code == 2
    assert kvaudit("rollback", f"REDIS://LocalHost:{store.port}/00").code == 0
    assert store.dump() == L2.objects


@on("s3")
def test_a_purge_above_the_prefix_is_refused(kvaudit, store):
    kvaudit("invalidate", VLLM.into(store), *VLLM.evidence, "--adapter", "chat", "--in-place")
    run = kvaudit("purge", store.url)
    assert (run.code, "a prefix in it has" in run.words) == (2, True)


def test_a_damaged_journal_changes_nothing(kvaudit, store):
    kvaudit("migrate", L2.into(store), *L2.migration)
    (journal,), migrated = Path().rglob("journal"), store.dump()
    assert not journal.stat().st_mode & 0o077
    journal.write_bytes(journal.read_bytes().replace(b"@0@", b"@1@", 1))
    run = kvaudit("rollback", store.url)
    assert (run.code, "damaged" in run.err, store.dump()) == (2, True, migrated)


@pytest.mark.parametrize("capture", [PAIRS, L2, FLAT_L2, VLLM, SGLANG])
@pytest.mark.parametrize("columns", ["", "2026-01-02 03:04:05        512 "])
def test_a_listing_gives_the_same_plan(kvaudit, capture, columns):
    names = [*capture.objects, *OTHERS, ".kvaudit/0123456789abcdef/" + "0" * 30]
    Path("names").write_text("".join(f"{columns}{name}\n" for name in names))
    options = [word for word in capture.migration if word != "--in-place"]
    assert kvaudit("migrate", "names", *options, "--dry-run", "--entries", "plan").code == 0
    plan = {row["name"]: row["new_name"] for row in read_lines(Path("plan")) if row["new_name"]}
    assert plan == capture.new_names


@pytest.mark.parametrize("spelling", ["{}:{}", "{{{}}}:{}"])
def test_valkeys_pairs_keep_their_form(kvaudit, store, spelling):
    def respelled(objects):
        return {spelling.format(name[:-8], name[-8:]): data for name, data in objects.items()}

    store.load(respelled(PAIRS.objects))
    assert "does not read these pairs" in kvaudit("migrate", store.url, *PAIRS.migration).words
    assert store.live() == respelled(PAIRS.migrated)


@on("redis", "s3")
def test_single_keys_with_awkward_tags(kvaudit, store):
    """The tag holds a slash, which a bucket's connector flattens, and ends like a pair's header."""
    tag = "a/b metadata"
    spell = (lambda name: name.replace("/", "_")) if store.url.startswith("s3") else str

    def single(objects):
        bodies = {name[:-8]: data for name, data in objects.items() if name.endswith("kv_bytes")}
        return {spell(name.replace("tenant-birch", tag)): data for name, data in bodies.items()}

    Path("log").write_text(
        (PAIRS.folder / "requests.jsonl").read_text().replace("tenant-birch", tag)
    )
    store.load(single(PAIRS.objects))
    assert kvaudit("migrate", store.url, "--requests", "log", *PAIRS.migration[2:]).code == 0
    assert store.live() == single(PAIRS.migrated)
