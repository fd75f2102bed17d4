"""The reports on what the probes really find."""

import json
import re
import shlex
from xml.etree import ElementTree

import pytest

from kvaudit import check
from kvaudit.report.rules import GUIDES
from tests.report.sarif_logs import places, validator

COMPARISON = re.compile(
    r"With block size (\d+), keys\[(\d+)\] of (?:these two requests|"
    r"the first request and keys\[(\d+)\] of the second) (are equal|differ),"
)

HASHER = """\
import json
from hashlib import sha256

{root}

{chain}

def block_keys(request, block_size):
    keys, tokens = [root(request)], request["tokens"]
    for end in range(block_size, len(tokens) + 1, block_size):
        keys.append(chain(keys[-1], tokens[end - block_size : end]))
    return keys[1:]
"""
SOUND = {"root": GUIDES["namespace-collision"].after, "chain": GUIDES["order-blind"].after}
FIELDS = "lora_name,salt"
PROBED = [
    "namespace-collision",
    "order-blind",
    "content-blind",
    "order-sensitive",
    "unstable-key",
    "weak-key",
]


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def write_hasher(folder, *examples):
    replaced = {re.match(r"def (\w+)", code)[1]: code for code in examples}
    (folder / "keys.py").write_text(HASHER.format(**SOUND | replaced))
    return f"{folder / 'keys.py'}:block_keys"


@pytest.mark.parametrize(
    "scheme", ["untagged", *slow("vllm@0.30", "trtllm-connector-pyhash", "lmcache@0.3.9")]
)
def test_each_pair_shows_its_fault_when_pasted_into_hash(kvaudit, monkeypatch, tmp_path, scheme):
    monkeypatch.setenv("COLUMNS", "80")
    report = kvaudit("check", scheme)
    lines = report.out.splitlines()
    requests = [line for line in lines if line.lstrip().startswith("{")]
    (command,) = (shlex.split(line) for line in lines if "kvaudit hash" in line)
    claims = COMPARISON.findall(report.words)
    assert max(len(line) for line in lines if line not in requests) <= 80
    assert len(requests) == 2 * len(claims) > 0

    log = tmp_path / "pair.jsonl"
    for number, (size, first, second, relation) in enumerate(claims):
        log.write_text("\n".join(requests[2 * number : 2 * number + 2]))
        hashed = kvaudit(*[{"-": log, "N": size}.get(word, word) for word in command[1:]])
        printed = [json.loads(line) for line in hashed.out.splitlines()]
        ours, theirs = ([key + line["suffix"] for key in line["keys"]] for line in printed)
        assert "suffix" in report.words or not any(line["suffix"] for line in printed)
        assert (ours[int(first)] == theirs[int(second or first)]) == (relation == "are equal")


@pytest.mark.parametrize("rule", [PROBED[0], *slow(*PROBED[1:])])
def test_each_before_in_the_manual_breaks_its_rule(tmp_path, rule):
    result = check(hasher=write_hasher(tmp_path, GUIDES[rule].before), fields=FIELDS)
    assert rule in {finding.rule for finding in result.findings}


def test_each_after_in_the_manual_is_sound(tmp_path):
    assert {GUIDES[rule].after for rule in PROBED} == set(SOUND.values())
    assert check(hasher=write_hasher(tmp_path), fields=FIELDS).verdict == "clean"


def test_a_gate_in_ci_points_at_the_hasher_and_the_lock_file(kvaudit, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    gate = ["check", "--hasher", write_hasher(tmp_path), "--fields", FIELDS, "--lock", "keys.lock"]
    assert kvaudit(*gate, "--update-lock").code == 0
    write_hasher(tmp_path, GUIDES["weak-key"].before)
    gate += ["--waive", "weak-key"]

    junit = kvaudit(*gate, "--fail-on", "high", "--format", "junit")
    assert (junit.code, ElementTree.fromstring(junit.out).get("failures")) == (0, "0")

    sarif = kvaudit(*gate, "--format", "sarif")
    results = {entry["ruleId"]: entry for entry in sarif.json["runs"][0]["results"]}
    definition = HASHER.format(**SOUND).partition("def block_keys")[0].count("\n") + 1
    assert sarif.code == 1
    assert places(results["weak-key"]) == [("keys.py", definition)]
    assert places(results["key-drift"])[0][0] == "keys.lock"
    assert [rule for rule, entry in results.items() if entry["suppressions"]] == ["weak-key"]
    validator().validate(sarif.json)
