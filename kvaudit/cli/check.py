"""`kvaudit check`."""

from pathlib import Path
from typing import Annotated

import typer

from kvaudit.cli.options import FailOn, Format, ReportFile, ReportFormat, Threshold, option
from kvaudit.cli.output import check_outputs, emit
from kvaudit.engines.catalog import ENGINES
from kvaudit.pipeline.options import paths


def check_command(
    scheme: Annotated[
        str | None,
        typer.Argument(metavar="SCHEME", help="A built-in scheme, such as vllm@0.30."),
    ] = None,
    hasher: Annotated[
        str | None,
        option(
            "What to check", "--hasher", metavar="FILE.py:FUNCTION", help="Your own key function."
        ),
    ] = None,
    fields: Annotated[
        str | None,
        option(
            "What to check",
            "--fields",
            metavar="LIST",
            help="The request fields that it takes, such as lora_id:int,salt.",
        ),
    ] = None,
    installed: Annotated[
        str | None,
        option(
            "What to check",
            "--installed",
            metavar="ENGINE",
            help=f"Run an installed engine's own code: {', '.join(ENGINES)}.",
        ),
    ] = None,
    python: Annotated[
        str | None,
        option(
            "What to check",
            "--python",
            metavar="PATH",
            help="The Python to run the key function or engine in.",
        ),
    ] = None,
    seed: Annotated[
        str | None,
        option(
            "What to check",
            "--seed",
            metavar="N",
            help="The PYTHONHASHSEED to run it with. Default: unset.",
        ),
    ] = None,
    timeout: Annotated[
        float | None,
        option(
            "What to check",
            "--timeout",
            metavar="SECONDS",
            help="How long to wait for each answer.",
        ),
    ] = None,
    block_size: Annotated[
        int, option("What to check", "--block-size", metavar="N", help="Tokens in a block.")
    ] = 16,
    lock: Annotated[
        Path | None,
        option(
            "Release gate",
            "--lock",
            metavar="FILE",
            help="Fail if the keys differ from this lock file.",
        ),
    ] = None,
    update_lock: Annotated[
        bool,
        option("Release gate", "--update-lock", help="Write the current keys to the lock file."),
    ] = False,
    waive: Annotated[
        list[str] | None,
        option(
            "Release gate", "--waive", metavar="RULE[:FIELD]", help="Accept a finding. Repeatable."
        ),
    ] = None,
    format: ReportFormat = Format.text,
    output: ReportFile = None,
    fail_on: FailOn = Threshold.medium,
) -> None:
    """Test that a key function gives different requests different keys, and equal ones the same."""
    from kvaudit.api import check

    code = paths(python or None, (hasher or "").rpartition(":")[0] or None)
    if update_lock:
        check_outputs(output, code, {"--lock": lock})
    else:
        check_outputs(output, [*code, *paths(lock)])
    result = check(
        scheme,
        hasher=hasher,
        fields=fields,
        installed=installed,
        python=python,
        seed=seed,
        timeout=timeout,
        block_size=block_size,
        lock=lock,
        update_lock=update_lock,
        waive=waive or (),
    )
    emit(result, format, output, fail_on.value)
    raise typer.Exit(result.exit_code(fail_on.value))
