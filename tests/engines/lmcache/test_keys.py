"""LMCache's suffixes, its roots, and which of its keys differ between processes."""

import json
import os
import pickle
import random
import subprocess
import sys
from hashlib import sha256

import cbor2
import pytest

from kvaudit.core.request import Request
from kvaudit.core.scope import Scope
from kvaudit.engines.catalog import get_scheme

UNSTABLE = [
    "lmcache-0.3.4:python=3.11",
    "lmcache-0.3.4:seed=0,python=3.10",
    "lmcache-0.4.1:algo=sha256",
    "lmcache-0.4.6:algo=sha256_cbor",
    "lmcache-0.4.6:seed=random",
    "lmcache-0.4.6:seed=vllm-none-hash",
    "lmcache-mp-0.4.7:algo=builtin,python=3.11",
    "lmcache-mp-0.4.7:algo=sha256_cbor",
]
STABLE = [
    "lmcache-0.3.3",
    "lmcache-0.3.4",
    "lmcache-0.3.4:algo=sha256,seed=0,python=3.11",
    "lmcache-0.4.6:python=3.11",
    "lmcache-0.4.6:seed=5,python=3.10",
    "lmcache-mp-0.4.7:algo=builtin,seed=0",
    "lmcache-mp-0.4.7:seed=random",
]


def keys(spec, size=2, **record):
    return get_scheme(spec).keys(Request.of({"tokens": [1, 2, 3, 4]} | record), size)


def suffix(spec, **record):
    return get_scheme(spec).suffix(Scope.of(record))


def test_only_unstable_schemes_give_other_keys_in_another_process():
    program = (
        "import json, sys; from kvaudit.core.request import Request;"
        "from kvaudit import get_scheme; request = Request.of({'tokens': [1, 2]});"
        "print(json.dumps({s: get_scheme(s).keys(request, 2)[0].hex() for s in sys.argv[1:]}))"
    )
    command = [sys.executable, "-c", program, *UNSTABLE, *STABLE]
    there = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": "99"}))
    assert [spec for spec, key in there.items() if key != keys(spec)[0].hex()] == UNSTABLE
    assert [spec for spec in there if get_scheme(spec).unstable] == UNSTABLE
    assert all(keys(spec) == keys(spec) for spec in there)


@pytest.mark.parametrize(
    ("spec", "seed", "root"),
    [
        ("lmcache-0.4.6:algo=builtin", "0", "49bc192c478bfc2e"),
        ("lmcache-0.4.6:python=3.10", "0", f"{-5282990986457227702 % 2**64:x}"),
        ("lmcache-0.4.6:algo=sha256_cbor", "0", "4e1195df020de59e"),
        ("lmcache-0.4.6:algo=sha256_cbor", "0", sha256(cbor2.dumps("0")).hexdigest()),
        ("lmcache-0.3.4:algo=sha256_cbor", "0", sha256(cbor2.dumps("0")).hexdigest()),
    ],
)
def test_a_root_can_be_given_for_its_seed(spec, seed, root):
    assert keys(f"{spec},seed={seed}") == keys(f"{spec},root={root}")


@pytest.mark.parametrize("size", [1, 3, 4, 24, 256])
@pytest.mark.parametrize("root", [0, 255, 2**31, 2**63, 2**64 - 1])
@pytest.mark.parametrize("algo", ["sha256", "sha256_cbor"])
def test_cut_digests_against_plain_pickle_and_cbor(algo, root, size):
    tokens = random.Random(size).choices([0, 23, 24, 255, 256, 65535, 65536, 2**31 - 1], k=600)
    parent, expected = root, []
    for start in range(0, len(tokens) - size + 1, size):
        value = (parent, tuple(tokens[start : start + size]), ())
        data = cbor2.dumps(value, canonical=True) if "cbor" in algo else pickle.dumps(value, 5)
        expected.append(sha256(data).digest()[:8])
        parent = int.from_bytes(expected[-1], "big")
    assert keys(f"lmcache-0.4.6:algo={algo},root={root:016x}", size, tokens=tokens) == expected


def test_tags_are_not_escaped_and_came_with_0_3_4():
    two = {"user": "alice", "region": "eu"}
    assert suffix("lmcache@0.3.4", tags=two) == suffix(
        "lmcache@0.3.4", tags={"user": "alice@region%eu"}
    )
    assert suffix("lmcache@0.3.3", tags=two) == ""


@pytest.mark.parametrize("salt", ["a@b", "a/b", "a\\b", "a\0b", "x" * 129, 7])
def test_a_salt_is_refused_only_where_it_reaches_a_name(salt):
    for ask in (keys, suffix):
        with pytest.raises(ValueError, match="LMCache takes"):
            ask("lmcache-mp-0.4.4", salt=salt)
    for spec in ("lmcache-mp-0.4.2", "lmcache-mp-0.4.7:connector=saltless", "lmcache-0.4.6"):
        assert (keys(spec, salt=salt), suffix(spec, salt=salt)) == (keys(spec), "")


def test_a_salt_is_measured_in_characters():
    assert suffix("lmcache-mp-0.4.7", salt="é" * 128) == "@" + "é" * 128


def test_a_prompt_shorter_than_a_chunk_has_a_key_if_unfull_chunks_are_saved():
    spec = "lmcache-0.3.4:unfull=true"
    assert get_scheme(spec).short_blocks
    assert keys(spec, 256) == keys("lmcache-0.3.4", 4)
    assert keys(spec, 2) == keys("lmcache-0.3.4", 2)
