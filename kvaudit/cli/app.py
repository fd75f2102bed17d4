"""The `kvaudit` program: its commands, and how a failure reaches the user."""

import os
import sys
import traceback
from collections.abc import Callable
from typing import Annotated, NamedTuple

import typer

from kvaudit.cli.cache import (
    invalidate_command,
    migrate_command,
    purge_command,
    rollback_command,
    scan_command,
    verify_command,
)
from kvaudit.cli.check import check_command
from kvaudit.cli.command import Command
from kvaudit.cli.demo import demo_command
from kvaudit.cli.explain import explain_command
from kvaudit.cli.hash import hash_command
from kvaudit.cli.process import signals_as_ctrl_c, standard_streams
from kvaudit.cli.progress import progress_bars
from kvaudit.cli.record import record_command
from kvaudit.cli.schemes import schemes_command
from kvaudit.core.errors import KvauditError, NotEnoughEvidence, OperationFailed

app = typer.Typer(
    help="Audit an LLM server's KV cache for keys shared across tenants and adapters, and "
    "migrate it when an upgrade changes the hash.",
    epilog="Exit codes: 0 clean or done, 1 findings, 2 bad input or usage, 3 not enough evidence, "
    "4 the operation failed. To see it work, run: kvaudit demo",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


class Listed(NamedTuple):
    function: Callable[..., None]
    summary: str
    example: str


_EVIDENCE = "store --requests requests.jsonl"
COMMANDS = {
    "scan": Listed(scan_command, "Find entries shared across tenants or adapters.", _EVIDENCE),
    "verify": Listed(verify_command, "Scan, and check every page's contents.", _EVIDENCE),
    "migrate": Listed(
        migrate_command,
        "Carry the sound entries to a new release's keys.",
        f"{_EVIDENCE} --to vllm@0.31 --dry-run",
    ),
    "invalidate": Listed(
        invalidate_command,
        "Remove an adapter, a tenant or some prompts.",
        f"{_EVIDENCE} --adapter acme --dry-run",
    ),
    "rollback": Listed(rollback_command, "Undo the latest in-place run.", "store"),
    "purge": Listed(purge_command, "Empty the quarantine, for good.", "store"),
    "check": Listed(
        check_command,
        "Probe a key function before a release.",
        "--hasher keys.py:block_keys --fields lora_id:int,salt",
    ),
    "record": Listed(
        record_command,
        "Record a running engine's KV events.",
        "tcp://127.0.0.1:5557 --duration 600 -o events.kvrec",
    ),
    "hash": Listed(
        hash_command,
        "Print each request's block keys.",
        "vllm@0.31 --requests requests.jsonl --block-size 16",
    ),
    "schemes": Listed(schemes_command, "List each engine's key schemes, by release.", ""),
    "explain": Listed(explain_command, "Say what a rule means.", "namespace-collision"),
    "demo": Listed(demo_command, "Watch a cache go wrong, and mend it.", ""),
}
for _name, (_function, _summary, _example) in COMMANDS.items():
    _line = f"kvaudit {_name} {_example}".strip()
    app.command(_name, cls=Command, short_help=_summary, epilog=_line)(_function)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("kvaudit", version("kvaudit"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    with standard_streams(), signals_as_ctrl_c():
        _run(arguments)


def _run(arguments: list[str] | None) -> None:
    try:
        try:
            with progress_bars():
                app(arguments, prog_name="kvaudit")
        finally:
            sys.stdout.flush()  # here, a full disk is still an error of ours
    except KvauditError as error:
        # Only advice has several lines. Any other line end comes from a name.
        _complain(*str(error).split("\n") if isinstance(error, NotEnoughEvidence) else [str(error)])
        sys.exit(error.exit_code)
    except OSError as error:
        _complain(error.strerror or type(error).__name__)  # its file name may hold a salt
        sys.exit(OperationFailed.exit_code)
    except Exception as error:
        # A message can quote input, and exit code 1 would pass for findings.
        frames = traceback.extract_tb(error.__traceback__)
        places = (f"  {os.path.basename(f.filename)}:{f.lineno} in {f.name}" for f in frames)
        _complain(f"internal error ({type(error).__name__}); please report:", *places)
        sys.exit(OperationFailed.exit_code)


def _complain(*lines: str) -> None:
    from kvaudit.report.terminal import printable

    print("kvaudit:", "\n".join(map(printable, lines)), file=sys.stderr)
