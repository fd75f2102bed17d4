"""`kvaudit schemes`: every built-in scheme, with its releases and options."""

from __future__ import annotations

import json
from collections.abc import Iterator
from enum import Enum
from textwrap import fill
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from kvaudit.schemes.table import Engine, Generation, Option

_USAGE = (
    "Write a scheme as NAME[:option=value,...] or ENGINE@RELEASE[:option=value,...], "
    "such as vllm@0.30.0:algo=sha256_cbor,seed=0. Unless an option is required, "
    "its first choice is the default."
)


class Format(str, Enum):
    TEXT = "text"
    JSON = "json"


def schemes_command(
    engine: Annotated[
        str | None, typer.Argument(metavar="ENGINE", help="List this engine's schemes only.")
    ] = None,
    output_format: Annotated[
        Format, typer.Option("--format", help="How to print the list.")
    ] = Format.TEXT,
) -> None:
    """List the key schemes: their releases, their options, and what is unconfirmed."""
    from kvaudit.engines.catalog import ENGINES, get_engine

    engines = [get_engine(name) for name in (ENGINES if engine is None else [engine])]
    if output_format is Format.JSON:
        print(json.dumps({"schema": 1, "engines": list(map(_as_json, engines))}, indent=2))
    else:
        lines = [line for each in engines for line in _as_text(each)]
        print(*lines, _wrap(_USAGE, 0), sep="\n")


def _as_json(engine: Engine) -> dict[str, Any]:
    return {
        "name": engine.name,
        "newest_release": engine.newest_release,
        "unconfirmed": engine.unconfirmed,
        "schemes": [
            {
                "name": row.name,
                "kind": row.kind,
                "releases": row.releases,
                "summary": row.summary,
                "unconfirmed": row.unconfirmed,
                "options": [
                    {"name": o.name, "help": o.help, "default": o.default, "choices": o.choices}
                    for o in row.options
                ],
            }
            for row in reversed(engine.generations)
        ],
    }


def _as_text(engine: Engine) -> Iterator[str]:
    yield f"{engine.title} ({engine.name}), known up to {engine.newest_release}\n"
    for row in reversed(engine.generations):
        yield from _describe(row)
    options = {option.name: option for row in engine.generations for option in row.options}
    yield "  Options"
    for option in options.values():
        since = "".join(
            f"; {'' if value == '*' else f'{value} '}from {release}"
            for value, release in option.since.items()
        )
        yield _wrap(f"{option.name}: {option.help}{since}", 4, hang=2)
    yield "  Unconfirmed"
    for note in engine.unconfirmed:
        yield _wrap(f"- {note}", 4, hang=2)
    yield ""


def _describe(row: Generation) -> Iterator[str]:
    yield f"  {row.name:<29}{row.kind:<10}releases: {row.releases}"
    yield _wrap(row.summary, 4)
    if row.options:
        yield _wrap(f"Options: {', '.join(map(_spell, row.options))}", 4, hang=2)
    if row.unconfirmed:
        yield _wrap(f"Unconfirmed: {row.unconfirmed}", 4, hang=2)
    yield ""


def _spell(option: Option) -> str:
    if not option.choices:
        return option.name
    required = " (required)" if option.default in option.refused else ""
    return f"{option.name}={'|'.join(option.choices)}{required}"


def _wrap(text: str, indent: int, hang: int = 0) -> str:
    first, later = " " * indent, " " * (indent + hang)
    return fill(text, 79, initial_indent=first, subsequent_indent=later, break_on_hyphens=False)
