"""`kvaudit check`."""

from pathlib import Path
from typing import Annotated

import typer

from kvaudit.cli.options import FailOn, ReportFlags, Threshold, option, with_groups


@with_groups
def check_command(
    report: ReportFlags,
    scheme: Annotated[
        str | None,
        typer.Argument(metavar="[SCHEME]", help="A built-in scheme, such as vllm@0.30."),
    ] = None,
    hasher: Annotated[
        str | None,
        option("Subject", "--hasher", metavar="FILE.py:FUNCTION", help="Your own key function."),
    ] = None,
    fields: Annotated[
        str | None,
        option(
            "Subject", "--fields", metavar="LIST", help="What it takes, as in lora_id:int,salt."
        ),
    ] = None,
    installed: Annotated[
        str | None,
        option(
            "Subject",
            "--installed",
            metavar="ENGINE",
            help="The real code of vllm, sglang, lmcache, lmcache-mp or trtllm.",
        ),
    ] = None,
    python: Annotated[
        str | None,
        option("Subject", "--python", metavar="PATH", help="The Python that the subject runs in."),
    ] = None,
    seed: Annotated[
        str | None,
        option("Subject", "--seed", metavar="N", help="Its PYTHONHASHSEED. Default: unset."),
    ] = None,
    timeout: Annotated[
        float | None,
        option("Subject", "--timeout", metavar="SECONDS", help="The longest wait for one answer."),
    ] = None,
    block_size: Annotated[
        int, option("Subject", "--block-size", metavar="N", help="Tokens a block.")
    ] = 16,
    lock: Annotated[
        Path | None,
        option("Gate", "--lock", metavar="FILE", help="Fail if keys differ from this file."),
    ] = None,
    update_lock: Annotated[
        bool, option("Gate", "--update-lock", help="Write the lock file instead.")
    ] = False,
    waive: Annotated[
        list[str] | None,
        option("Gate", "--waive", metavar="RULE[:FIELD]", help="Accept a finding. Repeatable."),
    ] = None,
    fail_on: FailOn = Threshold.medium,
) -> None:
    """Probe a key function: different requests must get different keys, and equal ones equal."""
    from kvaudit.api import check
    from kvaudit.cli.output import emit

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
    emit(result, report, fail_on=fail_on.value)
    raise typer.Exit(result.exit_code(fail_on.value))
