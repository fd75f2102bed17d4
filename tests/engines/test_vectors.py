"""Keys that the engines' own code computed."""

import json
import struct
from hashlib import sha256
from pathlib import Path

import pytest

from kvaudit.core import kernel
from kvaudit.core.request import Request
from kvaudit.engines.catalog import ENGINES, candidates, get_scheme
from kvaudit.engines.sglang import keys as sglang
from kvaudit.engines.trtllm import keys as trtllm
from kvaudit.schemes import cpython

VECTORS = Path(__file__).parents[2] / "fixtures" / "vectors"
OTHER_SHAPES = ("-chat", "-collisions", "-example", "-names", "-salt-ids")
KEYS = sorted(f.stem for f in VECTORS.glob("*.jsonl") if not f.stem.endswith(OTHER_SHAPES))


def cases(*names):
    return [
        pytest.param(json.loads(line), id=f"{name}:{number}")
        for name in names
        for number, line in enumerate((VECTORS / f"{name}.jsonl").read_bytes().splitlines(), 1)
    ]


def keys_of(case):
    keys = get_scheme(case["scheme"]).keys(Request.of(case["request"]), case["block_size"])
    return [key.hex() for key in keys]


@pytest.mark.parametrize("case", cases(*KEYS))
def test_keys(case):
    scheme, request = get_scheme(case["scheme"]), Request.of(case["request"])
    assert keys_of(case) == case["keys"]
    assert all(len(key) == 2 * scheme.key_size for key in case["keys"])
    assert scheme.suffix(request.scope) == case.get("suffix", "")
    assert get_scheme(str(scheme)) == scheme
    if root := scheme.reuse_root(request.scope):
        assert root.hex() == case["root"]


def test_keys_in_plain_python(monkeypatch):
    monkeypatch.setattr(kernel, "IN_USE", False)
    for (case,), *_ in cases(*KEYS):
        assert keys_of(case) == case["keys"], case["scheme"]


def test_keys_on_an_interpreter_with_another_hash(monkeypatch):
    for module in (cpython, sglang, trtllm):
        monkeypatch.setattr(module, "tuple_hash", cpython.portable_hash)
    for (case,), *_ in cases("trtllm", "sglang", "lmcache", "lmcache-options"):
        assert keys_of(case) == case["keys"]


def test_going_on_from_a_parent_gives_the_remaining_keys():
    for (case,), *_ in cases(*KEYS):
        scheme, size, record = get_scheme(case["scheme"]), case["block_size"], case["request"]
        if not scheme.resumable or not case["keys"]:
            continue
        media = [item | {"offset": item["offset"] - size} for item in record.get("mm", ())]
        rest = Request.of(record | {"tokens": record["tokens"][size:], "mm": media})
        keys = scheme.keys(rest, size, parent=bytes.fromhex(case["keys"][0]))
        assert [key.hex() for key in keys] == case["keys"][1:], case["scheme"]


@pytest.mark.parametrize("case", cases("vllm-example"))
def test_the_example_connector_names_a_folder_after_its_prefix(case):
    stored_blocks = (len(case["request"]["tokens"]) - 1) // case["block_size"]
    assert keys_of(case)[stored_blocks - 1] == case["folder"]


@pytest.mark.parametrize("case", cases("trtllm-collisions"))
def test_collisions_and_their_controls(case):
    a, b = keys_of(case["a"]), keys_of(case["b"])
    assert (a, b) == (case["a"]["keys"], case["b"]["keys"])
    equal = [[i, j] for i, x in enumerate(a) for j, y in enumerate(b) if x == y]
    assert equal == case["equal_blocks"]


@pytest.mark.parametrize("rule", ["sha256", "blake3", "libstdcxx"])
@pytest.mark.parametrize("case", cases("trtllm-salt-ids"))
def test_salt_ids(case, rule):
    scope = Request.of({"tokens": [], "salt": case["cache_salt"]}).scope
    root = get_scheme(f"trtllm-v2-scope:salt_id={rule}").reuse_root(scope)
    assert root == sha256(struct.pack("<BQ", 2, case[rule])).digest()


def test_every_shipped_generation_has_vectors():
    covered = {get_scheme(case["scheme"]).name for (case,), *_ in cases(*KEYS, "vllm-example")}
    known = {scheme.name for engine in ENGINES for scheme in candidates(engine)}
    assert known - covered == {"untagged", "trtllm-v2-event-64-strsalt"}


@pytest.mark.parametrize("case", cases("trtllm-strsalt"))
def test_a_string_salt_event_hash_is_the_start_of_its_key(case):
    short = keys_of(case | {"scheme": "trtllm-v2-event-64-strsalt"})
    assert short == [key[:16] for key in case["keys"]]
