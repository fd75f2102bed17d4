"""vLLM's keys, where the vectors have no case."""

import struct
from hashlib import md5

import pytest

from kvaudit.core.request import Request
from kvaudit.engines.catalog import get_scheme


def keys(spec, size=4, **record):
    return get_scheme(spec).keys(Request.of({"tokens": [1, 2, 3, 4]} | record), size)


def media(name, offset, length):
    return {"id": name, "offset": offset, "length": length}


def decoded(spec, prompt_length, *mm):
    """Keys of eight tokens, of which those after the prompt were decoded."""
    tokens = list(range(8))
    split = {"tokens": tokens[:prompt_length], "output_tokens": tokens[prompt_length:]}
    return keys(f"{spec}:algo=sha256,seed=0", mm=mm, **split)


@pytest.mark.parametrize("spec", ["vllm-0.9", "vllm-0.11.1", "vllm-0.29"])
def test_a_decoded_block_sees_only_the_last_media(spec):
    first, last = media("first", 4, 1), media("last", 5, 1)
    assert decoded(spec, 7, first, last) == decoded(spec, 8, last) != decoded(spec, 8, first, last)


def test_from_0_31_a_decoded_block_sees_all_media():
    both = media("first", 4, 1), media("last", 5, 1)
    assert decoded("vllm-0.31", 7, *both) == decoded("vllm-0.31", 8, *both)


def test_a_decoded_first_block_sees_all_media():
    both = media("first", 0, 1), media("last", 1, 1)
    assert decoded("vllm-0.29", 3, *both) == decoded("vllm-0.29", 8, *both)


def test_up_to_0_18_a_decoded_block_sees_media_that_ended_where_it_begins():
    ended = media("image", 2, 2)
    assert decoded("vllm-0.11.1", 6, ended) == decoded("vllm-0.11.1", 8, media("image", 2, 3))
    assert decoded("vllm-0.19", 6, ended) == decoded("vllm-0.19", 8, ended)


def test_a_block_waits_for_its_lookahead_tokens():
    spec = "vllm-0.31:lookahead=2"
    assert get_scheme(spec).reach == 2
    assert [len(keys(spec, tokens=[1] * n)) for n in (1, 5, 6, 9, 10)] == [0, 0, 1, 1, 2]


def test_the_example_connector_hashes_every_media_id_into_every_prefix():
    mm = [media("late", 6, 1), media("early", 0, 1)]
    expected = md5(struct.pack("<4q", 0, 1, 2, 3) + b"early-late").digest()
    assert keys("vllm-example", tokens=list(range(8)), mm=mm)[0] == expected
