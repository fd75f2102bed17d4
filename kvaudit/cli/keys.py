"""The commands on a key function: check and hash."""

import json
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from kvaudit.cli.options import (
    FailOn,
    Format,
    ReportFile,
    ReportFormat,
    Threshold,
    assignments,
    option,
    option_of_scan,
)
from kvaudit.cli.output import check_outputs, emit
from kvaudit.cli.process import stdout_is_closed
from kvaudit.core.errors import InputError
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


def hash_command(
    scheme: Annotated[
        str,
        typer.Argument(metavar="SCHEME", help="A scheme or a release, such as vllm@0.30.0:seed=0."),
    ],
    requests: Annotated[list[Path], option_of_scan("requests")],
    block_size: Annotated[int, typer.Option(metavar="N", min=1, help="Tokens in a block.")],
    field: Annotated[list[str] | None, option_of_scan("fields")] = None,
    adapter_path: Annotated[list[str] | None, option_of_scan("adapter_paths")] = None,
    tokenizer: Annotated[str | None, option_of_scan("tokenizer")] = None,
    chat_template: Annotated[Path | None, option_of_scan("chat_template")] = None,
    engine: Annotated[
        str | None,
        option(
            "Evidence",
            "--engine",
            metavar="vllm@RELEASE",
            help="The vLLM that rendered the request bodies, if SCHEME does not say.",
        ),
    ] = None,
) -> None:
    """Print each request's block keys, as one line of JSON."""
    from kvaudit.engines.catalog import get_scheme
    from kvaudit.evidence.requests import (
        RequestLog,
        Tally,
        Tokenizer,
        model_doubts,
        require_matches,
    )
    from kvaudit.evidence.requests.text.protocol import FORWARDED_IDS, rules_of
    from kvaudit.report.common import printable

    chosen = get_scheme(scheme)
    if chosen.warning:
        print(f"warning: {chosen.warning}", file=sys.stderr)
    if chosen.unstable:
        raise InputError(f"{chosen} has no fixed keys: {chosen.unstable}")
    server = get_scheme(engine) if engine else chosen
    if engine and (server.engine != "vllm" or (chosen.engine == "vllm" and chosen.release)):
        raise InputError("--engine takes vllm@RELEASE, and only if SCHEME is not a vLLM release")
    rules = rules_of(server)
    log = RequestLog(
        requests,
        adapter_paths=assignments("--adapter-path", "NAME=PATH", adapter_path),
        fields=assignments("--field", "FIELD=PATH", field),
        tokenizer=Tokenizer.of(tokenizer, chat_template, rules),
    )
    tally = Tally()
    for request in log.requests(tally):
        tally.text.require_rendered()
        try:
            keys, suffix = chosen.keys(request, block_size), chosen.suffix(request.scope)
        except ValueError as error:
            raise InputError(f"{request.location}: {error}") from None
        print(json.dumps({"keys": [key.hex() for key in keys], "suffix": suffix}))
        if stdout_is_closed():
            raise typer.Exit(128 + signal.SIGPIPE)
    tally.text.require_rendered()
    require_matches(log.fields, [tally])
    assumed = [FORWARDED_IDS] if tally.text.ignored_ids else []
    for doubt in (*tally.doubts(), *model_doubts([tally.text]), *assumed):
        print(f"warning: {printable(doubt)}", file=sys.stderr)
