"""Key functions that combine a hash for each field, and those that read later tokens or media."""

import zlib
from operator import add, sub, xor

import pytest
from xxhash import xxh3_64_intdigest

from kvaudit import check
from tests.probes.hashers import chain, sha

FIELDS = "lora_name,salt"


def first_of(*cases):
    """The others are slow tests."""
    return [cases[0], *(pytest.param(*case, marks=pytest.mark.slow) for case in cases[1:])]


def faults(function, fields=FIELDS):
    findings = check(hasher=function, fields=fields).findings
    return [" ".join((finding.rule, *finding.fields)) for finding in findings]


def parts(request, size):
    """For each block: a hash of the adapter, one of the salt and one of the prefix."""
    fields = [sha(name, request.get(name)) for name in ("lora_name", "salt")]
    return [[*fields, key] for key in chain(request, size, root=[])]


@pytest.mark.parametrize(
    ("short_hash", "seeds"),
    first_of((xxh3_64_intdigest, (42, 57)), (xxh3_64_intdigest, (2, 1)), (zlib.crc32, (1, 2))),
)
def test_nearby_seeds_do_not_keep_fields_apart(short_hash, seeds):
    def keys(request, size):
        seeded = zip(("lora_name", "salt"), seeds, strict=True)
        hashes = [short_hash(request[n].encode(), seed) for n, seed in seeded if n in request]
        return chain(request, size, root=hashes)

    assert "namespace-collision lora_name salt" in faults(keys)


@pytest.mark.parametrize(
    ("mix", "width", "spell"),
    first_of(
        (add, 16, lambda number: number.to_bytes(16, "little")),
        (xor, 32, lambda number: f"kv:{number:064x}"),
        (sub, 20, lambda number: number - 2**159),
    ),
)
def test_fields_that_are_added_or_xored_are_weak(mix, width, spell):
    def keys(request, size):
        numbers = ([int.from_bytes(h, "big") for h in each] for each in parts(request, size))
        return [spell(mix(mix(a, b), c) % 256**width) for a, b, c in numbers]

    assert faults(keys) == ["weak-key tokens lora_name salt"]


@pytest.mark.parametrize(
    ("join", "fields"),
    first_of(
        (b"".join, FIELDS),
        (lambda hashes: int.from_bytes(b"".join(hashes), "big"), FIELDS),
        (lambda hashes: ":".join(each.hex() for each in hashes), "salt"),
        (lambda hashes: "".join(str(int.from_bytes(each, "big")) for each in hashes), FIELDS),
    ),
)
def test_hashes_side_by_side_are_sound(join, fields):
    assert faults(lambda request, size: list(map(join, parts(request, size))), fields) == []


def test_a_function_of_tokens_alone_passes_and_can_be_locked(tmp_path):
    result = check(hasher=chain, lock=tmp_path / "lock", update_lock=True)
    assert (result.verdict, list(result.table)) == ("clean", ["tokens"])
    assert any("--fields" in line for line in result.untested)
    moved = check(hasher=lambda request, size: chain(request, size, [1]), lock=tmp_path / "lock")
    assert [finding.rule for finding in moved.findings] == ["key-drift"]


@pytest.mark.parametrize(
    ("root", "field"),
    [(lambda request: len(request["tokens"]), "tokens"), (lambda r: r.get("mm", []), "mm")],
)
def test_later_tokens_and_later_media_are_told_apart(root, field):
    found = faults(lambda request, size: chain(request, size, [root(request)]), "mm")
    assert [each for each in found if "unstable" in each] == [f"unstable-key {field}"]
