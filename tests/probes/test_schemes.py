"""`check` on the built-in schemes finds what upstream reported, and nothing that it fixed."""

import functools
import json

import pytest

from kvaudit import check
from kvaudit.core.errors import InputError
from tests.captures import FIXTURES

COLLISION, SENSITIVE = "namespace-collision", "order-sensitive"
LOCK = FIXTURES / "locks/version-1.lock"

FAULTS = {
    "vllm@0.30": ["namespace-collision lora_name salt", "namespace-collision lora_path"],
    "vllm@0.31": [],
    "trtllm-v2-lora": ["namespace-collision salt"],
    "trtllm-v2-taskid": [],
    "trtllm-v2-scope": [],
    "trtllm-v2-scope-u32": [],
    "trtllm-v2-scope-strsalt": [],
    "trtllm-mooncake": ["namespace-collision lora_id"],
    "untagged": [f"{rule} lora_id salt" for rule in (COLLISION, "order-blind", SENSITIVE)],
    "trtllm-v1": ["weak-key tokens"],
    "trtllm-v1-collapsed": [f"{COLLISION} lora_id", f"{COLLISION} salt", "weak-key tokens"],
    "sglang@0.5.23": ["namespace-collision extra_key lora_id"],
    "lmcache-mp@0.5.6": ["namespace-collision lora_name"],
}
AMONG_OTHERS = {
    "trtllm-connector-pyhash": ["content-blind tokens", "order-blind tokens", "weak-key tokens"],
    "vllm@0.28": ["unstable-key tokens"],
    "vllm@0.11.0:seed=0": ["order-sensitive lora_id"],
    "lmcache@0.5.6": [f"{COLLISION} lora_name", f"{COLLISION} tags", "order-sensitive tags"],
}
SAMPLE = {"vllm@0.30", "trtllm-v2-scope-u32", "untagged", "trtllm-v1", "vllm@0.28"}
"""The other schemes are checked by the slow tests."""

checked = functools.cache(check)


def sampled(schemes):
    return [pytest.param(s, marks=[] if s in SAMPLE else pytest.mark.slow) for s in schemes]


def faults(result):
    return sorted(" ".join((found.rule, *sorted(found.fields))) for found in result.findings)


@pytest.mark.parametrize("scheme", sampled(FAULTS))
def test_exactly_these_faults(scheme):
    result = checked(scheme)
    assert (faults(result), result.doubts) == (FAULTS[scheme], ())


@pytest.mark.parametrize("scheme", sampled(AMONG_OTHERS))
def test_these_faults_among_others(scheme):
    assert set(faults(checked(scheme))) >= set(AMONG_OTHERS[scheme])


def test_a_swap_fails_one_cell_whichever_probe_meets_it():
    row = checked("untagged").table["salt"]
    assert [name for name in row if row[name] == "fail"] == ["tagged", "ordered", "canonical"]


def test_a_finding_that_covers_two_cells_names_both():
    (both,) = (found for found in check("sglang-0.5.20").findings if "lora_id" in found.fields)
    assert "fails the tagged property; other pairs fail framed" in both.message


def test_a_refusal_does_not_point_into_our_source():
    (line,) = (line for line in checked("trtllm-v2-scope-u32").untested if "Refused" in line)
    assert line.endswith("below 2^31.")


@pytest.mark.usefixtures("lock_only")
def test_drift_is_located_in_a_reformatted_lock(tmp_path):
    text = json.dumps(json.loads(LOCK.read_text()), indent=2)
    (tmp_path / "lock").write_text(text, encoding="utf-8-sig", newline="\r\n")
    (drift,) = check("trtllm-v2-scope-u32", lock=tmp_path / "lock").findings
    assert '"keys"' in text.splitlines()[drift.locations[0].line - 1]


def test_a_merge_conflict_in_a_lock_is_named(tmp_path):
    (tmp_path / "lock").write_text(LOCK.read_text().replace("\n", "\n<<<<<<< HEAD\n", 1))
    with pytest.raises(InputError, match="lock:2: has a merge conflict"):
        check("trtllm-v2-scope", lock=tmp_path / "lock")


def test_a_seed_pins_a_random_root():
    assert "unstable-key tokens" not in faults(check("vllm@0.28:seed=0"))


def test_the_result_is_the_same_every_time():
    assert check("vllm@0.30") == checked("vllm@0.30")


def test_a_pair_is_small_and_can_be_pasted_into_hash(kvaudit, tmp_path):
    for finding in checked("vllm@0.30").findings:
        log = tmp_path / "pair.jsonl"
        log.write_text("\n".join(map(json.dumps, finding.example.requests)))
        lines = kvaudit("hash", "vllm@0.30", "--requests", log, "--block-size", 16).out
        first, second = map(json.loads, lines.splitlines())
        assert first == second
        assert len(first["keys"]) == 1


@pytest.mark.parametrize("name", ["empty.jsonl", "ledger.key"])
def test_hash_does_not_exit_as_done_without_a_request(kvaudit, tmp_path, name):
    (tmp_path / name).touch()
    run = kvaudit("hash", "vllm@0.30", "--requests", tmp_path, "--block-size", 16)
    assert (run.code, run.out) == (3, "")
    assert "no request" in run.err


@pytest.mark.usefixtures("lock_only")
def test_the_lock_of_version_1_holds_its_scheme_and_catches_the_next():
    assert check("trtllm-v2-scope", lock=LOCK).verdict == "clean"
    (drift,) = check("trtllm-v2-scope-u32", lock=LOCK).findings
    assert drift.rule == "key-drift"
    assert "all requests" in drift.message


@pytest.mark.parametrize(
    ("old", "new", "cold"),
    [
        ("trtllm-v2-lora", "trtllm-v2-taskid", ["salted"]),
        ("vllm@0.18:seed=0", "vllm@0.19:seed=0", ["media"]),
        ("vllm@0.30", "vllm@0.31", ["adapter", "salted", "media"]),
    ],
)
@pytest.mark.usefixtures("lock_only")
def test_drift_says_which_requests_go_cold(tmp_path, old, new, cold):
    check(old, lock=tmp_path / "lock", update_lock=True)
    drift = [f for f in check(new, lock=tmp_path / "lock").findings if f.rule == "key-drift"]
    assert [finding.message.split()[3] for finding in drift] == cold


@pytest.mark.parametrize(
    ("old", "new", "drifts"),
    [
        ("lmcache-mp@0.4.6", "lmcache-mp@0.4.7", True),
        ("lmcache-mp@0.4.7", "lmcache-mp@0.5.6", False),
        ("lmcache@0.3.5", "lmcache@0.3.6", True),
        ("lmcache@0.3.9", "lmcache@0.3.10", True),
        ("lmcache@0.3.12", "lmcache@0.3.13", True),
        ("lmcache@0.3.13", "lmcache-0.3.4", False),
        ("lmcache@0.4.5", "lmcache@0.4.6", False),
        ("sglang@0.5.1", "sglang@0.5.2", True),
        ("sglang@0.5.20", "sglang@0.5.23", False),
        ("sglang@0.5.23", "sglang@1.0.1", True),
    ],
)
@pytest.mark.usefixtures("lock_only")
def test_a_new_spelling_of_the_same_keys_is_drift(tmp_path, old, new, drifts):
    check(old, lock=tmp_path / "lock", update_lock=True)
    findings = check(new, lock=tmp_path / "lock").findings
    assert ["stored names of all" in finding.message for finding in findings] == [True] * drifts


@pytest.mark.usefixtures("lock_only")
def test_a_lock_with_names_holds_its_scheme_and_one_without_says_so(tmp_path):
    named = FIXTURES / "locks/version-1-names.lock"
    assert check("lmcache-mp@0.4.6", lock=named).verdict == "clean"
    (drift,) = check("lmcache-mp@0.4.7", lock=named).findings
    assert drift.values[1] == drift.values[0].replace("@0x01000100@", "@0x01000100@0@")
    document = json.loads(named.read_text())
    for case in document["cases"]:
        del case["name"]
    (tmp_path / "lock").write_text(json.dumps(document))
    result = check("lmcache-mp@0.4.7", lock=tmp_path / "lock")
    assert (result.verdict, "has no stored names" in result.notes[0]) == ("clean", True)


def test_an_adapter_meets_a_salt_in_dynamo_and_the_harm_is_misrouting():
    collision, weak = checked("dynamo").findings
    assert faults(checked("dynamo")) == [f"{COLLISION} lora_name salt", "weak-key tokens"]
    first, second = collision.example.requests
    assert (first["lora_name"], second["salt"]) == ("sql", "sqk")
    assert {collision.impact, weak.impact} == {"misrouting"}


@pytest.mark.parametrize("target", ["vllm-0.30-store/store", "vllm-0.30-collision/events.msgpack"])
@pytest.mark.parametrize("command", ["scan --from", "migrate --dry-run --to"])
def test_a_routers_hash_is_no_scheme_for_a_cache(kvaudit, target, command):
    name, *options = command.split()
    run = kvaudit(name, FIXTURES / "captures" / target, *options, "dynamo")
    assert (run.code, "dynamo is a router's hash" in run.err) == (2, True)
