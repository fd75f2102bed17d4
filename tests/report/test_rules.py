from pathlib import Path

import pytest

from kvaudit.core.findings import RULES
from kvaudit.report.rules import GUIDES, INCONCLUSIVE


def test_every_rule_has_a_guide():
    assert [name for name in GUIDES if name != INCONCLUSIVE] == list(RULES)


def test_new_rules_come_after_the_released_ones():
    assert list(GUIDES).index(INCONCLUSIVE) == 12  # SARIF's ruleIndex


def test_the_manual_lists_every_rule():
    page = (Path(__file__).parents[2] / "docs/reports.md").read_text()
    for name, severity in RULES.items():
        assert f"| `{name}` | {severity} | {GUIDES[name].summary} |" in page


def test_explain_lists_the_rules(kvaudit):
    run = kvaudit("explain")
    assert run.code == 0
    assert all(f"{rule} {severity}" in run.words for rule, severity in RULES.items())


@pytest.mark.parametrize("name", GUIDES)
def test_explain_prints_a_whole_guide_in_80_columns(kvaudit, name):
    run, guide = kvaudit("explain", name), GUIDES[name]
    assert run.code == 0
    assert max(map(len, run.out.splitlines())) <= 80
    for part in (
        guide.meaning,
        guide.risk,
        guide.remedy,
        guide.fix or "",
        guide.before,
        guide.after,
    ):
        assert " ".join(part.split()) in run.words


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("WEAK_KEY", "Did you mean weak-key?"),
        ("colision", "Did you mean namespace-collision?"),
        ("order", "Did you mean order-blind or order-sensitive?"),
        ("", "`kvaudit explain` lists them."),
        ("zzz\n", "`kvaudit explain` lists them."),
    ],
)
def test_a_wrong_name_gets_a_suggestion(kvaudit, name, advice):
    run = kvaudit("explain", name)
    assert (run.code, run.out, len(run.err.splitlines())) == (2, "", 1)
    assert advice in run.err
