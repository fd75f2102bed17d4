"""The `kvaudit` program: its commands, and how a failure reaches the user."""

import gc
import os
import sys
import traceback
from typing import Annotated, Any, NamedTuple

import typer
from typer.core import TyperCommand, TyperGroup

from kvaudit.cli import cache
from kvaudit.cli.keys import check_command, hash_command, ledger_command
from kvaudit.cli.learn import demo_command, explain_command, schemes_command
from kvaudit.cli.options import CommandFunction
from kvaudit.cli.output import progress_bars
from kvaudit.cli.process import signals_as_ctrl_c, standard_streams
from kvaudit.cli.project import project_defaults
from kvaudit.cli.record import record_command
from kvaudit.core.errors import KvauditError, NotEnoughEvidence, OperationFailed
from kvaudit.core.urls import refuse_passwords


class Listed(NamedTuple):
    function: CommandFunction
    summary: str
    example: str
    """The arguments of the example that ends the command's help."""


_STORE = "store --requests requests.jsonl"
COMMANDS = {
    "scan": Listed(cache.scan_command, "Find entries shared across tenants or adapters.", _STORE),
    "verify": Listed(cache.verify_command, "Scan, and check every page's contents.", _STORE),
    "migrate": Listed(
        cache.migrate_command,
        "Move the sound entries to a new release's keys.",
        f"{_STORE} --to vllm@0.31 --dry-run",
    ),
    "invalidate": Listed(
        cache.invalidate_command,
        "Remove the entries of an adapter, a tenant or some prompts.",
        f"{_STORE} --adapter acme --dry-run",
    ),
    "rollback": Listed(cache.rollback_command, "Undo the latest in-place run.", "store"),
    "purge": Listed(cache.purge_command, "Delete what in-place runs have quarantined.", "store"),
    "check": Listed(
        check_command,
        "Test a key function before you release it.",
        "--hasher keys.py:block_keys --fields lora_id:int,salt",
    ),
    "record": Listed(
        record_command,
        "Record a running engine's KV events.",
        "tcp://127.0.0.1:5557 --duration 600 -o events.kvrec",
    ),
    "ledger": Listed(
        ledger_command,
        "Convert a request log into a ledger, which holds no prompts.",
        "vllm@0.30 --requests log.jsonl --block-size 16 -o ledger.jsonl",
    ),
    "hash": Listed(
        hash_command,
        "Print each request's block keys.",
        "vllm@0.31 --requests requests.jsonl --block-size 16",
    ),
    "schemes": Listed(schemes_command, "List each engine's key schemes, by release.", ""),
    "explain": Listed(explain_command, "Say what a rule means.", "namespace-collision"),
    "demo": Listed(demo_command, "Watch a cache give wrong answers, and repair it.", ""),
}


class _Program(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        # Only help is drawn by rich. It would box and wrap usage errors too, which scripts search.
        self.rich_markup_mode = "rich"
        super().format_help(ctx, formatter)


class _Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        self.rich_markup_mode = "rich"
        super().format_help(ctx, formatter)
        # Rich would wrap an epilog in a narrow terminal, and then it could not be copied.
        formatter.write(
            f"\nExample:\n  kvaudit {self.name} {COMMANDS[ctx.info_name].example}".rstrip()
        )

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Takes the defaults from the project's file. Help works even if that file is broken."""
        # `check` and `record` take HTTP addresses, and have their own advice about those.
        takes_endpoint = self.name in ("check", "record")
        own = ("http", "tcp:") if takes_endpoint else ()
        refuse_passwords(*(word for word in args if not any(each in word for each in own)))
        if not (ctx.resilient_parsing or set(args) & set(ctx.help_option_names)):
            values, _, _ = self.make_parser(ctx).parse_args(list(args))
            given = {name for name, value in values.items() if isinstance(value, str)}
            ctx.default_map = project_defaults(ctx, given)
        return super().parse_args(ctx, args)


app = typer.Typer(
    cls=_Program,
    help="Audit an LLM server's KV cache for keys shared across tenants and adapters, and "
    "migrate it when an upgrade changes the hash.",
    epilog="Exit codes: 0 clean or done, 1 findings, 2 bad input or usage, 3 not enough evidence, "
    "4 the operation failed.\n\nTo see it work, run: kvaudit demo",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _name, _listed in COMMANDS.items():
    app.command(_name, cls=_Command, short_help=_listed.summary)(_listed.function)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        from kvaudit.core import kernel

        path = "with the C extension" if kernel.IN_USE else f"plain Python: {kernel.WHY_NOT}"
        print("kvaudit", version("kvaudit"), f"({path})")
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
    # A scan makes few reference cycles, and looking for them often is slow with many tenants.
    gc.set_threshold(100_000)
    with standard_streams(), signals_as_ctrl_c():
        _run(arguments)


def _run(arguments: list[str] | None) -> None:
    try:
        try:
            with progress_bars():
                app(arguments, prog_name="kvaudit")
        finally:
            sys.stdout.flush()  # a full disk must fail here, where we can still report it
    except KvauditError as error:
        # Only NotEnoughEvidence has several lines. In other errors, a line end is part of a name.
        lines = str(error).split("\n") if isinstance(error, NotEnoughEvidence) else [str(error)]
        _print_error(*lines)
        sys.exit(error.exit_code)
    except OSError as error:
        _print_error(error.strerror or type(error).__name__)  # its file name may hold a salt
        sys.exit(OperationFailed.exit_code)
    except Exception as error:
        # A traceback could quote a salt, and Python's exit code 1 would mean findings.
        frames = traceback.extract_tb(error.__traceback__)
        places = (f"  {os.path.basename(f.filename)}:{f.lineno} in {f.name}" for f in frames)
        _print_error(
            f"internal error ({type(error).__name__}); please report it with these lines:", *places
        )
        sys.exit(OperationFailed.exit_code)


def _print_error(*lines: str) -> None:
    from kvaudit.report.common import printable

    print("kvaudit:", "\n".join(map(printable, lines)), file=sys.stderr)
