"""Sends a report where the user asked for it."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Sequence
from importlib import import_module

from rich.console import Console

from kvaudit.cli.options import Format, ReportFlags
from kvaudit.core.errors import OperationFailed
from kvaudit.core.findings import Severity
from kvaudit.core.results import ScanResult
from kvaudit.files.output import write_output
from kvaudit.report import text
from kvaudit.report.run import Result, Run, notes
from kvaudit.report.terminal import printable
from kvaudit.report.words.scan import headline, obstacles


def emit(
    result: Result,
    report: ReportFlags,
    *,
    evidence: Sequence[str] | None = None,
    private: bool = False,
    fail_on: Severity | None = None,
) -> None:
    """`fail_on` is None for a command whose exit code does not depend on its findings."""
    is_printed_text = report.format is Format.text and not report.output
    try:
        if is_printed_text:
            text.render(result, Console(highlight=False), evidence)
        else:
            _write(result, report, Run(fail_on, evidence), private)
        sys.stdout.flush()
    except (OSError, OperationFailed) as error:
        _print_remarks(result)
        cause = str(error)
        if isinstance(error, OSError):
            cause = f"cannot write the report: {error.strerror}"
        raise OperationFailed(cause + _what_was_done(result)) from None
    if not is_printed_text:
        _print_remarks(result)


def _write(result: Result, report: ReportFlags, run: Run, private: bool) -> None:
    document: str = import_module(f"kvaudit.report.{report.format.value}").dumps(result, run)
    if report.output:
        write_output(report.output, [document.encode()], private=private)
    else:
        sys.stdout.write(document)


def _print_remarks(result: Result) -> None:
    refusals = obstacles(result) if isinstance(result, ScanResult) else []
    for line in (*result.doubts, *refusals, *notes(result)):
        print("kvaudit:", printable(line), file=sys.stderr)


def _what_was_done(result: Result) -> str:
    """To follow the error of a lost report, which would otherwise read as if nothing changed."""
    if not (isinstance(result, ScanResult) and result.written):
        return ""
    outcome = headline(result)
    done = f". Only the report is lost: `kvaudit {result.command}` finished"
    done += f" ({outcome.word}: {outcome.summary})"
    if result.in_place and result.actions["keep"] < result.entries["total"]:
        done += f". To undo it: kvaudit rollback {shlex.quote(result.target)}"
    return done
