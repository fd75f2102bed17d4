"""Lays out the rules' text. `python -m kvaudit.report.manual > docs/rules.md` writes the page."""

from __future__ import annotations

from textwrap import fill, indent

from kvaudit.core.findings import RULES
from kvaudit.report.rules import GUIDES, Guide

TEXT_WIDTH = 79

INTRODUCTION = """\
<!-- From kvaudit/report/rules.py, by: python -m kvaudit.report.manual > docs/rules.md -->

# Rules

`scan` and `check` share these rules, and `kvaudit explain RULE` prints each. A finding is one \
cause, such as a pair of namespaces or a field, however many blocks it touches. One at or above \
`--fail-on` (default: medium) gives exit code 1.

In the Python examples, a block's key is `chain(parent, tokens)`, and the first block's parent is \
`root(request)`."""


def index() -> str:
    lines = (
        _wrap(GUIDES[name].summary, f"{name:<21}{severity:<8}") for name, severity in RULES.items()
    )
    return "\n".join([*lines, "", "For the risk and the remedy: kvaudit explain RULE"])


def as_text(name: str) -> str:
    guide = GUIDES[name]
    title = f"{name} ({RULES[name]})" if name in RULES else name
    parts = [f"{title}\n{_wrap(guide.summary)}", _wrap(guide.meaning)]
    parts += (f"{heading}\n{_wrap(prose, '  ')}" for heading, prose in _advice(guide))
    parts += (f"{heading}\n{indent(code, '  ')}" for heading, code in _examples(guide))
    return "\n\n".join(parts)


def as_markdown(name: str) -> str:
    guide = GUIDES[name]
    parts = [guide.meaning]
    parts += (f"**{heading}.** {prose}" for heading, prose in _advice(guide))
    parts += (f"{head}:\n\n```{guide.language}\n{code}\n```" for head, code in _examples(guide))
    return "\n\n".join(parts)


def page() -> str:
    table = ["| Rule | Severity | Meaning |", "| --- | --- | --- |"]
    table += (
        f"| [`{name}`](#{name}) | {severity} | {GUIDES[name].summary} |"
        for name, severity in RULES.items()
    )
    sections = (f"## {name}\n\n{as_markdown(name)}" for name in GUIDES)
    return "\n\n".join([INTRODUCTION, "\n".join(table), *sections])


def _advice(guide: Guide) -> list[tuple[str, str]]:
    return [("Risk", guide.risk), ("Remedy", guide.remedy)]


def _examples(guide: Guide) -> list[tuple[str, str]]:
    return [("Before", guide.before), ("After", guide.after)]


def _wrap(text: str, margin: str = "") -> str:
    hanging = " " * len(margin)
    return fill(
        text, TEXT_WIDTH, initial_indent=margin, subsequent_indent=hanging, break_on_hyphens=False
    )


if __name__ == "__main__":
    print(page())
