"""SGLang's events."""

from functools import partial
from itertools import pairwise

import pytest

from kvaudit.core.columns import NONE
from tests.evidence.events import batches
from tests.evidence.events.batches import (
    assert_keys_come_back,
    numbers,
    removed,
    scopes,
    sglang,
    vectors,
)


@pytest.fixture
def read(tmp_path):
    return partial(batches.read, tmp_path)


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


@pytest.mark.parametrize("case", vectors("sglang", lambda c: "4.10:algo=sha256-bi" in c["scheme"]))
def test_bigrams_are_turned_back_into_tokens(read, case):
    pairs, size = list(pairwise(case["request"]["tokens"])), case["block_size"]
    pages = [
        sglang([-i - 1], -i or None, token_ids=pairs[i * size :][:size], block_size=size)
        for i in range(len(case["keys"]))
    ]
    assert_keys_come_back(read(*pages), case)
