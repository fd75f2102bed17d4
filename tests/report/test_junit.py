import json
from dataclasses import replace
from itertools import product
from xml.etree import ElementTree

import pytest

from kvaudit.core.findings import SEVERITIES
from kvaudit.report.common import Run
from kvaudit.report.junit import dumps
from tests.captures import FIXTURES
from tests.report.results import HIGH, MEDIUM, PAIR, awkward_results, checked, scanned

TOTALS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def parsed(text):
    """Also checks what CI servers rely on: true totals, and a name of its own for each test."""
    root = ElementTree.fromstring(text.encode("ascii"))
    for element, (total, tag) in product((root, *root), TOTALS.items()):
        assert int(element.get(total)) == len(list(root.iter(tag)))
    names = [case.get("name") for case in root.iter("testcase")]
    assert len(set(names)) == len(names) > 0
    return root


def junit(result, fail_on="medium"):
    return parsed(dumps(result, Run(fail_on)))


def exit_code(root):
    return 1 if int(root.get("failures")) else 3 if int(root.get("errors")) else 0


@pytest.mark.parametrize("make", [scanned, checked])
def test_failures_and_errors_agree_with_the_exit_code(make):
    found = [(), (MEDIUM,), (HIGH,), (HIGH, HIGH, MEDIUM)]
    for findings, doubts, fail_on in product(found, [(), ("why",)], SEVERITIES):
        result = make(*findings, doubts=doubts)
        assert exit_code(junit(result, fail_on)) == result.exit_code(fail_on)


def test_what_is_tolerated_waived_or_untested_is_skipped():
    table = {"salt": {"hashed": "pass", "exact": "untested", "tagged": "waived", "strong": "fail"}}
    root = junit(checked(MEDIUM, waived=(HIGH,), untested=("media",), table=table), "high")
    assert {c.get("name"): [e.get("message") for e in c] for c in root.iter("testcase")} == {
        "conclusive": [],
        "weak-key: tokens": ["Below --fail-on high: Keys have 64 bits."],
        "namespace-collision: lora_id, salt": ["Waived: An adapter id meets an equal salt."],
        "salt: hashed": [],
        "salt: exact": ["Not tested"],
        "not tested: media": ["media"],
    }
    assert root.get("skipped") == "4"


def test_a_failure_holds_its_pair():
    lines = junit(checked(HIGH)).find(".//failure").text.splitlines()
    assert tuple(json.loads(line) for line in lines if line.startswith("{")) == PAIR


@pytest.mark.parametrize("result", awkward_results())
def test_awkward_names_give_well_formed_xml(result):
    assert "]]></b>&\"'[bold]{0}[x](y) é漢" in junit(result).find(".//failure").get("message")


def test_so_does_any_character():
    points = [*range(0x300), *range(0xD7F0, 0xE010), *range(0xFDC0, 0x10010), 0x1FFFF, 0x10FFFF]
    text = "".join(map(chr, points))
    result = checked(replace(HIGH, message=text, fields=(text,)), subject=text, notes=(text,))
    assert junit(result).get("failures") == "1"


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (["scan", "snapshots/untagged"], 1),
        (["scan", "captures/vllm-0.30-store/store"], 3),
        (["migrate", "snapshots/untagged", "--to", "trtllm-v2-scope", "--dry-run"], 0),
    ],
)
def test_real_commands_agree_with_their_exit_codes(kvaudit, monkeypatch, arguments, code):
    monkeypatch.chdir(FIXTURES)
    run = kvaudit(*arguments, "--format", "junit")
    assert exit_code(parsed(run.out)) == run.code == code
