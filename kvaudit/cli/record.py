"""`kvaudit record`: a running engine's KV events, into a file that `scan` reads."""

from __future__ import annotations

import shlex
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvaudit.cli.options import option
from kvaudit.cli.output import check_outputs
from kvaudit.cli.process import ending_signals

if TYPE_CHECKING:
    from kvaudit.evidence.recorder.session import RecordResult
    from kvaudit.evidence.recorder.source import Tally


def record_command(
    endpoints: Annotated[
        list[str],
        typer.Argument(
            metavar="ENDPOINT",
            help="tcp://HOST:PORT or ipc://PATH for ZeroMQ, one for each data-parallel rank; "
            "http://HOST:PORT to poll TensorRT-LLM.",
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="A new file to record into.")
    ],
    duration: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Stop after this long. Default: on Ctrl-C."),
    ] = None,
    replay: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ENDPOINT",
            help="The engine's replay socket, to fetch earlier and lost batches. One for each "
            "endpoint.",
        ),
    ] = None,
    bind: Annotated[
        bool, option(None, "--bind", help="Listen, for an engine whose tcp endpoint has no *.")
    ] = False,
    topic: Annotated[
        str, typer.Option(metavar="TEXT", help="Record only the topics that start with TEXT.")
    ] = "",
    interval: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="The time between HTTP polls. Default: 0.5."),
    ] = None,
) -> None:
    """Record a running engine's KV events, for scan to read."""
    from kvaudit.evidence.recorder.session import record
    from kvaudit.report.common import printable

    check_outputs(output)
    with _stop_signals() as received, _live_count() as show:

        def until(tally: Tally) -> bool:
            show(tally)
            return bool(received)

        result = record(
            endpoints,
            output,
            bind=bind,
            topic=topic,
            replay=replay or (),
            interval=interval,
            duration=duration,
            until=until,
        )
    for warning in result.warnings:
        print("warning:", printable(warning), file=sys.stderr)
    for line in _summary(result, output, replayed=bool(replay)):
        print(printable(line))


def _summary(result: RecordResult, output: Path, *, replayed: bool) -> Iterator[str]:
    tally, polled = result.tally, result.transport == "http"
    yield f"Recorded to {output}: {_counts(tally, always=not polled)}."
    if tally.missing and not replayed:
        yield "To fetch the missing batches, give the engine a replay_endpoint and pass --replay."
    # TensorRT-LLM's JSON events name no adapter, so a scan needs the log.
    name = f"./{output}" if str(output).startswith("-") else str(output)
    yield f"Next: kvaudit scan {shlex.quote(name)}{' --requests LOG' if polled else ''}"


def _counts(tally: Tally, *, always: bool = False) -> str:
    from kvaudit.report.common import counted

    parts = (
        (counted(tally.batches, "batch", "batches"), True),
        (f"{tally.replayed:,} replayed", always or tally.replayed),
        (f"{tally.missing:,} still missing", always or tally.missing),
        (counted(tally.restarts, "engine restart"), tally.restarts),
        (f"{tally.unknown:,} in an unknown format", tally.unknown),
        (counted(tally.failed_polls, "failed poll"), tally.failed_polls),
    )
    return ", ".join(text for text, shown in parts if shown)


@contextmanager
def _live_count() -> Iterator[Callable[[Tally], None]]:
    from rich.console import Console

    if not sys.stderr.isatty():
        yield lambda _: None
        return
    with Console(stderr=True, highlight=False).status("Recording") as status:
        yield lambda tally: status.update(f"Recording: {_counts(tally)}. Ctrl-C stops.")


@contextmanager
def _stop_signals() -> Iterator[list[int]]:
    """The first signal asks for an orderly stop. The same one again ends the process."""
    received: list[int] = []

    def note(number: int, _frame: object) -> None:
        received.append(number)
        signal.signal(number, signal.SIG_DFL)

    numbers = {signal.SIGINT, signal.SIGTERM, *ending_signals()}
    earlier = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
