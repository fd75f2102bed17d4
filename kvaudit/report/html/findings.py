"""Findings by rule, each rule with the text that `kvaudit explain` gives it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from kvaudit.audit.labels import listing
from kvaudit.core.findings import RULES, Finding
from kvaudit.report.common import comparison, counted, main_causes, pair, places
from kvaudit.report.html.markup import LONGEST_NAME, Content, clipped, code, more, prose, tag
from kvaudit.report.html.page import Section
from kvaudit.report.rules import GUIDES

CAUSES_SHOWN = 30
EXAMPLES_SHOWN = 8


def findings(found: Sequence[Finding], title: str) -> Iterator[Section]:
    by_rule: dict[str, list[Content]] = {}
    left_out = len(found)
    for alike in main_causes(found, CAUSES_SHOWN):
        by_rule.setdefault(alike[0].rule, []).append(_cause(alike))
        left_out -= len(alike)
    if by_rule:
        rules = (_rule(rule, causes) for rule, causes in by_rule.items())
        yield Section("findings", title, (rules, more(left_out, "more finding")))


def _rule(rule: str, causes: Content) -> Element:
    guide, severity = GUIDES[rule], RULES[rule]
    examples = (
        tag("div", tag("h4", title), code(lines.splitlines()))
        for title, lines in (("Before", guide.before), ("After", guide.after))
    )
    return tag(
        "article.card",
        tag("h3", tag(f"span.severity.{severity}", severity), " ", rule),
        tag("p.aside", guide.summary),
        causes,
        tag(
            "div.pair.advice",
            tag("div", tag("h4", "Risk"), tag("p", prose(guide.risk))),
            tag("div", tag("h4", "Remedy"), tag("p", prose(guide.remedy))),
        ),
        tag(
            "details",
            tag("summary", "What the rule means, with an example"),
            tag("p", prose(guide.meaning)),
            examples,
        ),
    )


def _cause(alike: Sequence[Finding]) -> Element:
    first, entries = alike[0], sum(finding.entries for finding in alike)
    stored = counted(entries, "entry", "entries") if entries else None
    facts = filter(None, (", ".join(first.fields) or first.scheme, first.impact, stored))
    body: Content
    if len(alike) > 1 and first.pattern:
        lines = (tag("li", _names(each), _places(each)) for each in alike[:EXAMPLES_SHOWN])
        rest = more(len(alike) - EXAMPLES_SHOWN, "more line")
        body = tag("p", clipped(first.pattern)), tag("ul.bullets", lines), rest
    else:
        body = tag("p", clipped(first.message), _places(first))
    return tag(
        "div.cause",
        tag("ul.facts", (tag("li", clipped(fact)) for fact in facts)),
        body,
        (tag("p", comparison(first.example)), code(pair(first.example))) if first.example else None,
    )


def _names(finding: Finding) -> str:
    return listing(clipped(name, LONGEST_NAME) for name in finding.namespaces)


def _places(finding: Finding) -> Element | None:
    return tag("span.place", clipped(places(finding))) if finding.locations else None
