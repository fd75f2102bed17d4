"""What schemes make of decoded tokens, incomplete records and values that an engine refuses."""

import subprocess
import sys

import pytest

from kvaudit.core.request import Request
from kvaudit.core.scheme import MissingField
from kvaudit.engines.catalog import ENGINES, candidates, get_scheme

DIGEST = {"digest": "ab" * 32}


def keys(spec, size=4, **record):
    return get_scheme(spec).keys(Request.of({"tokens": [1, 2, 3, 4]} | record), size)


def media(name, offset, length):
    return {"id": name, "offset": offset, "length": length}


@pytest.mark.parametrize("engine", ["sglang", "lmcache", "lmcache-mp"])
def test_placeholders_that_the_engine_overwrites_are_not_hashed(engine):
    tokens = list(range(16))
    for spec in map(str, candidates(engine)):
        assert keys(spec, tokens=tokens, mm=[media("image", 6, 2)]) == keys(spec, tokens=tokens)[:1]


@pytest.mark.parametrize(
    ("spec", "record", "field"),
    [
        ("trtllm-v2-scope", {"lora_name": "a"}, "lora_id"),
        ("trtllm-v1", {"lora_path": "a"}, "lora_id"),
        ("untagged", {"lora_name": "a"}, "lora_id"),
        ("vllm-0.10:algo=sha256,seed=0", {"lora_name": "a"}, "lora_id"),
        ("vllm-0.11.1:seed=0", {"lora_id": 0}, "lora_name"),
        ("vllm-0.31", {"lora_name": "a", "lora_id": 1}, "lora_path"),
        ("vllm-0.31", {"lora_path": "a"}, "lora_name"),
    ],
)
def test_an_adapter_is_never_hashed_as_the_base_model(spec, record, field):
    with pytest.raises(MissingField) as raised:
        keys(spec, **record)
    assert raised.value.field == field


@pytest.mark.parametrize(
    ("spec", "record"),
    [
        ("trtllm-v2-scope", {"salt": -31337}),
        ("trtllm-v2-taskid", {"salt": 31337 * 10**20}),
        ("trtllm-v2-scope", {"lora_id": "31337"}),
        ("trtllm-v2-scope", {"salt": "31337\ud800"}),
        ("trtllm-v2-scope", {"mm": [media("31337", 0, 1)]}),
        ("trtllm-v2-scope-u32", {"tokens": [3133700000]}),
        ("trtllm-v1", {"tokens": [DIGEST]}),
        ("trtllm-v1", {"mm": [media("31337", 0, 1)]}),
        ("vllm-0.31", {"salt": 31337}),
        ("vllm-0.31", {"salt": "31337\ud800"}),
        ("vllm-0.31:algo=sha256_cbor", {"salt": "31337\ud800"}),
        ("vllm-0.31", {"tokens": [DIGEST]}),
        ("vllm-0.10.2:seed=0", {"lora_id": "31337"}),
        ("vllm-example", {"tokens": [2**63 + 31337]}),
        ("sglang-0.4.10", {"tokens": [1, 2, 3, 31337 * 2**32]}),
        ("sglang-0.4.10", {"tokens": [DIGEST]}),
        ("sglang-0.5.20", {"lora_id": 31337}),
        ("sglang-0.5.20", {"extra_key": "31337\ud800"}),
        ("sglang-0.5.20", {"lora_name": "31337\ud800", "lora_path": "p"}),
        ("sglang-0.5.18-events", {"salt": 31337}),
        ("lmcache-0.4.6", {"tokens": [DIGEST]}),
        ("lmcache-mp-0.4.7", {"tokens": [1, 2, 3, 31337 * 2**32]}),
        ("lmcache-mp-0.4.7", {"salt": "31337@"}),
        ("lmcache-mp-0.4.7", {"salt": "31337\ud800"}),
    ],
)
def test_refusals_quote_no_value(spec, record):
    with pytest.raises(ValueError, match=r"TensorRT-LLM|vLLM|SGLang|LMCache|Unicode") as raised:
        keys(spec, **record)
    assert "31337" not in repr(raised.value)


def test_an_empty_request_has_no_keys():
    for scheme in (scheme for engine in ENGINES for scheme in candidates(engine)):
        assert keys(str(scheme), tokens=[]) == []


def test_a_random_root_holds_for_one_process():
    program = (
        "from kvaudit.core.request import Request; from kvaudit import get_scheme;"
        "print(get_scheme('vllm-0.19').keys(Request.of({'tokens': [1, 2, 3, 4]}), 4)[0].hex())"
    )
    elsewhere = bytes.fromhex(subprocess.check_output([sys.executable, "-c", program], text=True))
    assert "seed=" in get_scheme("vllm-0.19").unstable
    assert keys("vllm-0.19") == keys("vllm-0.19") != [elsewhere]
