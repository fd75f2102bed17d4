"""A command's output: its progress bar, its report, and the check of where it will write."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from kvaudit.cli.options import Format
from kvaudit.cli.project import PROJECT_FILES
from kvaudit.core.errors import OperationFailed
from kvaudit.core.progress import LISTENER, Stage
from kvaudit.pipeline.options import PathLike, paths

if TYPE_CHECKING:
    from kvaudit.core.findings import Severity
    from kvaudit.report.common import Result


def check_outputs(
    output: Path | None,
    inputs: Iterable[Path] = (),
    files: Mapping[str, PathLike | None] = {},
    new_folders: Mapping[str, PathLike | None] = {},
    cache: Path | None = None,
) -> None:
    """Refuses, before any long work, an output that would replace an input or another output.

    `output` is the value of -o. The command's other outputs are given by flag.
    """
    from kvaudit.files.output import check_distinct, check_output

    report: dict[str, PathLike] = {"-o": output} if output else {"standard output": "/dev/stdout"}
    check_distinct({**report, **files, **new_folders})
    for file in paths(output, *files.values()):  # a new folder never replaces anything
        check_output(file, [*inputs, *paths(PROJECT_FILES)], cache)


def emit(
    result: Result,
    format: Format,
    output: Path | None,
    fail_on: Severity | None = None,
    repeated: Sequence[str] | None = None,
    *,
    private: bool = False,
) -> None:
    """Prints or writes the report. `Run` explains `fail_on` and `repeated`."""
    from kvaudit.files.output import write_output
    from kvaudit.report.common import Run

    writer, run = import_module(f"kvaudit.report.{format.value}"), Run(fail_on, repeated)
    is_printed_text = format is Format.text and not output
    try:
        if is_printed_text:
            from rich.console import Console

            writer.render(result, Console(highlight=False), repeated)
        elif output:
            write_output(output, [writer.dumps(result, run).encode()], private=private)
        else:
            sys.stdout.write(writer.dumps(result, run))
        sys.stdout.flush()
    except (OSError, OperationFailed) as error:
        _print_remarks(result)
        cause = str(error)
        if isinstance(error, OSError):
            cause = f"cannot write the report: {error.strerror}"
        raise OperationFailed(cause + _what_was_done(result)) from None
    if not is_printed_text:
        _print_remarks(result)


def _print_remarks(result: Result) -> None:
    """Doubts and notes go to standard error too when the user may not read the report."""
    from kvaudit.core.results import ScanResult
    from kvaudit.report.common import notes, printable
    from kvaudit.report.words import obstacles

    refusals = obstacles(result) if isinstance(result, ScanResult) else []
    for line in (*result.doubts, *refusals, *notes(result)):
        print("kvaudit:", printable(line), file=sys.stderr)


def _what_was_done(result: Result) -> str:
    """Follows the error of a lost report, which would otherwise read as if nothing had changed."""
    from kvaudit.core.results import ScanResult
    from kvaudit.report.words import can_roll_back, headline

    if not (isinstance(result, ScanResult) and result.written):
        return ""
    outcome = headline(result)
    done = f". Only the report is lost: `kvaudit {result.command}` finished"
    done += f" ({outcome.word}: {outcome.summary})"
    if can_roll_back(result):
        done += f". To undo it: kvaudit rollback {shlex.quote(result.written)}"
    return done


@contextmanager
def progress_bars() -> Iterator[None]:
    """Shows each stage of the work on standard error, if that is a terminal."""
    with ExitStack() as bars:  # an error leaves a loop unfinished, and its bar on the screen
        listener = partial(_progress_bar, bars) if sys.stderr.isatty() else None
        bars.callback(LISTENER.reset, LISTENER.set(listener))
        yield


@contextmanager
def _progress_bar(bars: ExitStack, stage: Stage) -> Iterator[Callable[[int], None]]:
    from rich import progress
    from rich.console import Console

    amounts = (
        (progress.DownloadColumn(), progress.TransferSpeedColumn())
        if stage.unit == "bytes"
        else (progress.MofNCompleteColumn(), stage.unit)
    )
    console = Console(stderr=True)
    bar = progress.Progress(
        "{task.description}",
        progress.BarColumn(20),
        *amounts,
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not console.is_interactive,
    )
    task, done, shown = bar.add_task(stage.title, total=stage.total), 0, 0

    def advance(amount: int) -> None:
        nonlocal done, shown
        done += amount
        if done > shown * 1.001:  # an update for each of ten million files would slow the scan
            shown = done
            bar.update(task, completed=done)

    with bars.enter_context(ExitStack()) as showing:
        showing.enter_context(bar)
        yield advance
