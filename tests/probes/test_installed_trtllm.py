"""`check --installed trtllm` on stand-ins with the layout and signatures of upstream's modules."""

import sys

import pytest

from kvaudit import check
from kvaudit.core.errors import InputError
from kvaudit.pipeline.installed import installed_subject
from tests.captures import FIXTURES, read_lines

V2 = "runtime/kv_cache_manager_v2/__init__.py"
TREE = "runtime/kv_cache_manager_v2/_block_radix_tree.py"
BINDINGS = "bindings/internal/batch_manager.py"
V1_PYTHON = "runtime/kv_cache_hash.py"
MOONCAKE = "_torch/pyexecutor/connectors/mooncake_store/keys.py"

CHAIN = """
from hashlib import sha256
def u64(value):
    return b'' if value is None else int.to_bytes(value, 8, 'little')
def chain(size, seed, tokens, width):
    assert max(tokens, default=0) < 2 ** (31 if width == 4 else 64)
    key = sha256(seed).digest()
    yield [], key
    for block in (tokens[start : start + size] for start in range(0, len(tokens), size)):
        key = sha256(key + b''.join(t.to_bytes(width, 'little') for t in block)).digest()
        yield block, key
"""
LORA = f"""{CHAIN}
def sequence_to_blockchain_keys(tokens_per_block, lora_task_id, tokens):
    return chain(tokens_per_block, u64(lora_task_id), tokens, 8)
"""
SCOPE = f"""{CHAIN}
from collections import namedtuple
ReuseScope = namedtuple('ReuseScope', 'lora_id salt')
def sequence_to_blockchain_keys(tokens_per_block, reuse_scope, tokens):
    adapter, salt = reuse_scope
    mask = bytes([(adapter is not None) + 2 * (salt is not None)])
    return chain(tokens_per_block, mask + u64(adapter) + u64(salt), tokens, 8)
"""
SCOPE_U32 = SCOPE.replace("tokens, 8)", "tokens, 4)")
STRING_SALT = SCOPE_U32.replace(
    "u64(salt)", "(b'' if salt is None else u64(len(salt.encode())) + salt.encode())"
)
V1 = """
def mix(x, bits, steps, last):
    for shift, factor in steps:
        x = (x ^ x >> shift) * factor % 2**bits
    return ((x ^ x >> last) + 0x9E3779B9) % 2**bits
def wide(x):
    steps = (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)
    return [] if x is None else [mix(x, 64, steps, 31)]
def hash_v1_block_key(tokens, parent_hash=0, lora_task_id=None, cache_salt_id=None):
    if max(tokens) >= 2**31:
        raise TypeError('incompatible function arguments')
    words = [mix(token, 32, [(16, 0x45D9F3B)] * 2, 16) for token in tokens]
    state = len(tokens) ^ parent_hash * 0xBF58476D1CE4E5B9 % 2**64
    for word in wide(None if parent_hash else cache_salt_id) + words + wide(lora_task_id):
        state ^= (word + (state << 6) + (state >> 2)) % 2**64
    return state
"""
V1_BINDINGS = f"""{V1}
def BlockKey(tokens, lora_task_id=None):
    return tokens, lora_task_id
class BlockKeyHasher:
    def hash(block_key, parent_hash=0):
        return hash_v1_block_key(block_key[0], parent_hash, block_key[1])
"""
EARLY_MOONCAKE = """
from hashlib import blake2b
def seed(salt):
    return b'salt' + (salt or '').encode()
class BlockHashChain:
    def __init__(self, tokens_per_block, scope):
        self.size, self.key = tokens_per_block, blake2b(seed(scope), digest_size=16).digest()
    def extend(self, tokens):
        for end in range(self.size, len(tokens) + 1, self.size):
            data = b''.join(t.to_bytes(8, 'little') for t in tokens[end - self.size : end])
            self.key = blake2b(self.key + data, digest_size=16).digest()
            yield self.key
"""
LATE_MOONCAKE = f"""{EARLY_MOONCAKE}
def ReuseScope(cache_salt=None, multimodal_digests=()):
    text = b'\\0' if cache_salt is None else b'\\1' + cache_salt.encode()
    return len(text).to_bytes(4, 'little') + text
def seed(scope):
    return scope
"""

ROWS = {
    "lora": ({TREE: LORA}, "trtllm-v2-lora"),
    "scope": ({TREE: SCOPE, V2: "from ._block_radix_tree import ReuseScope"}, "trtllm-v2-scope"),
    "scope-u32": ({TREE: SCOPE_U32}, "trtllm-v2-scope-u32"),
    "native scope-u32": ({V2: SCOPE_U32}, "trtllm-v2-scope-u32"),
    "strsalt": ({V2: STRING_SALT}, "trtllm-v2-scope-strsalt"),
    "v1": ({BINDINGS: V1_BINDINGS}, "trtllm-v1"),
    "v1 in python": ({V1_PYTHON: V1}, "trtllm-v1"),
    "early mooncake": ({MOONCAKE: EARLY_MOONCAKE}, "trtllm-mooncake-0"),
    "mooncake": ({MOONCAKE: LATE_MOONCAKE}, "trtllm-mooncake"),
}
VECTORS = [
    case
    for name in ("trtllm", "trtllm-strsalt", "trtllm-mooncake")
    for case in read_lines(FIXTURES / "vectors" / f"{name}.jsonl")
]
NO_DRIVER = {"__init__.py": "raise ImportError('libcuda.so.1: cannot open shared object file')"}


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(files):
        for name, source in files.items():
            file = tmp_path / "tensorrt_llm" / name
            file.parent.mkdir(parents=True, exist_ok=True)
            for folder in file.relative_to(tmp_path).parents[:-1]:
                (tmp_path / folder / "__init__.py").touch()
            file.write_text(source)

    (tmp_path / "tensorrt_llm-1.3.0.dist-info").mkdir()
    (tmp_path / "tensorrt_llm-1.3.0.dist-info/METADATA").write_text("Version: 1.3.0\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return install


def start(spec="trtllm"):
    return installed_subject(spec, python=sys.executable, seed=None, timeout=None)


def takes(subject, request):
    types = {"int": int, "str": str}
    given = {name: value for name, value in request.items() if name != "tokens"}
    return all(isinstance(token, int) for token in request["tokens"]) and all(
        name in subject.fields.kinds and isinstance(value, types[subject.fields.kinds[name]])
        for name, value in given.items()
    )


def faults(result):
    return sorted(" ".join((found.rule, *found.fields)) for found in result.findings)


@pytest.mark.parametrize(("files", "scheme"), ROWS.values(), ids=list(ROWS))
def test_each_generation_is_called_so_that_it_gives_the_vectors(install, files, scheme):
    install(files)
    with start() as (subject, equals):
        cases = [c for c in VECTORS if c["scheme"] == scheme and takes(subject, c["request"])]
        answers = subject.ask([(case["request"], case["block_size"]) for case in cases])
    assert len(cases) > 3
    assert [answer.keys for answer in answers] == [case["keys"] for case in cases]
    assert equals == (scheme,) or (scheme == "trtllm-v1" and scheme in equals)


@pytest.mark.parametrize(
    ("row", "expected", "untested"),
    [
        ("lora", ["namespace-collision salt"], "salt string becomes an integer id"),
        ("native scope-u32", [], "_derive_reuse_salt"),
        ("strsalt", [], "_derive_reuse_salt"),
        ("v1", ["weak-key tokens"], "binding does not take one"),
        ("mooncake", ["namespace-collision lora_id"], "connector's scheduler"),
    ],
)
def test_the_verdict_and_what_is_left_out(install, row, expected, untested):
    install(ROWS[row][0])
    result = check(installed="trtllm")
    assert (faults(result), result.doubts) == (expected, ())
    assert untested in " ".join(result.untested)


def test_a_build_that_loses_its_salt_fails(install):
    install({V2: STRING_SALT.replace("= reuse_scope", "= reuse_scope.lora_id, None")})
    result = check(installed="trtllm")
    assert (faults(result), result.equals) == (["namespace-collision salt"], ())


def test_a_connector_that_takes_the_adapter_is_given_it(install):
    source = LATE_MOONCAKE.replace("multimodal_digests=()", "lora_task_id=None")
    install({MOONCAKE: source.replace("+ text", "+ text + repr(lora_task_id).encode()")})
    assert faults(check(installed="trtllm")) == []


def test_the_other_parts_are_named_and_can_be_chosen(install):
    install({V2: STRING_SALT, BINDINGS: V1_BINDINGS, MOONCAKE: LATE_MOONCAKE})
    install({MOONCAKE.replace("keys", "__init__"): "import a_client_that_is_not_installed"})
    with start() as (subject, _):
        assert subject.name == "trtllm 1.3.0, V2 manager"
        assert [line.rpartition("=")[2] for line in subject.untested[1:]] == ["v1.", "mooncake."]
    with start("trtllm:part=mooncake") as (_, equals):
        assert equals == ("trtllm-mooncake",)


@pytest.mark.parametrize("row", ["scope-u32", "v1 in python", "mooncake"])
def test_plain_python_is_reached_without_a_driver(install, row):
    files, scheme = ROWS[row]
    install(files | NO_DRIVER)
    with start() as (_, equals):
        assert scheme in equals


@pytest.mark.parametrize(
    ("files", "spec", "wanted"),
    [
        ({"__init__.py": ""}, "trtllm", "there is no tensorrt_llm.runtime.kv_cache_manager_v2"),
        (NO_DRIVER, "trtllm", "does not run here (ImportError: libcuda"),
        ({V2: "import native", MOONCAKE: LATE_MOONCAKE}, "trtllm", "does not run here"),
        ({TREE: LORA.replace("id, tokens):", "id, tokens, salt=0):")}, "trtllm", "not recognised"),
        ({V2: SCOPE.replace("lora_id salt", "adapter salt")}, "trtllm", "not recognised"),
        ({V2: SCOPE}, "trtllm:part=mooncake", "there is no tensorrt_llm._torch"),
        ({V2: SCOPE}, "trtllm:part=v3", "one of v2, v1, v1-python, mooncake"),
        ({V2: SCOPE}, "trtllm:algo=sha256", "Options: part, seed"),
    ],
)
def test_what_cannot_be_called_is_an_error_and_no_guess(install, files, spec, wanted):
    install(files)
    with pytest.raises(InputError) as error, start(spec):
        pass
    assert wanted in str(error.value)
