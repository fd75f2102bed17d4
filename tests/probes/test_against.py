"""`check --against` finds where two key functions disagree, and nothing else."""

import json
import struct

import pytest

from kvaudit import check
from kvaudit.core.errors import InputError
from kvaudit.testing import assert_keys_sound
from tests.probes.hashers import blocks, chain, scope, sha

slow = pytest.mark.slow


def short_keys_of_32_bit_tokens(request, size):
    keys = chain(request, size, block=lambda tokens: struct.pack(f"<{size}I", *tokens))
    return [key[:8] for key in keys]


def no_salt(request, size):
    return chain(request, size, root=scope(request, "salt"))


def lower_case_adapter(request, size):
    return chain(request, size, root=[request.get("lora_name", "").lower(), request.get("salt")])


def untagged(request, size):
    return chain(request, size, root=[request[n] for n in ("lora_name", "salt") if n in request])


def by_order_of_fields(request, size):
    return chain(request, size, root=list(scope(request).items()))


def unchained(request, size):
    return [sha(scope(request), tokens) for tokens in blocks(request, size)]


def no_slash_in_a_salt(request, size):
    if "/" in request.get("salt", ""):
        raise ValueError("a salt is part of a file name")
    return chain(request, size)


def no_keys_for_adapters(request, size):
    return [] if "lora_name" in request else chain(request, size)


def mismatches(result):
    return [finding for finding in result.findings if finding.rule == "scope-mismatch"]


@pytest.mark.parametrize(
    ("other", "fields"),
    [
        (short_keys_of_32_bit_tokens, []),
        (no_slash_in_a_salt, ["salt"]),
        pytest.param(no_salt, ["salt"], marks=slow),
        pytest.param(lower_case_adapter, ["lora_name"], marks=slow),
        pytest.param(untagged, ["lora_name salt"], marks=slow),
        pytest.param(by_order_of_fields, ["lora_name salt"], marks=slow),
        pytest.param(unchained, ["tokens"], marks=slow),
        pytest.param(no_keys_for_adapters, ["lora_name"], marks=slow),
    ],
)
def test_exactly_these_fields(other, fields):
    result = check(hasher=chain, fields="lora_name,salt", against=other)
    assert [" ".join(finding.fields) for finding in mismatches(result)] == fields
    assert len(result.findings) == len(fields)


@pytest.mark.parametrize(("subject", "other"), [(chain, no_salt), (no_salt, chain)])
def test_the_finding_says_which_side_joins_the_requests(subject, other):
    (finding,) = mismatches(check(hasher=subject, fields="salt", against=other))
    assert "no_salt gives these two requests one key" in finding.message
    first, second = map(json.loads, finding.values)
    assert no_salt(first, 16) == no_salt(second, 16)
    assert chain(first, 16) != chain(second, 16)


@slow
def test_a_value_that_only_the_subject_refuses():
    with pytest.raises(AssertionError, match=r"no_slash_in_a_salt\s+refuses"):
        assert_keys_sound(no_slash_in_a_salt, "salt", against=chain)


@slow
def test_the_same_fault_on_both_sides_is_no_mismatch():
    assert mismatches(check("vllm@0.30", against="vllm@0.30:algo=sha256_cbor")) == []


def test_a_scheme_gets_the_adapter_fields_that_the_subject_lacks(kvaudit):
    run = kvaudit("check", "dynamo", "--against", "vllm@0.31", "--format", "sarif")
    (analysis,) = run.json["runs"]
    found = [each for each in analysis["results"] if each["ruleId"] == "scope-mismatch"]
    assert [each["properties"]["fields"] for each in found] == [["lora_name", "salt"]]
    assert analysis["automationDetails"]["id"] == "kvaudit/check/dynamo/against/vllm-0.31/"


def test_a_second_function_without_keys_is_no_pass():
    with pytest.raises(InputError, match="returned 0 keys"):
        check(hasher=chain, against=lambda request, size: [])


@slow
def test_media_are_not_compared_with_a_scheme_that_does_not_cover_them():
    result = check("vllm@0.31", against="dynamo")
    assert [each.fields for each in result.findings] == [("lora_path",), ("lora_name", "salt")]
    assert any("agree on media" in line for line in result.untested)
