"""TensorRT-LLM's keys, where the vectors have no case."""

import struct
from hashlib import sha256

from kvaudit.core.request import Request
from kvaudit.engines.catalog import get_scheme


def keys(spec, size=4, **record):
    return get_scheme(spec).keys(Request.of({"tokens": [1, 2, 3, 4]} | record), size)


def media(name, offset, length):
    return {"id": name, "offset": offset, "length": length}


def test_untagged_shows_the_three_faults():
    root = sha256(struct.pack("<2Q", 7, 9)).digest()
    expected = [sha256(root + struct.pack("<4Q", 1, 2, 3, 4)).digest()]
    assert keys("untagged", lora_id=7) == keys("untagged", salt=7)
    assert keys("untagged", lora_id=7, salt=9) == keys("untagged", salt=7, lora_id=9) == expected
    assert keys("untagged", salt=9, lora_id=7) != expected


def test_v1_hashes_media_in_the_blocks_that_they_overlap():
    tokens = list(range(8))
    plain = keys("trtllm-v1", tokens=tokens)
    one, other = (keys("trtllm-v1", tokens=tokens, mm=[media(x * 64, 4, 2)]) for x in "ab")
    assert plain[0] == one[0] == other[0]
    assert len({plain[1], one[1], other[1]}) == 3
