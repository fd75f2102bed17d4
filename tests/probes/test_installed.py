"""What needs no engine. tests/engines/test_installed_keys.py runs the real ones."""

import sys

import pytest

from kvaudit.core.errors import InputError
from kvaudit.engines.catalog import all_engines
from kvaudit.pipeline.installed import installed_subject

# The shape of vLLM's API, around keys that no release has.
FAKE_VLLM = {
    "config.py": "class CacheConfig: prefix_caching_hash_algo = 'sha256'",
    "sampling_params.py": "SamplingParams = dict",
    "multimodal/inputs.py": "MultiModalFeatureSpec = PlaceholderRange = dict",
    "lora/request.py": """
def LoRARequest(lora_name, lora_int_id, lora_path):
    assert lora_path, 'lora_path cannot be empty'
""",
    "utils/hashing.py": """
def get_hash_fn_by_name(name):
    if name != 'sha256':
        raise ValueError(name)
""",
    "v1/request.py": """
class Request:
    def __init__(self, prompt_token_ids, cache_salt, block_hasher, **others):
        self.block_hashes = block_hasher(prompt_token_ids, cache_salt)
""",
    "v1/core/kv_cache_utils.py": """
import os
NONE_HASH = bytes(32)
def init_none_hash(function): pass
def get_request_block_hasher(size, function):
    settings = os.getenv('PYTHONHASHSEED'), os.getenv('VLLM_NO_USAGE_STATS')
    return lambda tokens, salt: [repr((salt, *settings)).encode()] * (len(tokens) // size)
""",
}


@pytest.fixture
def vllm(tmp_path, monkeypatch):
    for name, source in {"__init__.py": "", **FAKE_VLLM}.items():
        file = tmp_path / "vllm" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(source)
    (tmp_path / "vllm-7.0.dist-info").mkdir()
    (tmp_path / "vllm-7.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 7.0\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return tmp_path / "vllm"


def start(spec, seed=None):
    return installed_subject(spec, python=sys.executable, seed=seed, timeout=None)


def complaint(spec, seed=None):
    with pytest.raises(InputError) as error, start(spec, seed):
        pass
    assert "\n" not in str(error.value)
    return str(error.value)


@pytest.mark.parametrize(("spec", "seed"), [("vllm:seed=5", None), ("vllm", "5")])
def test_keys_come_from_the_installed_code(vllm, spec, seed):
    with start(spec, seed) as (subject, equals):
        (answer,) = subject.ask([({"tokens": [1, 2], "salt": "a"}, 2)])
    assert (subject.name, equals) == ("vllm 7.0", ())
    assert answer.keys == [b"('a', '5', '1')".hex()]


def test_what_the_engine_refuses_is_no_crash(vllm):
    request = {"tokens": [1, 2], "lora_name": "a", "lora_id": 1, "lora_path": ""}
    with start("vllm") as (subject, _):
        (answer,) = subject.ask([(request, 2)])
    assert "lora_path cannot be empty" in answer.refusal


@pytest.mark.parametrize(
    ("file", "old", "new", "wanted"),
    [
        ("v1/request.py", "cache_salt", "tenant", "is not recognised (TypeError"),
        ("v1/core/kv_cache_utils.py", "get_request", "make", "is not recognised (AttributeError"),
        ("v1/core/kv_cache_utils.py", "// size", "// 4", "2 keys for 4 blocks"),
        ("config.py", "class", "raise ValueError('no GPU')\nclass", "does not run here"),
    ],
)
def test_a_changed_engine_is_not_guessed_at(vllm, file, old, new, wanted):
    (vllm / file).write_text(FAKE_VLLM[file].replace(old, new))
    assert wanted in complaint("vllm")


def test_an_algorithm_that_the_release_lacks(vllm):
    assert "release 7.0 has no algo 'md5'" in complaint("vllm:algo=md5")


@pytest.mark.parametrize("engine", [row.name for row in all_engines() if row.installed])
def test_a_missing_engine(engine, tmp_path, monkeypatch):
    package = {"lmcache-mp": "lmcache", "trtllm": "tensorrt_llm"}.get(engine, engine)
    (tmp_path / package).mkdir()  # A checkout's top folder is not the package.
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert f"{package} is not installed for {sys.executable}. Pass --python" in complaint(engine)


@pytest.mark.parametrize(
    ("spec", "seed", "wanted"),
    [
        ("vlm", None, "Did you mean vllm?"),
        ("vllm@0.31", None, "takes one of vllm, sglang, lmcache, lmcache-mp"),
        ("vllm:root=00", None, "no option 'root'. Options: algo, seed"),
        ("vllm:algo", None, "name=value"),
        ("vllm:algo=a,algo=b", None, "algo is set twice"),
        ("vllm:seed=1", "2", "seed is set twice"),
        ("vllm:seed=4294967296", None, "below 2^32"),
        ("sglang:algo=md5", None, "algo must be one of sha256, sha256-bigram"),
    ],
)
def test_a_bad_spec(spec, seed, wanted):
    assert wanted in complaint(spec, seed)
