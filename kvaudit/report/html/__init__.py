"""The HTML report: one file that runs no script and loads nothing."""

from __future__ import annotations

from kvaudit.core.results import CheckResult
from kvaudit.report.html import check, scan
from kvaudit.report.html.page import page
from kvaudit.report.run import Result, Run, command, subject
from kvaudit.report.words import check as check_words
from kvaudit.report.words import scan as scan_words


def dumps(result: Result, run: Run) -> str:
    if isinstance(result, CheckResult):
        headline, facts = check_words.headline(result), check_words.subject(result)
        sections = check.sections(result)
    else:
        headline, facts = scan_words.headline(result), scan_words.subject(result)
        sections = scan.sections(result, run)
    return page(command(result), subject(result), headline, facts, result.doubts, list(sections))
