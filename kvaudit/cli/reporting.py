"""Sends a report where the user asked for it."""

from __future__ import annotations

import io
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from kvaudit.cli.options import Format, ReportFlags
from kvaudit.core.findings import Severity
from kvaudit.core.gate import CheckResult
from kvaudit.core.result import ScanResult
from kvaudit.migration.output import check_output, write_output
from kvaudit.report import json, text
from kvaudit.report.terminal import printable

FILE_WIDTH = 100


def check_report(report: ReportFlags, inputs: Sequence[Path]) -> None:
    if report.output:
        check_output(report.output, inputs)


def emit(
    result: ScanResult | CheckResult,
    report: ReportFlags,
    *,
    evidence: Sequence[str] | None = None,
    private: bool = False,
    fail_on: Severity | None = None,
) -> None:
    """`fail_on` is None for a command whose exit code does not depend on its findings."""
    if isinstance(result, CheckResult):
        document = f"{result.verdict}: {result.subject}\n" + "".join(
            f"{finding.rule}: {printable(finding.message)}\n" for finding in result.findings
        )
    elif report.format is not Format.text:
        document = json.dumps(result)
    elif report.output:
        page = io.StringIO()
        text.render(result, Console(file=page, width=FILE_WIDTH, color_system=None), evidence)
        document = page.getvalue()
    else:
        text.render(result, Console(highlight=False), evidence)
        return
    if report.output:
        write_output(report.output, [document.encode()], private=private)
    else:
        sys.stdout.write(document)
    for line in (*result.doubts, *result.notes):
        print("kvaudit:", printable(line), file=sys.stderr)
