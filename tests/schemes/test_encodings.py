"""vLLM's chain against plain pickle and cbor2, on inputs that the vectors do not reach."""

import json
import pickle
import random
from hashlib import sha256

import cbor2
import pytest
from xxhash import xxh3_128

from kvaudit.core.request import Request
from kvaudit.engines.catalog import get_scheme

EDGES = [0, 23, 24, 255, 256, 65535, 65536, 2**31 - 1]
STRINGS = ["a", "é", "租", "mm", "lora", "acme", "x" * 255, "x" * 256]
ALGOS = ["sha256", "sha256_cbor", "xxhash", "xxhash_cbor"]


def reference(algo, record, size, *, tagged=True, integer=False):
    """The definition, on a record decoded as a server would decode it."""

    def digest(value):
        data = cbor2.dumps(value, canonical=True) if "cbor" in algo else pickle.dumps(value, 5)
        key = (xxh3_128 if "xxhash" in algo else sha256)(data).digest()
        return key[-8:] if "64bit" in algo else key

    record = json.loads(json.dumps(record))
    tokens, key, keys = record["tokens"], digest("0"), []
    for start in range(0, len(tokens) - size + 1, size):
        extra = []
        if "lora_name" in record:
            name = record["lora_id" if integer else "lora_name"]
            extra.append(("lora", name, record["lora_path"]) if tagged else name)
        for item in record.get("mm", ()):
            if item["offset"] < start + size and start < item["offset"] + item["length"]:
                pair = (item["id"], item["offset"] - start)
                extra.append(("mm", *pair) if tagged else item["id"] if integer else pair)
        if start == 0 and "salt" in record:
            extra.append(("cache_salt", record["salt"]) if tagged else record["salt"])
        parent = int.from_bytes(key, "big") if integer else key
        key = digest((parent, tuple(tokens[start : start + size]), tuple(extra) or None))
        keys.append(key)
    return keys


def keys(name, algo, record, size):
    return get_scheme(f"{name}:algo={algo},seed=0").keys(Request.of(record), size)


def random_record(rng, length):
    record = {"tokens": rng.choices([*EDGES, *rng.sample(range(150_000), 8)], k=length)}
    if rng.random() < 0.6:
        name, path = rng.choices(STRINGS, k=2)
        record |= {"lora_id": rng.choice(EDGES[1:]), "lora_name": name, "lora_path": path}
    if rng.random() < 0.6:
        record["salt"] = rng.choice(STRINGS)
    cuts = sorted(rng.sample(range(length), rng.choice([0, 0, 2, 8])))
    record["mm"] = [
        {"id": rng.choice(STRINGS), "offset": start, "length": end - start}
        for start, end in zip(cuts[::2], cuts[1::2], strict=True)
    ]
    return record


@pytest.mark.parametrize("size", [1, 2, 3, 4, 16, 23, 24, 256])
@pytest.mark.parametrize("algo", ALGOS)
def test_random_requests(algo, size):
    rng = random.Random(size)
    for _ in range(15):
        record = random_record(rng, rng.choice([20, 300, 800]))
        assert keys("vllm-0.31", algo, record, size) == reference(algo, record, size)
        assert keys("vllm-0.29", algo, record, size) == reference(algo, record, size, tagged=False)


@pytest.mark.parametrize("size", [1, 3, 16])
@pytest.mark.parametrize("algo", ["sha256", "sha256_cbor_64bit"])
def test_integer_parents(algo, size):
    record = random_record(random.Random(size), 600)
    expected = reference(algo, record, size, tagged=False, integer=True)
    assert keys("vllm-0.10", algo, record, size) == expected


LARGE = {
    "tokens past 31 bits": ({"tokens": [2**31, 2**32 - 1] * 100}, 4),
    "tokens past 32 bits": ({"tokens": [1, 2**32, 2**64 - 1] * 100}, 4),
    "just one frame": ({"tokens": [70_000] * 39_000}, 13_000),
    "on the edge of a frame": ({"tokens": [70_000] * 39_300}, 13_100),
    "several frames": ({"tokens": [70_000] * 60_000}, 30_000),
    "a string longer than a frame": (
        {"tokens": [1] * 200, "lora_name": "a", "lora_path": "p" * 70_000},
        16,
    ),
    "memo numbers past 255": (
        {
            "tokens": [1] * 1024,
            "mm": [
                {"id": "z" if n > 200 else f"id{n}", "offset": n, "length": 1} for n in range(300)
            ],
        },
        512,
    ),
}


@pytest.mark.parametrize("algo", ["sha256", "sha256_cbor"])
@pytest.mark.parametrize("case", LARGE)
def test_large_values(case, algo):
    assert keys("vllm-0.31", algo, *LARGE[case]) == reference(algo, *LARGE[case])


def test_one_object_as_name_and_salt_is_hashed_like_two():
    shared = "acme"
    record = {"tokens": [1, 2], "lora_name": shared, "lora_path": shared, "salt": shared}
    assert keys("vllm-0.31", "sha256", record, 2) == reference("sha256", record, 2)


def test_tokens_changed_in_place_are_encoded_again():
    scheme, request = get_scheme("vllm-0.31:seed=0"), Request.of({"tokens": [7] * 320})
    scheme.keys(request, 16)
    request.tokens[:] = 8
    assert scheme.keys(request, 16) == reference("sha256", {"tokens": [8] * 320}, 16)
