"""What holds for the msgpack events of every engine."""

from functools import partial
from itertools import pairwise

import msgpack
import pytest

from kvaudit.core.columns import NONE
from kvaudit.core.errors import InputError
from kvaudit.core.records import LOST, Releases
from tests.evidence.events import batches
from tests.evidence.events.batches import (
    ACME,
    RESET,
    array,
    numbers,
    offloaded,
    pack,
    recording,
    removed,
    scopes,
    sglang,
    trtllm,
    vllm,
)


@pytest.fixture
def read(tmp_path):
    return partial(batches.read, tmp_path)


def test_a_removed_block_can_still_be_a_parent(read):
    stream = read(vllm([1], first=["red"]), removed(1), vllm([2], 1))
    assert (stream.records.parent.tolist(), stream.records.line.tolist()) == ([NONE, 0], [1, 3])
    assert (numbers(stream.live), stream.gaps) == ([2], ())


def test_a_hash_in_two_blocks_is_counted_and_recorded_once(read):
    stream = read(vllm([1, 2]), vllm([1, 2]), removed(1, 2), removed(2), removed(9))
    assert (numbers(stream.live), len(stream.records)) == ([1], 2)
    assert (stream.restated == NONE).all()
    assert stream.gaps[0].startswith("Removals of a hash that no earlier event stored: 1, first at")
    assert stream.gaps[0].endswith("events:5.")


def test_a_child_hangs_on_the_latest_store_in_its_own_rank(read):
    salted, adapted = vllm([1], first=["acme"]), vllm([1], **ACME)
    stream = read(salted, adapted, vllm([2], 1, **ACME), salted, pack(adapted, 1), vllm([3], 1))
    assert stream.records.parent.tolist() == [NONE, NONE, 1, 0]


def test_a_reset_clears_only_its_rank(read):
    assert numbers(read(vllm([1]), pack(vllm([2]), 1), (RESET, vllm([3]))).live) == [3, 2]


def test_offload_tiers_only_describe_what_the_pool_does_not(read):
    stream = read(
        offloaded([1], token_ids=[], block_size=0),
        offloaded([1]),
        offloaded([3], 2),
        offloaded([2], 1),
        vllm([1], first=["red"]),
        removed(1, medium="CPU"),
    )
    assert (numbers(stream.live), numbers(stream.records.keys)) == ([1], [1, 3, 2])
    assert (stream.records.parent.tolist(), stream.gaps) == ([NONE, 2, 0], ())
    assert "offload tier, which do not count as live: 4" in stream.notes[0]


def test_parents_never_form_a_cycle(read):
    assert read(vllm([1], 2), vllm([2], 1), vllm([3], 3)).records.parent.tolist() == [LOST, 0, LOST]


def test_mixed_hash_widths_are_refused(read):
    with pytest.raises(InputError, match="events:2: hashes of 32 bytes follow hashes of 8"):
        read(vllm([1]), {**vllm([2]), "block_hashes": [b"k" * 32]})


def test_a_hint_decides_only_between_engines_that_fit(read):
    old = array(sglang([-1]), 6)
    assert list(read(old).senders.items()) == [
        ("sglang", Releases(None, "0.5.9")),
        ("vllm", Releases(None, "0.10.2")),
    ]
    assert next(iter(read(old, engine="vllm").senders)) == "vllm"
    assert scopes(read(old, engine="vllm")) == [({}, {"salt"})]
    assert list(read(array(sglang([-1, 2]), 6), engine="sglang").senders) == ["vllm"]
    with pytest.raises(InputError, match="no single engine"):
        read(sglang([-1]), vllm([2**63]))


def test_an_upgrade_within_a_file_excludes_neither_release(read):
    old, new = (array(sglang([n], medium="GPU"), 7) for n in (-1, -2))
    stream = read(old, ["AllBlocksCleared"], new, [*new, {"cache_salt": "red"}])
    assert stream.senders == {"sglang": ("0.5.9", "0.5.20")}
    assert ["salt" in unknown for _, unknown in scopes(stream)] == [True, False, False]


def test_a_store_after_lost_events_restates_nothing(read):
    node = sglang([-1])
    assert read(recording((0, 0, node), (0, 1, node))).restated.tolist() == [NONE, 0]
    assert read(recording((0, 0, node), (0, 2, node))).restated.tolist() == [NONE]
    assert read(node, {"type": "BlockRemoved"}, node).restated.tolist() == [NONE]
    assert read(recording((0, 0, node), (0, 2, node), (0, 3, node))).restated.tolist() == [NONE, 0]


def test_a_recording_shows_losses_and_restarts_for_each_source(read):
    events = [(0, 5, vllm([1])), (1, 0, vllm([2])), (1, 4, vllm([3])), (0, 0, vllm([4]))]
    stream = read(recording(*events))
    assert sorted(numbers(stream.live)) == [2, 3, 4]
    assert [gap.split(", first")[0] for gap in stream.gaps + stream.notes] == [
        "Messages sent before the recording began: 5",
        "Messages missing from the sequence numbers: 3",
        "Engine restarts, each of which empties its pool: 1",
    ]
    assert "cut short" in read(recording(*events[1:2])[:-1]).gaps[0]


@pytest.mark.parametrize(
    "unfit",
    [
        {"type": "BlockMoved"},
        ["BlockMoved", [1]],
        vllm([2], token_ids=[1, -1]),
        vllm([2], token_ids=[1, [2, 3]]),
        vllm([2], token_ids=[[1, 2], 3]),
        vllm([2], token_ids=[[1, 2], [3, 4]]),
        vllm([2], extra_keys=[None, None]),
        vllm([2], block_size="secret"),
        msgpack.packb("not a batch"),
    ],
)
def test_what_fits_no_form_is_a_gap(read, unfit):
    stream = read(vllm([1], later_field=[1]), unfit, vllm([3]))
    assert numbers(stream.live) == [1, 3]
    (gap,) = stream.gaps
    assert gap.startswith("Events in an unknown format, which were left out: 1, first at")
    assert gap.endswith("events:2.")


@pytest.mark.parametrize("stored", [vllm, partial(vllm, **ACME), sglang, trtllm])
def test_an_event_of_several_blocks_reads_like_an_event_for_each(tmp_path, stored):
    chains = [([1, 2, 3], None), ([4, 5, 6], 2), ([7, 3, 8], 1), ([9, 10, 9], 6), ([5, 6, 11], 4)]
    whole = [stored(hashes, parent) for hashes, parent in chains]
    apart = [
        tuple(stored([each], above) for above, each in pairwise([parent, *hashes]))
        for hashes, parent in chains
    ]

    def read(events):
        engine = getattr(stored, "func", stored).__name__
        stream = batches.read(tmp_path, stored([20, 21]), *events, engine=engine)
        found = stream.records
        columns = found.line, found.keys, found.parent, found.tokens, found.bounds, stream.restated
        return [each.tolist() for each in (*columns, stream.live)], stream.mismatches

    assert read(whole) == read(apart)
    assert read(whole)[1]
