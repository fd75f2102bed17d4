"""Sends a report where the user asked for it."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from rich.console import Console

from kvaudit.cli.options import Format, ReportFlags
from kvaudit.core.findings import Severity
from kvaudit.migration.output import check_output, write_output
from kvaudit.report import text
from kvaudit.report.run import Result, Run, notes
from kvaudit.report.terminal import printable


def check_report(report: ReportFlags, inputs: Sequence[Path]) -> None:
    if report.output:
        check_output(report.output, inputs)


def emit(
    result: Result,
    report: ReportFlags,
    *,
    evidence: Sequence[str] | None = None,
    private: bool = False,
    fail_on: Severity | None = None,
) -> None:
    """`fail_on` is None for a command whose exit code does not depend on its findings."""
    if report.format is Format.text and not report.output:
        text.render(result, Console(highlight=False), evidence)
        return
    writer = import_module(f"kvaudit.report.{report.format.value}")
    document: str = writer.dumps(result, Run(fail_on, evidence))
    if report.output:
        write_output(report.output, [document.encode()], private=private)
    else:
        sys.stdout.write(document)
    for line in (*result.doubts, *notes(result)):
        print("kvaudit:", printable(line), file=sys.stderr)
