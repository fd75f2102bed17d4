"""The list that `kvaudit schemes` prints: every built-in scheme, with its releases and options."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from textwrap import fill
from typing import Any

from kvaudit.engines.row import Engine
from kvaudit.schemes.table import Generation, Option

_USAGE = (
    "Write a scheme as NAME[:option=value,...] or ENGINE@RELEASE[:option=value,...], "
    "such as vllm@0.30.0:algo=sha256_cbor,seed=0. Unless an option is required, "
    "its first choice is the default."
)


def as_json(engines: Iterable[Engine]) -> str:
    return json.dumps({"schema": 1, "engines": list(map(_as_json, engines))}, indent=2)


def as_text(engines: Iterable[Engine]) -> str:
    return "\n".join([*(line for each in engines for line in _as_text(each)), _wrap(_USAGE, 0)])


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
    if options:
        yield "  Options"
    for option in options.values():
        since = "".join(
            f"; {'' if value == '*' else f'{value} '}from {release}"
            for value, release in option.since.items()
        )
        yield _wrap(f"{option.name}: {option.help}{since}", 4, hang=2)
    if engine.unconfirmed:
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
