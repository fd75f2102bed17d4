"""TensorRT-LLM's events over ZeroMQ."""

from functools import partial

import pytest

from kvaudit.core.scope import ADAPTER_FIELDS
from tests.evidence.events import batches
from tests.evidence.events.batches import (
    DIGEST,
    RESET,
    numbers,
    removed,
    scopes,
    sglang,
    trtllm,
    vllm,
)

HIDDEN_BESIDE_AN_ID = {"lora_name", "lora_path", "salt"}


@pytest.fixture
def read(tmp_path):
    return partial(batches.read, tmp_path)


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
