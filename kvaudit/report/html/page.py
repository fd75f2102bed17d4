"""What every page has: its policy and styles, the verdict, and a list of its sections."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from importlib.resources import files
from typing import NamedTuple
from xml.etree.ElementTree import Element, tostring

from kvaudit.report.common import counted, release
from kvaudit.report.html import marks
from kvaudit.report.html.markup import Content, bullets, clipped, code, name, tag
from kvaudit.report.words import Headline, Step


class Section(NamedTuple):
    anchor: str
    """Also its name in the list of sections."""
    title: str
    content: Content


def page(
    command: str,
    subject: str,
    headline: Headline,
    facts: Sequence[str],
    doubts: Sequence[str],
    sections: Sequence[Section],
) -> str:
    links = (tag("a", each.anchor.capitalize(), href=f"#{each.anchor}") for each in sections)
    body = tag(
        "body",
        _verdict(command, headline, facts, doubts),
        tag("nav", links, aria_label="Sections") if len(sections) > 2 else None,
        tag("main", (tag("section", tag("h2", s.title), s.content, id=s.anchor) for s in sections)),
        tag("footer.aside", f"Written by kvaudit {release() or ''}"),
        marks.definitions(),
    )
    head = _head(f"{headline.word.capitalize()}: kvaudit {command} {clipped(subject, 100)}")
    # In ASCII, the page survives whatever encoding standard output has.
    document = tostring(tag("html", head, body, lang="en"), "us-ascii", method="html")
    return f"<!DOCTYPE html>\n{document.decode()}\n"


def _head(title: str) -> Element:
    style = Element("style")
    style.text = files(__package__).joinpath("style.css").read_text("ascii")
    digest = b64encode(sha256(style.text.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    return tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        style,
    )


def _verdict(
    command: str, headline: Headline, facts: Sequence[str], doubts: Sequence[str]
) -> Element:
    word, tone, summary = headline
    return tag(
        f"header.{tone}",
        tag("p.command", f"kvaudit {command}"),
        tag(
            "h1",
            tag("span.word", marks.verdict(tone), word.capitalize()),
            " ",
            clipped(summary[:1].upper() + summary[1:]),
        ),
        tag("ul.facts", (tag("li", name(fact)) for fact in facts)),
        tag("div.doubts", tag("h2", "What is in doubt"), bullets(doubts)) if doubts else None,
    )


def listed(anchor: str, title: str, items: Sequence[str]) -> Iterator[Section]:
    if items:
        yield Section(anchor, title, bullets(items))


def figures(lead: str, drawn: Iterable[Element], left_out: int, noun: str) -> Content:
    rest = tag("p.aside", f"And {counted(left_out, noun)}.") if left_out else None
    return tag("p.lead", lead), drawn, rest


def next_steps(steps: Iterable[Step]) -> Iterator[Section]:
    if content := [(tag("p", step.purpose), code([step.command])) for step in steps]:
        yield Section("next", "What to do next", content)
