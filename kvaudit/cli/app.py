"""The `kvaudit` program: its commands, and how a failure reaches the user."""

from __future__ import annotations

import io
import os
import sys
import traceback
from collections.abc import Callable

import typer

from kvaudit.cli.check import check_command
from kvaudit.cli.demo import demo_command
from kvaudit.cli.explain import explain_command
from kvaudit.cli.hash import hash_command
from kvaudit.cli.invalidate import invalidate_command
from kvaudit.cli.migrate import migrate_command
from kvaudit.cli.progress import progress_bars
from kvaudit.cli.quarantine import purge_command, rollback_command
from kvaudit.cli.record import record_command
from kvaudit.cli.scan import scan_command, verify_command
from kvaudit.cli.schemes import schemes_command
from kvaudit.core.errors import KvauditError, NotEnoughEvidence, OperationFailed

app = typer.Typer(
    help="Audit an LLM server's KV cache for keys shared across tenants and adapters, and "
    "migrate it when an upgrade changes the hash.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

COMMANDS: dict[str, Callable[..., None]] = {
    "scan": scan_command,
    "migrate": migrate_command,
    "invalidate": invalidate_command,
    "rollback": rollback_command,
    "purge": purge_command,
    "verify": verify_command,
    "check": check_command,
    "record": record_command,
    "hash": hash_command,
    "schemes": schemes_command,
    "explain": explain_command,
    "demo": demo_command,
}
for _name, _command in COMMANDS.items():
    app.command(_name)(_command)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with progress_bars():
            app(arguments, prog_name="kvaudit")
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
