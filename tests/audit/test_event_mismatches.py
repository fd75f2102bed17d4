"""Streams that contradict themselves, from every engine, as a target and beside a store."""

import json
from copy import deepcopy

import msgpack
import pytest

from tests.audit.announcers import write_sglang_store, write_trtllm
from tests.audit.caches import BLOCK, audit, keys, migrate, request, write_store
from tests.captures import CAPTURES
from tests.evidence.events.batches import is_event_file, read_events

SERVED = [request({}, number, number + 20, number + 40) for number in range(1, 9)]
VLLM = {"lora_name": None, "group_idx": 0, "kv_cache_spec_kind": "full_attention"}
ENGINES = {
    "vllm-0.31": VLLM,
    "sglang-0.5.23-events": {},
    "trtllm-v2-event-64": {"lora_name": None},
}


def stored(scheme, record):
    chain = [bytes.fromhex(key)[-8:] for key in keys(scheme, record)]
    is_vllm = scheme.startswith("vllm")
    return {
        "type": "BlockStored",
        "block_hashes": [int.from_bytes(key, "big", signed=not is_vllm) for key in chain],
        "parent_block_hash": None,
        "token_ids": list(record["tokens"]),
        "block_size": BLOCK,
        "lora_id": None,
        "medium": "GPU",
        **ENGINES.get(scheme, {}),
        **({"extra_keys": [None] * len(chain)} if is_vllm else {}),
    }


def middle(event, **changes):
    """The event's second block alone."""
    first, second, _ = event["block_hashes"]
    block = {"block_hashes": [second], "token_ids": event["token_ids"][BLOCK : 2 * BLOCK]}
    extra = {"extra_keys": [None]} if "extra_keys" in event else {}
    return event | block | extra | {"parent_block_hash": first} | changes


def write(path, events):
    path.write_bytes(b"".join(msgpack.packb([0.0, [event], 0]) for event in events))
    return path


def mismatch_lines(result):
    findings = (found for found in result.findings if found.rule == "event-mismatch")
    return [place.line for found in findings for place in found.locations]


# Each contradicts the earlier event about the first request's second block.
CONTRADICTIONS = {
    "a token too many": lambda e: middle(e[0], token_ids=[1] * (BLOCK + 1)),
    "a token too few": lambda e: middle(e[0], token_ids=[1] * (BLOCK - 1)),
    "a block too many": lambda e: middle(e[0], token_ids=[1] * 2 * BLOCK),
    "no tokens": lambda e: middle(e[0], token_ids=[]),
    "a hash too many": lambda e: middle(e[0], block_hashes=e[0]["block_hashes"][1:]),
    "other tokens": lambda e: middle(e[0], token_ids=[1] * BLOCK),
    "other tokens in a tier": lambda e: middle(e[0], token_ids=[1] * BLOCK, medium="CPU"),
    "another block size": lambda e: middle(e[0], token_ids=[1, 1], block_size=2),
    "another parent": lambda e: middle(e[0], parent_block_hash=e[1]["block_hashes"][0]),
    "an unknown parent": lambda e: middle(e[0], parent_block_hash=5),
    "no parent": lambda e: middle(e[0], parent_block_hash=None),
    "its own parent": lambda e: middle(e[0], parent_block_hash=e[0]["block_hashes"][1]),
}


@pytest.mark.parametrize("odd", CONTRADICTIONS.values(), ids=list(CONTRADICTIONS))
@pytest.mark.parametrize("scheme", ENGINES)
def test_a_disputed_hash_is_not_sound_and_the_rest_is(tmp_path, scheme, odd):
    events = [stored(scheme, record) for record in SERVED]
    scanned = audit(write(tmp_path / "events", [*events, odd(events)]), SERVED)
    result, chain = scanned.result, [key[-16:] for key in keys(scheme, SERVED[0])]
    assert {found.rule for found in result.findings} == {"event-mismatch"}
    assert (mismatch_lines(result), result.exit_code()) == ([len(events) + 1], 1)
    assert scanned.of("status", chain[:2]) == ["sound", "shared"]
    assert scanned.of("action", chain[1:]) == ["invalidate"] * 2
    assert (result.entries["sound"], result.coverage) == (3 * len(SERVED) - 2, 1)


@pytest.mark.parametrize("odd", CONTRADICTIONS.values(), ids=list(CONTRADICTIONS))
def test_a_disputed_page_of_a_store_is_not_carried(tmp_path, odd):
    events = [stored("vllm-0.31", record) for record in SERVED]
    stream = write(tmp_path / "events", [*events, odd(events)])
    store = write_store(tmp_path / "store", "vllm-0.31", SERVED)
    plan = migrate(store, None, "vllm-0.31", events=stream, dry_run=True)
    assert mismatch_lines(plan.result) == [len(events) + 1]
    assert plan.of("action", keys("vllm-0.31", SERVED[0])) == ["keep", "invalidate", "invalidate"]
    assert plan.result.actions["invalidate"] == 2


def test_a_disputed_page_is_tainted_if_the_stores_keys_are_not_the_event_hashes(tmp_path):
    served = [record | {"salt": "red"} for record in SERVED]
    events = [stored("sglang-0.5.23-events", r) | {"cache_salt": "red"} for r in served]
    stream = write(tmp_path / "events", [*events, CONTRADICTIONS["other tokens"](events)])
    scanned = audit(write_sglang_store(tmp_path / "store", "sglang-0.5.20", served), events=stream)
    assert scanned.of("status", keys("sglang-0.5.20", served[0])) == ["sound", "tainted", "tainted"]
    assert scanned.result.entries["sound"] == 3 * len(served) - 2


@pytest.mark.parametrize(
    ("odd", "cause"),
    [("no tokens", "token-count"), ("no parent", "two-parents"), ("other tokens", "two-contents")],
)
def test_the_finding_needs_no_scheme_and_has_a_fixed_cause(tmp_path, odd, cause):
    events = [stored("vllm-0.31:seed=12345", record) | VLLM for record in SERVED]
    result = audit(write(tmp_path / "events", [*events, CONTRADICTIONS[odd](events)])).result
    assert [finding.cause for finding in result.findings] == [cause]
    assert (result.from_scheme, mismatch_lines(result)) == (None, [len(events) + 1])


@pytest.mark.parametrize("size", [2, 8])
@pytest.mark.parametrize("place", [0, len(SERVED)])
@pytest.mark.parametrize("scheme", ENGINES)
def test_one_event_with_another_block_size_leaves_the_rest_explained(tmp_path, scheme, place, size):
    events = [stored(scheme, record) for record in SERVED]
    odd = events[0] | {"block_hashes": [1, 2, 3], "block_size": size, "token_ids": [7] * 3 * size}
    events.insert(place, odd)
    result = audit(write(tmp_path / "events", events)).result
    assert (result.block_size, result.entries["unknown"], result.findings) == (BLOCK, 3, ())


def test_large_blocks_and_one_partial_entry_agree_and_show_the_hashed_size(tmp_path):
    events = [stored("vllm-0.31", record) for record in SERVED]
    large = [
        middle(event, token_ids=event["token_ids"][: 2 * BLOCK], parent_block_hash=None)
        | {"block_size": 2 * BLOCK}
        for event in events
    ]
    result = audit(write(tmp_path / "events", [*large, middle(events[0])]), SERVED).result
    assert (result.block_size, result.coverage, result.findings) == (BLOCK, 1, ())


@pytest.mark.parametrize(
    "changes",
    [
        {"kv_cache_spec_kind": "sliding_window", "group_idx": 1, "token_ids": [1] * 2 * BLOCK},
        {"kv_cache_spec_kind": None, "token_ids": [1] * 2 * BLOCK},
        {"medium": "CPU", "token_ids": [], "parent_block_hash": None},
        {"medium": "CPU", "token_ids": [], "block_size": 0},
        {"medium": "CPU"},
        {},
    ],
)
def test_skipped_blocks_placeholders_and_repeats_are_no_mismatch(tmp_path, changes):
    event = stored("vllm-0.31", SERVED[0])
    stream = read_events(write(tmp_path / "events", [event, middle(event, **changes)]))
    assert (stream.mismatches, stream.gaps) == ((), ())


@pytest.mark.parametrize(
    ("scheme", "count"), [("sglang-0.4.10-events", 0), ("sglang-0.5.6-events", 1)]
)
def test_two_parents_count_only_where_hashes_are_chained(tmp_path, scheme, count):
    pages = []
    for record in request({}, 1, 3), request({}, 2, 3):
        hashes, tokens = stored(scheme, record)["block_hashes"], record["tokens"]
        pages.append(["BlockStored", hashes[:1], None, tokens[:BLOCK], BLOCK, None])
        pages.append(["BlockStored", hashes[1:], hashes[0], tokens[BLOCK:], BLOCK, None])
    pages[3][1] = pages[1][1]
    assert len(read_events(write(tmp_path / "events", pages), engine="sglang").mismatches) == count


@pytest.mark.parametrize(
    "change",
    [
        lambda blocks: blocks[1]["tokens"].append({"token_id": 1}),
        lambda blocks: blocks[1]["tokens"].pop(),
        lambda blocks: blocks[1]["tokens"].reverse(),
        lambda blocks: blocks.pop(0),
    ],
)
@pytest.mark.parametrize("again", [False, True])
def test_trtllms_json_events(tmp_path, change, again):
    scheme, served = "trtllm-v2-scope-u32", [*SERVED, {"tokens": [9] * (BLOCK + 1)}]
    path = write_trtllm(tmp_path / "events", scheme, served)
    first, *others = json.loads(path.read_text())
    odd = deepcopy(first)
    change(odd["data"]["blocks"])
    events = [*[first] * again, *others, odd]
    path.write_text(json.dumps([e | {"event_id": n} for n, e in enumerate(events)]))
    scanned = audit(path, served)
    lengths = {len(block["tokens"]) for block in odd["data"]["blocks"]}
    is_wrong = again or lengths != {BLOCK}
    assert set(mismatch_lines(scanned.result)) == ({len(events)} if is_wrong else set())
    assert (scanned.of("status", keys(scheme, SERVED[0])[1:2]) == ["shared"]) == is_wrong
    assert (scanned.result.block_size, scanned.result.coverage) == (BLOCK, 1)


def test_no_capture_contradicts_itself():
    files = list(filter(is_event_file, CAPTURES.glob("*/*")))
    assert len(files) > 30
    assert [file for file in files if read_events(file).mismatches] == []
