"""`kvaudit hash`: the keys that a scheme gives to the requests of a log."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from kvaudit.cli.options import AdapterPaths, ChatTemplate, FieldPaths, TokenizerName, assignments
from kvaudit.core.errors import InputError


def hash_command(
    scheme: Annotated[
        str,
        typer.Argument(metavar="SCHEME", help="A name or a release, such as vllm@0.30.0:seed=0."),
    ],
    requests: Annotated[
        list[Path],
        typer.Option(metavar="FILE", help="A request log, a folder of them, or -. Repeatable."),
    ],
    block_size: Annotated[int, typer.Option(metavar="N", min=1, help="Tokens in a block.")],
    field: FieldPaths = None,
    adapter_path: AdapterPaths = None,
    tokenizer: TokenizerName = None,
    chat_template: ChatTemplate = None,
) -> None:
    """Print each request's block keys, one JSON line a request."""
    from kvaudit.evidence.requests import (
        RequestLog,
        Tally,
        Tokenizer,
        model_doubts,
        require_matches,
    )
    from kvaudit.report.terminal import printable
    from kvaudit.schemes import get_scheme

    chosen = get_scheme(scheme)
    if chosen.warning:
        print(f"warning: {chosen.warning}", file=sys.stderr)
    if chosen.unstable:
        raise InputError(f"{chosen} has no fixed keys: {chosen.unstable}")
    log = RequestLog(
        requests,
        adapter_paths=assignments("--adapter-path", "NAME=PATH", adapter_path),
        fields=assignments("--field", "FIELD=PATH", field),
        tokenizer=Tokenizer.of(tokenizer, chat_template),
    )
    tally = Tally()
    for request in log.requests(tally):
        tally.text.require_rendered()
        try:
            keys, suffix = chosen.keys(request, block_size), chosen.suffix(request.scope)
        except ValueError as error:
            raise InputError(f"{request.location}: {error}") from None
        print(json.dumps({"keys": [key.hex() for key in keys], "suffix": suffix}))
    tally.text.require_rendered()
    require_matches(log.fields, [tally])
    for doubt in (*tally.doubts(), *model_doubts([tally.text])):
        print(f"warning: {printable(doubt)}", file=sys.stderr)
