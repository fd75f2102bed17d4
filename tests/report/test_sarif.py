import json
import os
import shutil
from dataclasses import replace
from urllib.parse import unquote_to_bytes, urlsplit

import pytest
from jsonschema import ValidationError

from kvaudit.core.findings import RULES, Finding
from kvaudit.core.request import Location
from kvaudit.report.common import Run
from kvaudit.report.sarif import dumps
from tests.captures import FIXTURES, store_and_log
from tests.report.results import HIGH, MEDIUM, PAIR, awkward_results, checked, scanned
from tests.report.sarif_logs import places, validator

RESULTS = [
    scanned(),
    scanned(doubts=("why",)),
    scanned(MEDIUM, kind="snapshot"),
    checked(),
    checked(HIGH, MEDIUM, source=None, subject="vllm@0.30:seed=0"),
    checked(waived=(HIGH,), doubts=("why",), untested=("mm",), stale_waivers=("weak-key",)),
    *awkward_results(),
]


def log(result):
    return json.loads(dumps(result, Run("medium")))


def analysis(result):
    (run,) = log(result)["runs"]
    return run


def fingerprints(run):
    return [entry["partialFingerprints"]["primaryLocationLineHash"] for entry in run["results"]]


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    (tmp_path / "checkout/.git").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "checkout")
    return tmp_path / "checkout"


@pytest.mark.parametrize("result", RESULTS)
def test_every_report_meets_the_oasis_schema(result):
    document = log(result)
    validator().validate(document)
    assert document["$schema"] == validator().schema["id"]


def test_a_real_scan_meets_it_and_a_bad_uri_does_not(kvaudit):
    run = kvaudit("scan", *store_and_log("vllm-0.30-store"), "--format", "sarif")
    document = run.json
    validator().validate(document)
    assert document["runs"][0]["invocations"][0]["exitCode"] == run.code == 1
    place = document["runs"][0]["results"][0]["locations"][0]["physicalLocation"]
    place["artifactLocation"]["uri"] = "not a uri"
    with pytest.raises(ValidationError):
        validator().validate(document)


@pytest.mark.parametrize("result", RESULTS)
def test_every_result_has_what_code_scanning_needs(result):
    run = analysis(result)
    assert run["automationDetails"]["id"].endswith("/")
    assert len(set(fingerprints(run))) == len(run["results"])
    for entry in run["results"]:
        assert run["tool"]["driver"]["rules"][entry["ruleIndex"]]["id"] == entry["ruleId"]
        assert entry["message"]["text"]
        ((uri, line), *_) = places(entry)
        assert urlsplit(uri).path == uri.lstrip("/")
        assert line >= 1


def test_every_rule_has_what_code_scanning_needs(kvaudit):
    rules = {rule["id"]: rule for rule in analysis(checked())["tool"]["driver"]["rules"]}
    for name, severity in RULES.items():
        rule = rules[name]
        assert 0 < len(rule["shortDescription"]["text"]) < len(rule["fullDescription"]["text"])
        assert len(rule["fullDescription"]["text"]) <= 1000
        assert rule["help"]["text"] + "\n" == kvaudit("explain", name).out
        assert not any(syntax in rule["help"]["markdown"] for syntax in ("{", "}", "]("))
        least, most = {"high": (7, 9), "medium": (4, 6.9)}[severity]
        assert least <= float(rule["properties"]["security-severity"]) <= most
        assert "security" in rule["properties"]["tags"]


@pytest.mark.parametrize("make", [scanned, checked])
def test_an_inconclusive_run_never_looks_clean(make):
    def outlook(result):
        run = analysis(result)
        return run["invocations"][0]["executionSuccessful"], [r["ruleId"] for r in run["results"]]

    assert outlook(make()) == (True, [])
    assert outlook(make(doubts=("why",))) == (False, ["inconclusive"])
    assert outlook(make(MEDIUM, doubts=("why",))) == (False, ["weak-key"])


def test_a_waived_finding_is_suppressed_and_keeps_its_fingerprint():
    run = analysis(checked(MEDIUM, waived=(HIGH,)))
    assert [(r["ruleId"], len(r["suppressions"])) for r in run["results"]] == [
        ("weak-key", 0),
        ("namespace-collision", 1),
    ]
    assert fingerprints(run) == fingerprints(analysis(checked(HIGH, MEDIUM)))[::-1]


@pytest.mark.parametrize(
    ("result", "place"),
    [
        (checked(replace(HIGH, locations=(Location("keys.lock", 9),))), ("keys.lock", 9)),
        (checked(HIGH), ("keys.py", 3)),
        (checked(HIGH, source=None, subject="untagged"), ("untagged", 1)),
        (scanned(MEDIUM, kind="snapshot", target="pool"), ("pool/manifest.json", 1)),
        (scanned(replace(MEDIUM, locations=(Location("", 0),))), ("store", 1)),
    ],
)
def test_a_finding_without_a_line_points_at_its_subject(result, place):
    assert places(analysis(result)["results"][0]) == [place]


def test_paths_count_from_the_repository_wherever_the_command_ran(checkout, monkeypatch):
    (checkout / "src").mkdir()
    (checkout.parent / "link").symlink_to(checkout)
    monkeypatch.chdir(checkout / "src")
    spellings = ["a b.py", "../src/a b.py", checkout / "src/a b.py", "../../link/src/a b.py"]
    for file in spellings:
        run = analysis(checked(HIGH, subject=f"{file}:f", source=Location(str(file), 3)))
        assert places(run["results"][0]) == [("src/a%20b.py", 3)]
        assert run["automationDetails"]["id"] == "kvaudit/check/src/a%20b.py:f/"


def test_a_file_outside_the_repository_can_still_be_found(checkout):
    file = str(checkout.parent / "caf\udce9 #1.jsonl")
    run = analysis(scanned(replace(MEDIUM, locations=(Location(file, 2),))))
    artifact = run["results"][0]["locations"][0]["physicalLocation"]["artifactLocation"]
    uri = run["originalUriBaseIds"][artifact["uriBaseId"]]["uri"] + artifact["uri"]
    assert unquote_to_bytes(urlsplit(uri).path) == os.fsencode(file)


def test_a_new_build_of_an_engine_updates_the_same_alerts():
    old, new = (
        analysis(
            checked(replace(HIGH, scheme=name, message=name), subject=name, source=None, equals=())
        )
        for name in ("vllm 0.31.0.dev1", "vllm 0.31.0.dev2")
    )
    assert old["automationDetails"] == new["automationDetails"]
    assert places(old["results"][0]) == places(new["results"][0])
    assert fingerprints(old) == fingerprints(new)


def test_fingerprints_outlast_moved_lines_and_reveal(kvaudit, checkout):
    snapshot = shutil.copytree(FIXTURES / "snapshots/untagged", checkout / "pool")

    def scan(*flags):
        return kvaudit("scan", snapshot, "--format", "sarif", *flags).json["runs"][0]

    before = scan()
    index = snapshot / "index.jsonl"
    index.write_text("".join(reversed(index.read_text().splitlines(keepends=True))))
    after = scan("--reveal")
    assert list(map(places, before["results"])) != list(map(places, after["results"]))
    assert sorted(fingerprints(before)) == sorted(fingerprints(after))
    assert all(fingerprint.endswith(":1") for fingerprint in fingerprints(after))


def test_a_message_holds_its_pair_and_no_placeholder_or_link():
    (entry,) = analysis(checked(replace(HIGH, message="{0} [name](uri)")))["results"]
    message, _, *pair = entry["message"]["text"].format().splitlines()
    assert message == "{0} [name\\](uri)"
    assert tuple(map(json.loads, pair)) == PAIR == tuple(entry["properties"]["example"]["requests"])


def test_a_huge_report_is_cut_to_the_limits_and_says_so():
    lines = tuple(Location("log", line) for line in range(1, 2000))
    many = [Finding("foreign-prefix", None, "text", lines[:1], (str(n),)) for n in range(5001)]
    run = analysis(scanned(replace(HIGH, locations=lines), *many))
    assert (len(run["results"]), len(places(run["results"][0]))) == (5000, 100)
    (notice,) = run["invocations"][0]["toolExecutionNotifications"]
    assert "5,000 of 5,002" in notice["message"]["text"]
