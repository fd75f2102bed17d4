"""SARIF's fingerprints and categories are those of release 0.1.0, so alerts survive an upgrade.

That release wrote `fixtures/sarif/identities.json` for the commands below. If a reworded message
fails here, give its finding a `cause` (see `report/sarif.py`). Namespaces' labels cannot change.
"""

import json
from pathlib import Path

import pytest

from kvaudit.core.findings import Finding
from kvaudit.report import sarif
from kvaudit.report.common import Run
from tests.audit.caches import (
    flipped,
    index_lines,
    keys,
    request,
    write_index,
    write_lines,
    write_page,
    write_store,
)
from tests.captures import FIXTURES
from tests.report.results import scanned

RELEASED = json.loads((FIXTURES / "sarif/identities.json").read_text())
SCHEME = "vllm-0.31"
SERVED = [request({}, number, number + 20) for number in range(1, 9)]


def capture(name, target="store", *, log=True):
    evidence = ["--requests", f"captures/{name}/requests.jsonl"] if log else []
    return lambda: ["scan", f"captures/{name}/{target}", *evidence]


def short_page():
    store = write_store(Path("store"), SCHEME, SERVED)
    write_page(store, keys(SCHEME, SERVED[0])[1], size=3)
    return ["verify", store, "--requests", write_lines(Path("log"), SERVED)]


def wrong_key():
    *lines, last = index_lines(SCHEME, SERVED)
    lines.append(last | {"key": flipped(last["key"], 0)})
    return ["scan", write_index(Path("snapshot"), SCHEME, lines)]


def blind_to(scheme, log):
    def prepare():
        snapshot = write_index(Path("snapshot"), scheme, index_lines(scheme, log))
        return ["scan", snapshot, "--requests", write_lines(Path("log"), log)]

    return prepare


COMMANDS = {
    "adapters and salts": capture("vllm-0.30-store"),
    "events alone": capture("vllm-0.30-collision", "events.msgpack", log=False),
    "salts not shown": capture("sglang-0.5.17-events", "events.msgpack", log=False),
    "extra keys": capture("sglang-0.5.19-file"),
    "tags and short keys": capture("lmcache-0.5.6-disk"),
    "the engine in front": capture("vllm-0.30-lmcache-0.5.6-l2"),
    "hidden twins": capture("sglang-0.5.10-events", "events.msgpack", log=False),
    "inconclusive": capture("vllm-0.30-store", log=False),
    "snapshot": lambda: ["scan", "snapshots/untagged"],
    "check": lambda: ["check", "trtllm-v2-lora"],
    "short page": short_page,
    "wrong key": wrong_key,
    "unchained": blind_to("trtllm-connector-pyhash", [request({}, 1, 3), request({}, 2, 3)]),
    "media": blind_to(
        "vllm@0.12:seed=0",
        [request({}, 1, mm=[{"id": "a", "offset": at, "length": 2}]) for at in (0, 1)],
    ),
}


def identities(log):
    (run,) = log["runs"]
    found = (
        f"{each['ruleId']} {each['partialFingerprints']['primaryLocationLineHash']}"
        for each in run["results"]
    )
    return [run["automationDetails"]["id"], *sorted(found)]


@pytest.mark.parametrize("name", COMMANDS)
def test_alerts_keep_their_released_identities(kvaudit, tmp_path, monkeypatch, name):
    for folder in "captures", "snapshots":
        (tmp_path / folder).symlink_to(FIXTURES / folder)
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    ours = identities(kvaudit(*COMMANDS[name](), "--format", "sarif").json)
    assert set(RELEASED[name]) <= set(ours)  # later releases find more


@pytest.mark.parametrize(
    ("name", "rule", "scheme", "cause"),
    [
        ("tags and short keys", "weak-key", "lmcache-0.4.6", "short-key"),
        ("hidden twins", "namespace-collision", None, "hidden-twins"),
        ("short page", "damaged-entry", SCHEME, "wrong-bytes"),
        ("wrong key", "damaged-entry", SCHEME, "wrong-key"),
        ("unchained", "content-blind", "trtllm-connector-pyhash", "unchained"),
        ("media", "content-blind", "vllm-0.11.1:seed=0", "other-content"),
    ],
)
def test_a_finding_with_a_cause_may_say_anything(name, rule, scheme, cause):
    log = sarif.dumps(scanned(Finding(rule, scheme, "Other words.", cause=cause)), Run())
    assert identities(json.loads(log))[1] in RELEASED[name]
