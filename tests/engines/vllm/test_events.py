"""vLLM's events."""

from functools import partial

import pytest

from kvaudit.core.columns import NONE
from kvaudit.core.records import LOST
from kvaudit.core.request import Media
from kvaudit.engines.catalog import get_scheme
from tests.evidence.events import batches
from tests.evidence.events.batches import (
    ACME,
    array,
    assert_keys_come_back,
    numbers,
    removed,
    scopes,
    vectors,
    vllm,
)


@pytest.fixture
def read(tmp_path):
    return partial(batches.read, tmp_path)


def test_untagged_items_are_known_by_their_place(read):
    stream = read(
        vllm([1, 2], first=[["image", 1], "acme"], **ACME),
        vllm([3], first=["acme"]),
        vllm([4], **ACME),
        adapter_paths={"acme": "/a"},
    )
    adapter = {"lora_name": "acme", "lora_path": "/a", "lora_id": 1}
    both = ({**adapter, "salt": "acme"}, set())
    assert scopes(stream) == [both, both, ({"salt": "acme"}, set()), (adapter, set())]
    assert list(scopes(stream)[0][0]) == ["lora_name", "lora_path", "lora_id", "salt"]
    assert stream.records.media == {0: (Media("image", 1, 1),)}
    assert stream.notes == ()


def test_a_salt_is_inherited_only_under_the_same_adapter(read):
    stream = read(
        vllm([1], first=["acme"]), vllm([2], 1), vllm([3], 1, **ACME), vllm([4], 3, **ACME)
    )
    assert stream.records.parent.tolist() == [NONE, 0, 0, 2]
    assert scopes(stream)[1:] == [({"salt": "acme"}, set()), *[(ACME, {"lora_path", "salt"})] * 2]


@pytest.mark.parametrize(
    ("length", "window", "shown", "unknown"),
    [
        (6, (None, "0.10.2"), {"lora_id": 1}, {"lora_name", "lora_path", "salt"}),
        (7, ("0.10.2", "0.14"), {"lora_id": 1}, {"lora_name", "lora_path", "salt"}),
        (8, ("0.14", "0.17"), ACME, {"lora_path", "salt"}),
        (9, ("0.17", "0.20"), ACME, {"lora_path"}),
        (10, ("0.20", "0.22"), ACME, {"lora_path"}),
    ],
)
def test_short_arrays_leave_fields_unknown(read, length, window, shown, unknown):
    stream = read(array(vllm([1], **ACME), length))
    assert stream.senders == {"vllm": window}
    assert scopes(stream) == [(shown, unknown)]
    assert stream.short_keys == (length > 6)


def test_a_bare_media_id_is_not_taken_for_a_salt(read):
    digest = "ab" * 32
    stream = read(
        array(vllm([1, 2], extra_keys=[["image"], ["image"]]), 9),
        array(vllm([3, 4], extra_keys=[["image", "red"], ["image"]]), 9),
        array(vllm([5], first=[digest]), 9),
    )
    assert scopes(stream)[::2] == [
        ({}, set()),
        ({"salt": "red"}, set()),
        ({"salt": digest}, {"salt"}),
    ]
    assert "in full: 4, first at" in stream.notes[0]


def test_embeddings_and_unknown_items_are_counted_and_hide_the_salt_if_they_may_be_one(read):
    stream = read(vllm([1], first=["red", b"digest"]), vllm([2], first=[["cache_salt", "red"]]))
    assert scopes(stream) == [({"salt": "red"}, set()), ({}, {"salt"})]
    assert "in full: 2, first at" in stream.notes[0]


def test_skipped_blocks_are_live_but_make_no_record(read):
    window = {"kv_cache_spec_kind": "sliding_window", "token_ids": [1, 0, 2, 0]}
    stream = read(vllm([2], **window), vllm([], 2, **window), vllm([3], 2, group_idx=1))
    assert (numbers(stream.live), numbers(stream.records.keys)) == ([2, 3], [3])
    assert (stream.records.parent.tolist(), scopes(stream)) == ([LOST], [({}, {"salt"})])
    assert "parent no event describes: 1" in stream.gaps[0]
    assert "without tokens of their own: 1" in stream.notes[0]


def test_the_full_attention_group_is_preferred(read):
    wide = vllm([2], token_ids=[1, 0, 2, 0], block_size=4, kv_cache_spec_kind="mamba", group_idx=1)
    stream = read((wide, vllm([1, 2])), removed(2, group_idx=0))
    assert stream.records.bounds.tolist() == [0, 2, 4]
    assert (sorted(numbers(stream.live)), stream.block_sizes) == ([1, 2], (4, 2))


def test_joined_hashes_are_named_by_their_last(read):
    a, b = b"a" * 32, b"b" * 32
    narrow = vllm([1, 2], block_hashes=[a, b])
    wide = {**narrow, "block_hashes": [a + b], "block_size": 4}
    stream = read((array(narrow, 8), array(wide, 8)))
    assert {key.tobytes() for key in stream.live} == {a, b}


def test_a_partial_entry_shows_the_size_of_a_hash_block(read):
    stream = read(vllm([2], token_ids=[1, 0, 2, 0], block_size=4), vllm([3], 2))
    assert (stream.block_sizes, stream.records.parent.tolist()) == ((4, 2), [NONE, 0])


def has_media_or_lookahead(case):
    request = case["request"]
    unusual = "lookahead" in case["scheme"] or request.get("mm")
    return unusual and case["scheme"].startswith("vllm-0.31") and "output_tokens" not in request


@pytest.mark.parametrize("case", vectors("vllm", has_media_or_lookahead))
def test_media_and_lookahead_are_restored(read, case):
    request, size, reach = case["request"], case["block_size"], get_scheme(case["scheme"]).reach
    adapter = {name: request[name] for name in ACME if name in request}
    events = []
    for index in range(len(case["keys"])):
        start, end = index * size, (index + 1) * size
        items = [
            [item["id"], item["offset"] - start]
            for item in request.get("mm", ())
            if item["offset"] < end + reach and start < item["offset"] + item["length"]
        ]
        items += [request["salt"]] if index == 0 and request.get("salt") else []
        tokens = {
            "token_ids": request["tokens"][start:end],
            "lookahead_token_ids": [request["tokens"][end : end + reach]],
        }
        events.append(vllm([index + 1], index or None, items, block_size=size, **adapter, **tokens))
    paths = {request.get("lora_name"): request.get("lora_path")}
    assert_keys_come_back(read(*events, adapter_paths=paths), case)
