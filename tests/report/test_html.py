"""The HTML report, read as a document."""

import re
import shutil

import pytest

from kvaudit.core.findings import RULES, Finding
from kvaudit.report.rules import GUIDES
from tests.captures import CAPTURES, FIXTURES, store_and_log
from tests.report.pages import HOSTILE, lookalikes, namesakes, page_of, parsed, scan_of, text_of
from tests.report.results import HIGH, MEDIUM, awkward_results, checked, scanned

VLLM = store_and_log("vllm-0.30-store")
AUDIT = ["status", "namespaces", "spread", "schemes"]


def sections(page):
    return {section.get("id"): text_of(section) for section in parsed(page).iter("section")}


@pytest.mark.parametrize(
    ("arguments", "code", "headline", "anchors"),
    [
        (
            ["scan", *VLLM],
            1,
            "Findings 16 of 33",
            ["status", "exposures", *AUDIT[1:], "migration", "findings", "next"],
        ),
        (
            ["verify", FIXTURES / "snapshots/trtllm-v2-lora"],
            1,
            "Findings 6 of 30",
            [*AUDIT, "migration", "findings", "next"],
        ),
        (
            ["migrate", *VLLM, "--to", "vllm@0.31", "--dry-run"],
            0,
            "Findings 16 of 33",
            ["migration", *AUDIT, "findings", "next"],
        ),
        (
            ["invalidate", *VLLM, "--adapter", "sql", "--dry-run"],
            0,
            "Plan 3 of 33",
            ["removal", *AUDIT[:3], "findings", "notes"],
        ),
        (["scan", *store_and_log("vllm-0.35-store")], 0, "Clean No ", ["status", "schemes"]),
        (["scan", VLLM[0]], 3, "Inconclusive Without evidence", ["inventory", "next"]),
        (
            ["check", "trtllm-connector-pyhash"],
            1,
            "Findings ",
            ["probes", "findings", "untested", "next"],
        ),
    ],
)
def test_each_command_gives_its_verdict_first(kvaudit, arguments, code, headline, anchors):
    run = kvaudit(*arguments, "--format", "html")
    assert run.code == code
    assert text_of(parsed(run.out).find("body")[0].find("h1")).startswith(headline)
    assert list(sections(run.out)) == anchors


def test_doubts_stand_with_the_verdict():
    header = parsed(page_of(scanned(doubts=("Pass --from.",)))).find("body/header")
    assert "Pass --from." in text_of(header)


def test_the_pictures_say_in_words_what_they_show(kvaudit):
    page = kvaudit("scan", *VLLM, "--format", "html").out
    labels = {svg.get("aria-label") for svg in parsed(page).iter("svg")}
    assert labels >= {
        "17 sound, 4 shared, 12 tainted",
        "vllm-0.29 (vLLM 0.29 to 0.30): shared keys",
        "vllm-0.31 (vLLM 0.31 to 0.36): separate keys",
        "sound: 5 keep, 12 rekey; shared: 4 invalidate; tainted: 12 invalidate",
    }
    assert "1 block, shared adapter acme salt #1" in " ".join(sections(page)["spread"].split())


def test_the_next_command_is_that_of_the_text_report(kvaudit):
    command = kvaudit("scan", *VLLM).out.splitlines()[-1].strip()
    assert command in sections(kvaudit("scan", *VLLM, "--format", "html").out)["next"].splitlines()


@pytest.mark.parametrize("rule", RULES)
def test_a_finding_comes_with_the_advice_for_its_reader(rule):
    guide, finding = GUIDES[rule], Finding(rule, "a", "It is so.")
    for_operator, for_author = (
        sections(page_of(make(finding)))["findings"] for make in (scanned, checked)
    )
    for shown, advice in (for_operator, guide.remedy), (for_author, guide.fix or guide.remedy):
        for text in ("It is so.", guide.meaning, guide.risk, advice):
            assert text.replace("`", "") in shown
    assert guide.after in for_author
    assert (guide.after in for_operator) == (guide.fix is None)


def test_a_check_shows_its_pair_and_what_was_waived():
    shown = sections(page_of(checked(HIGH, waived=(MEDIUM,), stale_waivers=("key-drift",))))
    assert '"lora_id": 7}\n{"salt": 7, ' in shown["findings"]
    assert MEDIUM.message in shown["waived"]
    assert "key-drift is stale" in shown["notes"]


def test_a_run_in_place_can_be_reported_again_from_its_journal(kvaudit, tmp_path):
    store = shutil.copytree(VLLM[0], tmp_path / "store")
    command = "migrate", store, *VLLM[1:], "--to", "vllm@0.31", "--trust-log", "--in-place"
    first = sections(kvaudit(*command, "--format", "html", "--reveal").out)
    again = kvaudit(*command, "--format", "html").out
    assert "salt 'acme'" in first["spread"]
    assert "salt 'acme'" not in text_of(parsed(again))
    for shown in (first, sections(again)):
        assert "5 kept, 12 rekeyed, 16 quarantined" in shown["migration"]
        assert f"kvaudit rollback {store}" in shown["next"]


def test_names_stay_text(tmp_path):
    tame = parsed(page_of(scan_of(tmp_path, lookalikes("abc"), reveal=True)))
    hostile = parsed(page_of(scan_of(tmp_path, lookalikes(HOSTILE), reveal=True)))
    assert [(e.tag, e.attrib) for e in hostile.iter()] == [(e.tag, e.attrib) for e in tame.iter()]
    assert all(f"adapter {name}" in text_of(hostile) for name in HOSTILE)


@pytest.mark.parametrize("result", awkward_results(), ids=["scan", "check"])
def test_control_characters_are_spelled_out(result):
    page = page_of(result)
    assert page.isascii()
    assert r"a\x00\x1b[2J\r\n\udc80\ufffe]]></b>&" in text_of(parsed(page).find("body"))


def test_nothing_outside_the_file_is_named(kvaudit):
    page = kvaudit("scan", *VLLM, "--format", "html").out
    document = parsed(page)
    policy = document.find("head/meta[@http-equiv='Content-Security-Policy']")
    assert policy.get("content").startswith("default-src 'none';")
    ids = {f"#{element.get('id')}" for element in document.iter()}
    assert set(re.findall(r'(?:href="|src="|url\()([^")]*)', page)) <= ids
    assert not re.search("<script|<link|@import|://", page)


@pytest.mark.parametrize("count", [200, pytest.param(10_000, marks=pytest.mark.slow)])
def test_many_namespaces_make_a_small_page(tmp_path, count):
    pairs = count // 2
    for log, summed_up in (
        (namesakes(count), [f"and {count - 4:,} more", f"and {count - 3:,} more branches"]),
        (lookalikes(map(str, range(pairs))), [f"{pairs - 5:,} more groups", f"{pairs - 3:,} more"]),
    ):
        page = page_of(scan_of(tmp_path, log))
        assert len(page) < 50_000
        for words in (*summed_up, f"{count - 9:,} more namespaces"):
            assert words in page


def test_many_findings_and_long_names_make_a_small_page():
    findings = (Finding("weak-key", "a", f"{number} {'x' * 5000}") for number in range(1000))
    page = page_of(scanned(*findings, notes=("note",) * 1000))
    assert len(page) < 100_000
    assert "970 more findings" in page


def targets():
    sample = "vllm-0.30-collision", "sglang-0.5.10-events", "lmcache-0.5.6-disk"
    for capture in sorted(path.parent for path in CAPTURES.glob("*/requests.jsonl")):
        marks = () if capture.name in sample else pytest.mark.slow
        for target in sorted(capture.iterdir()):
            if target.name in ("store", "events.msgpack") or ".v" in target.name:
                yield pytest.param(target, id=f"{capture.name}/{target.name}", marks=marks)


@pytest.mark.parametrize("target", list(targets()))
def test_every_capture_can_be_drawn(kvaudit, target):
    for evidence in ([], ["--requests", target.with_name("requests.jsonl")]):
        run, plain = (kvaudit("scan", target, *evidence, "--format", f) for f in ("html", "json"))
        assert run.code == plain.code
        assert parsed(run.out).find("body/header").get("class") == plain.json["verdict"]
        assert "tenant-" not in run.out
