"""The text report, for a terminal or a file."""

from __future__ import annotations

import io
from collections.abc import Sequence

from rich.console import Console

from kvaudit.core.results import CheckResult
from kvaudit.report.run import Result, Run
from kvaudit.report.text.check import render_check
from kvaudit.report.text.scan import render_scan

FILE_WIDTH = 100


def render(result: Result, console: Console, evidence: Sequence[str] | None = None) -> None:
    if isinstance(result, CheckResult):
        render_check(result, console)
    else:
        render_scan(result, console, evidence)


def dumps(result: Result, run: Run) -> str:
    page = io.StringIO()
    render(result, Console(file=page, width=FILE_WIDTH, color_system=None), run.evidence)
    return page.getvalue()
