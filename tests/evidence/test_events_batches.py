"""The traps in the engines' msgpack events."""

from itertools import pairwise

import msgpack
import pytest

from kvaudit.core.columns import NONE
from kvaudit.core.errors import InputError
from kvaudit.core.records import LOST, Releases
from kvaudit.core.request import Media
from kvaudit.core.scope import ADAPTER_FIELDS
from kvaudit.engines.catalog import get_scheme
from kvaudit.evidence.events.reader import read_events
from kvaudit.evidence.recording import Message, pack_end, pack_header, pack_message
from tests.captures import FIXTURES, read_lines

ACME = {"lora_name": "acme", "lora_id": 1}
DIGEST = "ab" * 32
HIDDEN_BESIDE_AN_ID = {"lora_name", "lora_path", "salt"}
RESET = {"type": "AllBlocksCleared"}


def sglang(hashes, parent=None, **fields):
    tokens = [token for value in hashes for token in (abs(value), 0)]
    event = {"block_hashes": hashes, "parent_block_hash": parent, "token_ids": tokens}
    return {"type": "BlockStored", **event, "block_size": 2, "lora_id": None, **fields}


def vllm(hashes, parent=None, first=(), **fields):
    """`first` is what the first block hashes besides the adapter."""
    adapter = [fields["lora_name"]] if "lora_name" in fields else []
    extra = [[*adapter, *(first if i == 0 else ())] or None for i in range(len(hashes))]
    usual = {"medium": "GPU", "lora_name": None, "extra_keys": extra, "group_idx": 0}
    return sglang(hashes, parent, **{**usual, "kv_cache_spec_kind": "full_attention", **fields})


def trtllm(hashes, parent=None, **fields):
    return sglang(hashes, parent, **{"medium": "GPU", "lora_name": None, **fields})


def offloaded(hashes, parent=None, **fields):
    return vllm(hashes, parent, **{"medium": "CPU", "extra_keys": None, **fields})


def array(event, length):
    return list(event.values())[:length]


def removed(*hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU", **fields}


def pack(event, rank=0):
    return msgpack.packb([1.0, event if isinstance(event, tuple) else [event], rank])


@pytest.fixture
def read(tmp_path):
    """Each argument is a batch: an event, a tuple of them, or bytes."""

    def read(*batches, **options):
        file = tmp_path / "events"
        file.write_bytes(b"".join(b if isinstance(b, bytes) else pack(b) for b in batches))
        return read_events(file, **options)

    return read


def recording(*messages):
    packed = (pack_message(Message(source, number, pack(e))) for source, number, e in messages)
    return pack_header("zmq") + b"".join(packed) + pack_end()


def numbers(keys):
    return [int.from_bytes(key.tobytes(), "big", signed=True) for key in keys]


def scopes(stream):
    shown = (stream.records.scopes[number] for number in stream.records.scope)
    return [(scope.as_record(), set(scope.unknown)) for scope in shown]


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


def test_a_removed_block_can_still_be_a_parent(read):
    stream = read(vllm([1], first=["red"]), removed(1), vllm([2], 1))
    assert (stream.records.parent.tolist(), stream.records.line.tolist()) == ([NONE, 0], [1, 3])
    assert (numbers(stream.live), stream.gaps) == ([2], ())


def test_a_hash_in_two_blocks_is_counted_and_recorded_once(read):
    stream = read(vllm([1, 2]), vllm([1, 2]), removed(1, 2), removed(2), removed(9))
    assert (numbers(stream.live), len(stream.records)) == ([1], 2)
    assert (stream.restated == NONE).all()
    assert stream.gaps[0].startswith("Removals of a hash that was not seen stored: 1, first at")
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
    with pytest.raises(InputError, match="no one engine"):
        read(sglang([-1]), vllm([2**63]))


def test_an_upgrade_within_a_file_excludes_neither_release(read):
    old, new = (array(sglang([n], medium="GPU"), 7) for n in (-1, -2))
    stream = read(old, ["AllBlocksCleared"], new, [*new, {"cache_salt": "red"}])
    assert stream.senders == {"sglang": ("0.5.9", "0.5.20")}
    assert ["salt" in unknown for _, unknown in scopes(stream)] == [True, False, False]


def test_sglang_without_an_adapter_name_does_not_prove_the_base_model(read):
    assert "lora_name" in scopes(read(sglang([-1])))[0][1]
    named = read(sglang([-1]), sglang([2], lora_name="sql"), adapter_paths={"sql": "/s"})
    never = {"extra_key", "lora_id"}
    assert scopes(named) == [({}, never), ({"lora_name": "sql", "lora_path": "/s"}, never)]


def test_a_derived_salt_is_not_the_requests(read):
    stream = read(sglang([-1], cache_salt="derived", request_cache_salt="red"))
    assert "salt" in scopes(stream)[0][1]


def test_a_move_between_tiers_restates_nothing(read):
    stream = read(sglang([-1]), sglang([-1], medium="CPU_PINNED"), removed(-1), sglang([-1]))
    assert (stream.restated.tolist(), numbers(stream.live)) == ([NONE], [-1])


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
        "Messages sent before the stream was joined: 5",
        "Messages missing from the numbering: 3",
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
    assert gap.startswith("Events that fit no known form and were left out: 1, first at")
    assert gap.endswith("events:2.")


def vectors(engine, wanted):
    cases = read_lines(FIXTURES / "vectors" / f"{engine}.jsonl")
    return [case for case in cases if case["keys"] and wanted(case)]


def assert_keys_come_back(stream, case):
    request = stream.records.request(range(len(case["keys"])))
    keys = get_scheme(case["scheme"]).keys(request, case["block_size"])
    assert [key.hex() for key in keys] == case["keys"]


@pytest.mark.parametrize("case", vectors("sglang", lambda c: "4.10:algo=sha256-bi" in c["scheme"]))
def test_bigrams_are_turned_back_into_tokens(read, case):
    pairs, size = list(pairwise(case["request"]["tokens"])), case["block_size"]
    pages = [
        sglang([-i - 1], -i or None, token_ids=pairs[i * size :][:size], block_size=size)
        for i in range(len(case["keys"]))
    ]
    assert_keys_come_back(read(*pages), case)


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


@pytest.mark.parametrize(
    ("event", "senders"),
    [
        (trtllm([1], lora_id=0), ["trtllm"]),
        (trtllm([-1], lora_id=2**64 - 1), ["trtllm"]),
        (trtllm([1], token_ids=[DIGEST, 5]), ["trtllm"]),
        (trtllm([-1], mm_keys=[[]]), ["trtllm"]),
        (trtllm([-1]), ["trtllm", "sglang"]),
        (trtllm([1]), ["vllm", "sglang", "trtllm"]),
        (sglang([-1], medium="GPU"), ["sglang"]),
        (trtllm([-1], cache_salt="red"), ["sglang"]),
        (vllm([1]), ["vllm"]),
        (vllm([2**63], lora_id=1), ["vllm"]),
    ],
)
def test_trtllm_is_told_from_the_other_senders(read, event, senders):
    assert list(read(event).senders) == senders


def test_trtllms_nil_is_the_base_model_only_in_a_run_that_shows_an_id(read):
    stream = read(trtllm([-1]), RESET, trtllm([-2]), trtllm([-3], lora_id=0))
    assert scopes(stream) == [
        ({}, {*ADAPTER_FIELDS, "salt"}),
        ({}, {"salt"}),
        ({"lora_id": 0}, HIDDEN_BESIDE_AN_ID),
    ]


def test_digest_tokens_keep_their_place(read):
    request = read(trtllm([-1, 2], token_ids=[7, 8, 9, DIGEST])).records.request([0, 1])
    assert (request.tokens.tolist(), request.digests) == ([7, 8, 9, 0], {3: bytes.fromhex(DIGEST)})


def test_a_checkpoint_is_neither_a_second_block_nor_a_mismatch(read):
    checkpoint = trtllm([-1], token_ids=[], group_idx=1, kv_cache_spec_kind="mamba")
    stream = read(trtllm([-1], group_idx=0), checkpoint, removed(-1, group_idx=1))
    assert (numbers(stream.live), stream.restated.tolist()) == ([-1], [-1])
    assert (stream.mismatches, stream.gaps, stream.notes) == ((), (), ())
