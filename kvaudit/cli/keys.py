"""The commands on a key function: check, hash and ledger."""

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
    keywords,
    option,
    option_of_scan,
    with_options,
)
from kvaudit.cli.output import check_outputs, emit
from kvaudit.cli.process import stdout_is_closed
from kvaudit.core.errors import InputError, NotEnoughEvidence
from kvaudit.pipeline.options import CheckOptions, paths


@with_options(CheckOptions, argument="A built-in scheme, such as vllm@0.30.")
def check_command(
    options: CheckOptions,
    format: ReportFormat = Format.text,
    output: ReportFile = None,
    fail_on: FailOn = Threshold.medium,
) -> None:
    """Test that a key function gives different requests different keys, and equal ones the same."""
    from kvaudit.api import check

    file = str(options.hasher or options.digest or "").rpartition(":")[0]
    code = paths(options.python or None, file or None, options.against_file)
    if options.update_lock:
        check_outputs(output, code, {"--lock": options.lock})
    else:
        check_outputs(output, [*code, *paths(options.lock)])
    if options.server is not None:
        from kvaudit.pipeline.check_server import announcement

        print("kvaudit:", announcement(options), file=sys.stderr)
    result = check(**keywords(options))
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
    from kvaudit.engines.catalog import get_scheme, log_readers
    from kvaudit.engines.vllm.chat import rules_for_hash
    from kvaudit.evidence.requests import (
        RequestLog,
        Tally,
        Tokenizer,
        model_doubts,
        require_matches,
    )
    from kvaudit.evidence.requests.text.protocol import FORWARDED_IDS
    from kvaudit.report.common import printable

    chosen = get_scheme(scheme)
    if chosen.warning:
        print(f"warning: {chosen.warning}", file=sys.stderr)
    if chosen.unstable:
        raise InputError(f"{chosen} has no fixed keys: {chosen.unstable}")
    rules = rules_for_hash(chosen, engine)
    log = RequestLog(
        requests,
        adapter_paths=assignments("--adapter-path", "NAME=PATH", adapter_path),
        fields=assignments("--field", "FIELD=PATH", field),
        tokenizer=Tokenizer.of(tokenizer, chat_template, rules),
        readers=log_readers(),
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
    if tally.gaps:
        raise NotEnoughEvidence("the log does not show every request in full: keys may be wrong.")
    if not tally.requests:
        raise NotEnoughEvidence("the log has no request, so there is nothing to hash.")


def ledger_command(
    scheme: Annotated[
        str,
        typer.Argument(
            metavar="SCHEME", help="The oldest release that wrote to the cache, such as vllm@0.30."
        ),
    ],
    requests: Annotated[list[Path], option_of_scan("requests")],
    block_size: Annotated[int, typer.Option(metavar="N", min=1, help="Tokens in a block.")],
    output: Annotated[
        Path, option("Output", "--output", "-o", metavar="FILE", help="Write the ledger here.")
    ],
    field: Annotated[list[str] | None, option_of_scan("fields")] = None,
    adapter_path: Annotated[list[str] | None, option_of_scan("adapter_paths")] = None,
) -> None:
    """Convert a request log into a ledger: evidence with keys in place of tokens and salts."""
    from kvaudit.api import ledger
    from kvaudit.report.common import counted, printable

    result = ledger(
        scheme,
        requests=requests,
        block_size=block_size,
        output=output,
        fields=assignments("--field", "FIELD=PATH", field),
        adapter_paths=assignments("--adapter-path", "NAME=PATH", adapter_path),
    )
    lines = (
        f"Wrote {counted(result.requests, 'request')} to {output}.",
        f"It has keys of {', '.join(result.schemes)}, and can be migrated to no other scheme.",
        f"Keep its key, {result.key}: `invalidate --salt-file` and `--prompts` need it.",
        f"Before you delete the log, check that `kvaudit scan STORE --requests {output}` explains "
        "the store.",
    )
    print(*map(printable, lines), sep="\n", file=sys.stderr)
    for note in result.notes:
        print(f"warning: {printable(note)}", file=sys.stderr)
