"""A ledger gives the statuses, findings and plans of the log that it was made from."""

import json
from pathlib import Path
from uuid import NAMESPACE_URL, uuid5

import pytest

import kvaudit
from tests.captures import CAPTURES, FIXTURES, read_lines

STORE = CAPTURES / "vllm-0.30-store/store"
ROWS = read_lines(STORE.with_name("requests.jsonl"))
TARGETS = sorted(
    str(path.relative_to(CAPTURES))
    for pattern in ("*/store", "*/*.msgpack", "trtllm*/*.v[12]*.json")
    for path in CAPTURES.glob(pattern)
    if "lmcache" not in path.parent.name and "random-root" not in path.parent.name
)
TOKENS = list(range(100, 140))


def write_log(rows, folder="log"):
    """Its first line is blank, so that each request has the line number that a ledger gives it."""
    log = Path(folder, "requests.jsonl")
    log.parent.mkdir()
    log.write_text("".join(f"\n{json.dumps(row)}" for row in rows))
    return log


def convert(log, scheme="vllm@0.30", block_size=16):
    Path("ledger").mkdir()
    output = Path("ledger", log.name)
    kvaudit.ledger(scheme, requests=log, block_size=block_size, output=output)
    return output


def outcome(command, target, evidence, **options):
    result = command(target, requests=evidence, entries="entries.jsonl", **options)
    said = repr((result.findings, result.exposures)).replace("'ledger/", "'log/")
    facts = "from_scheme to_scheme block_size schemes namespaces requests needs_trust verdict"
    plan = read_lines(Path("entries.jsonl"))
    return said, plan, {name: getattr(result, name) for name in facts.split()}


@pytest.mark.parametrize("name", TARGETS)
def test_on_every_capture(name):
    target = CAPTURES / name
    log = write_log(read_lines(target.with_name("requests.jsonl")))
    wanted = outcome(kvaudit.scan, target, log)
    ledger = convert(log, wanted[2]["from_scheme"], wanted[2]["block_size"])
    assert outcome(kvaudit.scan, target, ledger) == wanted


def test_the_sample_of_version_1():
    """The prompts need its key, so this holds only while every digest is computed as it was."""
    sample, log = FIXTURES / "ledgers/v1", write_log(ROWS)
    assert outcome(kvaudit.scan, STORE, sample)[1:] == outcome(kvaudit.scan, STORE, log)[1:]
    both = outcome(kvaudit.scan, STORE, [sample, log])
    assert both[1] == outcome(kvaudit.scan, STORE, log)[1]
    assert both[2]["namespaces"] == 10


@pytest.mark.parametrize(
    ("scheme", "first", "second", "rules"),
    [
        ("vllm@0.30", {"salt": "a"}, {"lora_name": "a", "lora_path": "p"}, 1),
        ("vllm@0.30", {"salt": "b"}, {"lora_name": "a", "lora_path": "p"}, 0),
        ("vllm@0.30", {"salt": ""}, {}, 0),
        ("vllm@0.30", {"tags": {"a": "b"}}, {"tags": {"a": "c"}}, 2),
        ("sglang@0.5.23", {"extra_key": "ab", "lora_id": "c"}, {"extra_key": "abc"}, 1),
        ("untagged", {"lora_id": 1, "salt": 2}, {"salt": 1, "lora_id": 2}, 3),
    ],
)
def test_collisions_that_have_not_happened_yet(scheme, first, second, rules):
    log = write_log([{"tokens": TOKENS, **first}, {"tokens": TOKENS[::-1], **second}])
    options = {"from_scheme": scheme, "block_size": 16}
    wanted = outcome(kvaudit.scan, None, log, **options)
    assert wanted[0].count("Finding(") == rules
    ledger = convert(log, scheme)
    Path("ledger/ledger.key").unlink()
    assert outcome(kvaudit.scan, None, ledger) == wanted


def test_a_collision_between_a_ledger_and_a_log_that_has_not_happened_yet():
    ledger = convert(write_log([{"tokens": TOKENS, "extra_key": "abc"}]), "sglang@0.5.23")
    log = write_log([{"tokens": TOKENS[::-1], "extra_key": "ab", "lora_id": "c"}], "other")
    (finding,) = kvaudit.scan(requests=[ledger, log]).findings
    assert finding.rule == "namespace-collision"


@pytest.mark.parametrize("capture", ["vllm-0.30-store", "vllm-0.31-store-upgraded"])
def test_a_dropped_salt(capture):
    store = CAPTURES / capture / "store"
    rows = read_lines(store.with_name("requests.jsonl"))
    log = write_log([{**row, "salt": row["salt"] or "never arrived"} for row in rows])
    wanted = outcome(kvaudit.scan, store, log)
    assert "field-dropped" in wanted[0]
    assert outcome(kvaudit.scan, store, convert(log)) == wanted


@pytest.mark.parametrize("field", ["weight_version", "prompt_embeds"])
def test_inputs_that_keys_leave_out(field):
    log = write_log([*({**row, field: "one"} for row in ROWS), {**ROWS[0], field: "other"}])
    wanted = outcome(kvaudit.scan, STORE, log)
    assert field in wanted[0]
    assert outcome(kvaudit.scan, STORE, convert(log)) == wanted


def test_an_adapter_without_a_path():
    log = write_log([{**row, "lora_path": None} for row in ROWS])
    ledger = convert(log)
    assert outcome(kvaudit.scan, STORE, ledger) == outcome(kvaudit.scan, STORE, log)
    with pytest.raises(kvaudit.NotEnoughEvidence, match="adapter's pages would be lost"):
        kvaudit.migrate(STORE, requests=ledger, to_scheme="vllm@0.31", trust_log=True, out="new")


def test_beside_a_log_and_events():
    events = STORE.with_name("events.msgpack")
    wanted = outcome(kvaudit.scan, STORE, write_log(ROWS, "whole"), events=events)
    parts = [convert(write_log(ROWS[::2])), write_log(ROWS[1::2], "odd")]
    assert outcome(kvaudit.scan, STORE, parts, events=events)[1:] == wanted[1:]


@pytest.mark.parametrize(
    "selector",
    [
        {"adapters": "acme"},
        {"salt_files": "salts"},
        {"prompts": "prompts/requests.jsonl"},
        {"unknown": True},
    ],
    ids=lambda selector: next(iter(selector)),
)
def test_each_selector(selector):
    Path("salts").write_text("tenant-red\n")
    write_log([row for row in ROWS if row["salt"] == "tenant-red"][:1], "prompts")
    log = write_log(ROWS[:-2])
    wanted = outcome(kvaudit.invalidate, STORE, log, dry_run=True, **selector)
    assert {line["action"] for line in wanted[1]} == {"keep", "invalidate"}
    assert outcome(kvaudit.invalidate, STORE, convert(log), dry_run=True, **selector) == wanted


def test_a_dtype_changes_names_and_no_key():
    store = CAPTURES / "sglang-0.5.23-file/store"
    log = write_log(read_lines(store.with_name("requests.jsonl")))
    options = {"to_scheme": "sglang@1.0.1:dtype=bfloat16", "dry_run": True, "same_layout": True}
    wanted = outcome(kvaudit.migrate, store, log, **options)
    assert outcome(kvaudit.migrate, store, convert(log, "sglang@0.5.23"), **options) == wanted


@pytest.mark.parametrize("key", ["joined", "start-up id"])
def test_storage_keys_that_collide_behind_an_event_stream(key):
    """SGLang's event hashes keep these two apart, and its storage keys do not."""
    events = CAPTURES / "sglang-0.5.23-events/events.msgpack"
    rows = [{"extra_key": "ab", "lora_id": "c"}, {"extra_key": "abc"}]
    if key == "start-up id":
        own = uuid5(NAMESPACE_URL, "new\0/new").hex
        rows = [{"lora_name": "new", "lora_path": "/new"}, {"extra_key": own}]
    more = ({"tokens": TOKENS[n:], "salt": "theirs", **row} for n, row in enumerate(rows))
    log = write_log([*read_lines(events.with_name("requests.jsonl")), *more])
    wanted = outcome(kvaudit.scan, events, log)
    ledger = convert(log, wanted[2]["from_scheme"], wanted[2]["block_size"])
    assert outcome(kvaudit.scan, events, ledger) == wanted
