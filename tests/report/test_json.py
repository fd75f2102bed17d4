import json

from kvaudit.report.common import Run
from kvaudit.report.json import dumps
from tests.report.results import HIGH, MEDIUM, PAIR, checked, scanned


def document(result):
    return json.loads(dumps(result, Run()))


def test_a_check_has_the_fields_of_every_report():
    scan, check = document(scanned(MEDIUM)), document(checked(HIGH))
    common = {
        "schema": 1,
        "command": "check",
        "verdict": "findings",
        "from": "keys.py:block_keys",
        "to": None,
        "block_size": 16,
        "entries": dict.fromkeys(scan["entries"], 0),
        "actions": dict.fromkeys(scan["actions"], 0),
    }
    assert {name: check[name] for name in common} == common
    assert check["findings"][0].keys() == scan["findings"][0].keys()


def test_an_example_keeps_the_order_of_its_fields():
    (finding,) = document(checked(HIGH))["findings"]
    example = finding["example"]
    assert finding["fields"] == ["lora_id", "salt"]
    assert (example["block_size"], example["blocks"], example["equal"]) == (32, [1, 1], True)
    assert [list(r.items()) for r in example["requests"]] == [list(r.items()) for r in PAIR]


def test_waived_findings_are_listed_apart():
    check = document(checked(waived=(MEDIUM,), stale_waivers=("key-drift",), untested=("mm",)))
    assert (check["verdict"], check["findings"]) == ("clean", [])
    assert [finding["rule"] for finding in check["waived"]] == ["weak-key"]
    assert (check["stale_waivers"], check["untested"]) == (["key-drift"], ["mm"])
    assert check["table"]["salt"] == {"hashed": "pass"}


def test_equal_to_no_scheme_is_not_the_same_as_not_compared():
    assert [document(checked(equals=equals))["equals"] for equals in ((), None)] == [[], None]
