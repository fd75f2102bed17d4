"""CPython's hashes, against what its interpreters print."""

import os
import random
import subprocess
import sys

import pytest

from kvaudit.schemes.cpython import portable_hash, string_hash

EDGES = [0, -1, -2, 2**61 - 2, 2**61 - 1, 2**61, -(2**61), -(2**63), 2**64 - 1, 2**255]

# PYTHONHASHSEED=N python -c "print(hash('N'))", on 3.9 and 3.10, and on 3.11 to 3.13.
ROOTS = {
    0: (-5282990986457227702, 5313149338359954478),
    42: (7858556631870830745, 866561823186450123),
    4294967295: (1316276432756982720, 8891781246207573802),
}


def test_tuples_hash_as_in_this_interpreter():
    rng = random.Random(0)
    for length in range(200):
        parent = rng.choice([*EDGES, rng.getrandbits(64) - 2**63])
        value = (parent, tuple(rng.choices([*EDGES, *range(10)], k=length % 20)), ())
        assert portable_hash(value) == hash(value)


@pytest.mark.parametrize("seed", ROOTS)
def test_strings_hash_as_in_each_python(seed):
    assert tuple(string_hash(str(seed), seed, (3, minor)) for minor in (10, 11)) == ROOTS[seed]


def test_strings_of_every_length_hash_as_in_this_interpreter():
    texts = ["1234567890123456789"[:length] for length in range(1, 20)]
    printed = subprocess.check_output(
        [sys.executable, "-c", f"print(*map(hash, {texts}))"],
        env=os.environ | {"PYTHONHASHSEED": "7"},
    )
    ours = [string_hash(text, 7, sys.version_info[:2]) for text in texts]
    assert ours == list(map(int, printed.split()))
