"""`kvaudit explain`."""

from difflib import get_close_matches
from typing import Annotated

import typer

from kvaudit.core.errors import InputError


def explain_command(
    rule: Annotated[
        str | None,
        typer.Argument(
            metavar="RULE", help="A rule, such as weak-key. Leave it out to list them all."
        ),
    ] = None,
) -> None:
    """Say what a rule means, what is at risk, and how to fix it."""
    from kvaudit.report.rules import GUIDES, as_text, index

    if rule is not None and rule not in GUIDES:
        raise InputError(f"there is no rule {rule!r}. {_suggestion(rule, list(GUIDES))}")
    print(index() if rule is None else as_text(rule))


def _suggestion(word: str, names: list[str]) -> str:
    word = word.lower()
    close = get_close_matches(word, names, n=1, cutoff=0.8)
    close = close or [n for n in names if get_close_matches(word, n.split("-"), cutoff=0.8)]
    close = close or get_close_matches(word, names, n=1)
    return f"Did you mean {' or '.join(close)}?" if close else "`kvaudit explain` lists them."
