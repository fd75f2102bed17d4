"""Help, completion, the version, and reports at the widths that people use."""

import os
import pty
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from typing import Annotated

import pytest
import typer
from typer.main import get_command

from kvaudit.cli.app import COMMANDS, app
from kvaudit.cli.options import option
from tests.captures import CAPTURES, store_and_log

REPORTS = [
    ("scan", *store_and_log("vllm-0.30-store")),
    ("scan", *store_and_log("lmcache-0.3.15-fs-sha256_cbor")),
    ("scan", CAPTURES / "sglang-0.5.18-events/events.msgpack"),
    ("invalidate", *store_and_log("lmcache-0.5.6-l2"), "--adapter", "sql", "--dry-run"),
    ("check", "vllm@0.30"),
    ("schemes",),
    ("explain", "weak-key"),
]


def run(*arguments, **environment):
    command = [sys.executable, "-m", "kvaudit", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("columns", [80, 120])
def test_help_fits_and_ends_with_an_example(kvaudit, monkeypatch, command, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    shown = kvaudit(command, "--help")
    *_, heading, example = shown.out.splitlines()
    assert (shown.code, heading) == (0, "Example:")
    assert max(map(len, shown.out.splitlines())) <= columns
    assert "…" not in shown.out
    assert shlex.split(example)[:2] == ["kvaudit", command]
    assert all(
        word in shown.out.partition(heading)[0] for word in example.split() if word[0] == "-"
    )


def test_an_example_is_not_wrapped_in_a_narrow_terminal(kvaudit, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    assert kvaudit("migrate", "--help").out.endswith(f" {COMMANDS['migrate'].example}\n")


@pytest.mark.parametrize("command", COMMANDS)
def test_rich_drops_no_word_of_the_help(kvaudit, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "300")
    shown, declared = kvaudit(command, "--help").out, get_command(app).commands[command]
    assert declared.help in shown
    for parameter in declared.params:
        assert parameter.help in shown
        assert (parameter.metavar or "") in shown


def test_a_help_text_may_hold_brackets(capsys):
    program = typer.Typer()

    @program.command()
    def command(x: Annotated[str, option(None, "-x", metavar="X", help="NAME[:a=b] [red]")]): ...

    program(["--help"], standalone_mode=False)
    assert "NAME[:a=b] [red]" in capsys.readouterr().out


def test_help_has_panels_with_output_and_speed_last(kvaudit):
    panels = re.findall(r"^╭─ ([\w ]+) ─", kvaudit("migrate", "--help").out, re.MULTILINE)
    assert panels[2:] == ["Evidence", "Schemes", "Result", "Model", "Output", "Speed"]


def test_a_usage_error_is_one_plain_line(kvaudit, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    run = kvaudit("migrate", "store")
    assert (run.code, run.err.splitlines()[-1]) == (2, "Error: Missing option '--to'.")


@pytest.mark.parametrize("arguments", REPORTS, ids=lambda arguments: arguments[0])
@pytest.mark.parametrize("columns", [80, pytest.param(120, marks=pytest.mark.slow)])
def test_a_piped_report_fits_and_is_plain(kvaudit, monkeypatch, arguments, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    shown = kvaudit(*arguments).out
    to_copy = ("kvaudit ", "{")
    prose = [line for line in shown.splitlines() if not line.lstrip().startswith(to_copy)]
    assert max(map(len, prose)) <= columns
    assert "\x1b" not in shown
    assert "…" not in shown


def test_no_color_outranks_force_color():
    assert "\x1b[1;31m" in run(*REPORTS[0], FORCE_COLOR="1", TERM="xterm").stdout
    assert "31m" not in run(*REPORTS[0], FORCE_COLOR="1", TERM="xterm", NO_COLOR="1").stdout


def on_a_terminal(*arguments):
    """What a command writes to its standard output, and to a standard error that is a terminal."""
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "kvaudit", *map(str, arguments)]
    variables = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=variables) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:  # EIO ends it
            while piece := terminal.read(1 << 16):
                shown += piece
        return process.stdout.read().decode(), shown.decode()


def test_progress_shows_on_a_terminal_only(kvaudit):
    report, shown = on_a_terminal(*REPORTS[0])
    assert ("Listing" in shown, "files" in shown, "kB" in shown) == (True, True, True)
    assert kvaudit(*REPORTS[0])[1:] == (report, "")


def test_an_error_takes_the_bar_down_before_it_is_printed(tmp_path):
    (tmp_path / "log").write_text("not JSON\n")
    _, shown = on_a_terminal(*REPORTS[0][:3], tmp_path / "log")
    bars, _, error = shown.partition("kvaudit: ")
    hide_cursor, show_cursor = "\x1b[?25l", "\x1b[?25h"
    assert bars.count(hide_cursor) == bars.count(show_cursor) > 0
    assert "log:1" in error
    assert "\x1b" not in error


@pytest.mark.parametrize(("is_native", "path"), [(True, "with the C"), (False, "plain Python")])
def test_version(kvaudit, monkeypatch, is_native, path):
    monkeypatch.setattr("kvaudit.core.kernel.IN_USE", is_native)
    run = kvaudit("--version")
    assert (run.code, run.err) == (0, "")
    assert run.out.startswith(f"kvaudit {version('kvaudit')} ({path}")


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("inv", "invalidate"), ("scan --fo", "--format"), ("scan --format sa", "sarif")],
)
def test_completion(typed, offered):
    words = {"COMP_WORDS": f"kvaudit {typed}", "COMP_CWORD": str(len(typed.split()))}
    assert run(_KVAUDIT_COMPLETE="complete_bash", **words).stdout.split() == [offered]
