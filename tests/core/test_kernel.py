"""The C extension against plain Python, on seeded random and damaged input.

`make test-kernel` runs this under AddressSanitizer and UBSan. KVAUDIT_FUZZ_ROUNDS makes it longer.
"""

import json
import os
import random
from contextlib import suppress
from dataclasses import astuple
from hashlib import sha256

import numpy as np
import pytest

from kvaudit.core import kernel
from kvaudit.core.errors import InputError
from kvaudit.core.numbering import Numbering, fingerprints
from kvaudit.core.request import Request
from kvaudit.engines.catalog import all_engines, layouts
from kvaudit.evidence.requests import RequestLog, Tally
from kvaudit.files.text import line_ends
from kvaudit.schemes.chains import Algorithm, ChainScheme, sha256_digest
from kvaudit.schemes.encodings import CBOR, PICKLE
from kvaudit.stores.listing import read_listing

ROUNDS = int(os.environ.get("KVAUDIT_FUZZ_ROUNDS", "100"))
EDGES = [0, 1, 9, 10, 23, 24, 255, 256, 65535, 65536, 10**7 - 1, 10**7, 2**31 - 1, 2**31, 2**32 - 1]
NOISE = [
    *(bytes([byte]) for byte in b'0019af,, []{}"\\-.eE/:\n\t\0\x7f\x80\xb0\xff'),
    b"",
    b"9" * 11,
]


def test_it_is_built_where_that_is_required():
    """CI sets the variable to the folder that the extension must come from."""
    if folder := os.environ.get("KVAUDIT_KERNEL_IN"):
        assert kernel.IN_USE, kernel.WHY_NOT
        assert os.path.samefile(os.path.dirname(kernel.native.__file__), folder)
    else:
        pytest.skip("KVAUDIT_KERNEL_IN is not set")


@pytest.fixture
def rounds():
    if not kernel.IN_USE:
        pytest.skip(kernel.WHY_NOT)
    return map(random.Random, range(ROUNDS))


@pytest.fixture
def agree(monkeypatch):
    """Runs a function both ways, compares what it returns or raises, and gives that."""

    def outcome(function, arguments, is_native):
        monkeypatch.setattr(kernel, "IN_USE", is_native)
        monkeypatch.setattr("kvaudit.schemes.chains._last.asked", None, raising=False)
        try:
            return function(*arguments)
        except (ValueError, InputError) as error:
            return str(error)

    def both(function, *arguments):
        plain = outcome(function, arguments, False)
        assert outcome(function, arguments, True) == plain
        return plain

    return both


def some_tokens(rng, count):
    return rng.choices(
        [*EDGES[: rng.choice([11, 13, 15])], *rng.sample(range(150_000), 8)], k=count
    )


def damaged(rng, text):
    for _ in range(rng.choice([0, 1, 1, 3])):
        at = rng.choice([0, len(text), rng.randrange(len(text) + 1), rng.randrange(len(text) + 1)])
        text = text[:at] + rng.choice(NOISE) + text[at + rng.choice([0, 1, 1]) :]
    return text


def test_every_chain(rounds, agree):
    every = (scheme for engine in all_engines() for scheme in engine.candidates(None))
    schemes, hashed = [scheme for scheme in every if isinstance(scheme, ChainScheme)], set()
    for rng in rounds:
        for scheme in rng.sample(schemes, 10):
            size = rng.choice([1, 2, 3, 4, 16, 23, 24, 256])
            record = {"tokens": some_tokens(rng, rng.randrange(size * rng.choice([2, 9])))}
            record |= rng.choice([{}, {"salt": "a"}, {"lora_name": "é", "lora_path": "K\1" * 200}])
            parent = rng.choice([None, rng.randbytes(scheme.key_size)])
            if isinstance(agree(scheme.keys, Request.of(record), size, parent), list):
                hashed.add(scheme.engine)
    assert hashed == {"vllm", "sglang", "lmcache", "lmcache-mp", "trtllm"}


def test_integer_parents_of_every_length(rounds, agree):
    for rng in rounds:
        for encoding in PICKLE, CBOR:
            size = rng.choice([8, 32])
            algorithm = Algorithm(encoding, sha256_digest, size, 32 - size, integer=True)
            bits = rng.choice([rng.randrange(8 * size), 8 * rng.randrange(size) + 7])
            parent = rng.choice([rng.getrandbits(bits), 2**bits, 2**bits - 1]).to_bytes(size, "big")
            tokens = np.array(some_tokens(rng, 8), np.uint32)
            assert len(agree(algorithm.chain, parent, tokens, 4, None, {})) == 2 * size


def test_token_ids(rounds):
    accepted = 0
    for rng in rounds:
        for _ in range(50):
            ids = some_tokens(rng, rng.randrange(1, 8))
            text = damaged(rng, rng.choice([",", ", "]).join(map(str, ids)).encode())
            exact = np.frombuffer(text, np.uint8).copy()  # bytes would hide a read of one more
            if tokens := kernel.native.parse_tokens(exact):
                assert np.frombuffer(tokens, np.uint32).tolist() == json.loads(b"[%b]" % text)
                accepted += 1
    assert accepted > 10 * ROUNDS
    assert not kernel.native.parse_tokens(b"%d" % (2**64 + 1))  # it would wrap around to 1


def test_lines_of_a_log(rounds, agree, tmp_path):
    def read(fields):
        tally = Tally()
        requests = list(RequestLog([tmp_path / "log"], fields=fields).requests(tally))
        found = [(each.tokens.tolist(), each.scope.fields, *astuple(each)[2:]) for each in requests]
        return found, list(tally.doubts())

    for rng in rounds:
        for _ in range(5):
            long, other = some_tokens(rng, 120), some_tokens(rng, rng.choice([2, 120]))
            members = [
                ("salt", "a"),
                ("salt", json.dumps(other)),
                ("output_tokens", other),
                ("output_tokens", [2**40, {"digest": "00" * 32}]),
                ("input_ids", rng.choice([long, other])),
                ("body", {"tokens": other, "cache_salt": "b"}),
                ("mm", [{"id": "a", "offset": rng.choice([0, 100]), "length": 1}]),
                ("status", rng.choice([200, 429])),
                ("cached_tokens", 64),
            ]
            members = [("tokens", rng.choice([long, long, [long]])), *rng.sample(members, 2)]
            text = ", ".join(f'"{name}": {json.dumps(v)}' for name, v in rng.sample(members, 3))
            (tmp_path / "log").write_bytes(damaged(rng, b"{%b}" % text.encode()))
            agree(read, rng.choice([{}, {}, {"tokens": "body.tokens"}]))


def test_names_in_a_listing(rounds, agree, tmp_path):
    def read():
        listing = read_listing(tmp_path / "names", layouts())
        return sorted(map(listing.entries.name, range(len(listing.entries)))), set(listing.notices)

    forms = "./m_0123456789ab_r0/{0:.3}/{1:.2}_g0/{0}.bin", "{0}_a-model_0_1.bin"
    for rng in rounds:
        keys = (sha256(rng.randbytes(8)).hexdigest() for _ in range(rng.choice([1, 70])))
        form = rng.choice(forms)
        names = [form.format(key, key[3:]).encode() for key in keys]
        text = b"\n".join(damaged(rng, name) if rng.random() < 0.3 else name for name in names)
        (tmp_path / "names").write_bytes(text)
        agree(read)
        agree(lambda data: line_ends(data).tolist(), text + b"\n" * rng.choice([0, 1, 3000]))


def test_the_table_of_keys(rounds, agree):
    def numbers(seed):
        rng = np.random.default_rng(seed)
        table, found, size = Numbering(int(rng.integers(2, 4))), [], rng.choice([4, 8, 12, 16, 32])
        for count in rng.choice([0, 1, 30, 2000], 4):
            keys = rng.integers(0, 2, (count, rng.choice([size, 32])), np.uint8)
            keys[:, 3:-9] = 7  # so that many repeat
            prints = fingerprints(keys, int(size))
            found += prints.tolist(), table.find(prints).tolist(), table.number(prints).tolist()
        return found, table.values.tolist()

    for rng in rounds:
        agree(numbers, rng.getrandbits(32))


@pytest.mark.parametrize("word", range(3))
def test_the_table_tells_apart_keys_that_differ_in_one_word(rounds, agree, word):
    prints = np.zeros((500, 3), np.uint64)
    prints[:, word] = np.random.default_rng(0).integers(2**63, size=500)
    assert agree(lambda: Numbering().number(prints).tolist()) == list(range(500))


def test_arguments_that_do_not_fit_together_are_refused(rounds):
    def array(rng):
        data = rng.choice([rng.randbytes, bytes, b"\xff".__mul__])(
            rng.choice([0, 3, 8, 24, 32, 64])
        )
        return np.frombuffer(data, np.uint8).copy()[rng.choice([0, 0, 0, 1]) :]

    kinds = {
        "a": array,
        "n": lambda rng: rng.choice([-(2**63), -1, 0, 0, 1, 1, 2, 3, 8, 32, 33, 2**63 - 1]),
        "h": lambda rng: rng.choice([None, sha256_digest, len, lambda _: b"short"]),
    }
    signatures = {
        "sha256_chain": "aann",
        "tuple_chain": "aanannnh",
        "read_names": "aaaannaa",
        "fingerprints": "anna",
        "number": "aannana",
    }
    refused = 0
    for rng in rounds:
        for name, signature in [*signatures.items()] * 10:
            refused += 1
            with suppress(ValueError):
                getattr(kernel.native, name)(*(kinds[kind](rng) for kind in signature))
                refused -= 1
    assert 30 * ROUNDS < refused < 50 * ROUNDS
