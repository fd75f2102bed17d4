"""The HTML report: one file that runs no script and loads nothing."""

from __future__ import annotations

from kvaudit.core.results import CheckResult
from kvaudit.report import words as check_words
from kvaudit.report import words as scan_words
from kvaudit.report.common import Result, Run, command, subject
from kvaudit.report.html import check, scan
from kvaudit.report.html.page import page


def dumps(result: Result, run: Run) -> str:
    if isinstance(result, CheckResult):
        headline, facts = check_words._check_headline(result), check_words._check_facts(result)
        sections = check.sections(result)
    else:
        headline, facts = scan_words._scan_headline(result), scan_words._scan_facts(result)
        sections = scan.sections(result, run)
    return page(command(result), subject(result), headline, facts, result.doubts, list(sections))
