"""TensorRT-LLM's events, where the captures have no example."""

import json

import pytest

from kvaudit.core.columns import NONE
from kvaudit.core.request import Media
from kvaudit.core.scope import ADAPTER_FIELDS
from tests.evidence.events.batches import read_events

V2 = {"hash_algo": "v2_sha256_64", "layer_group_id": 0}


def stored(*hashes, parent=None, length=2, **fields):
    tokens = [{"token_id": token, "token_extra_id": 0} for token in range(length)]
    blocks = [{"block_hash": value, "tokens": tokens, **fields} for value in hashes]
    return {"type": "stored", "parent_hash": parent, "blocks": blocks}


def event(number, data, **fields):
    return {"event_id": number, "data": data, "window_size": 64, **fields}


@pytest.fixture
def read(tmp_path):
    def read(*events):
        (tmp_path / "events").write_text(json.dumps(events))
        return read_events(tmp_path / "events")

    return read


def test_layer_groups_and_ranks_announce_one_block(read):
    stream = read(
        event(0, stored(1), **V2),
        event(1, stored(1), **{**V2, "layer_group_id": 1}),
        event(0, stored(1), **V2, attention_dp_rank=1),
        event(2, {"type": "removed", "block_hashes": [1]}, **V2),
    )
    assert (stream.restated.tolist(), len(stream.live), stream.gaps) == ([NONE], 1, ())


def test_a_second_node_is_recorded_once_for_all_its_groups(read):
    events = [event(n, stored(1), **{**V2, "layer_group_id": n % 2}) for n in range(4)]
    assert read(*events).restated.tolist() == [NONE, 0]


@pytest.mark.parametrize(
    "events",
    [
        pytest.param([event(0, stored(1)), event(1, stored(1))], id="the V1 manager"),
        pytest.param([event(0, stored(1), **V2), event(2, stored(1), **V2)], id="a loss"),
        pytest.param([event(0, stored(1), **V2), event(0, stored(1), **V2)], id="a restart"),
        pytest.param(
            [event(0, stored(1), **V2), event(1, stored(1, cache_level=1), **V2)], id="a move"
        ),
    ],
)
def test_what_does_not_prove_a_second_node(read, events):
    assert read(*events).restated.tolist() == [NONE]


def test_missing_ids_and_unknown_types_are_gaps(read):
    stream = read(event(3, stored(1)), event(4, {"type": "moved"}), event(7, stored(2**64)))
    assert [gap.split(", first")[0] for gap in stream.gaps] == [
        "Messages sent before the recording began: 3",
        "Messages missing from the sequence numbers: 2",
        "Events in an unknown format, which were left out: 2",
    ]


def test_only_a_string_salt_is_known(read):
    stream = read(event(0, stored(1, cache_salt="red")), event(1, stored(2, cache_salt=None)))
    salted, other = (stream.records.scopes[number] for number in stream.records.scope)
    assert (salted.as_record(), salted.unknown) == ({"salt": "red"}, set(ADAPTER_FIELDS))
    assert (other.as_record(), other.unknown) == ({}, {*ADAPTER_FIELDS, "salt"})


def test_only_a_parent_shows_the_block_size(read):
    first = event(0, stored(2**64 - 1, length=4))
    assert read(first).block_size is None
    assert read(first, event(1, stored(2, parent=-1, length=1))).block_size == 4


def test_v1_media_start_where_the_next_block_says(read):
    image, data = "ab" * 32, stored(1, 2, 3, length=4)
    for block, key in zip(data["blocks"], [(image, 0), (image, 3), ("a-uuid", 0)], strict=True):
        block["mm_keys"] = [{"hash": key[0], "start_offset": key[1]}]
    stream = read(event(0, data))
    assert stream.records.request([0, 1]).media == (Media(image, 1, 7),)
    assert "in full: 1" in stream.notes[0]
