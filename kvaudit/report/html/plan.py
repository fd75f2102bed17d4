"""What a migration or a removal keeps: a flow from statuses to actions, and who loses what."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import accumulate
from xml.etree.ElementTree import Element

from kvaudit.core.results import ScanResult
from kvaudit.report import words
from kvaudit.report.html import marks
from kvaudit.report.html.holdings import holdings
from kvaudit.report.html.markup import clipped, tag
from kvaudit.report.html.page import Section

ACTIONS = {
    "keep": "the name stays as it is",
    "rekey": "the same page, under its new key",
    "invalidate": "computed again when it is next asked for",
}
BAR, RIBBON = 26, 48


def plan(result: ScanResult) -> Iterator[Section]:
    if not (result.entries["total"] and (outcome := words.outcome(result))):
        return
    is_settled = result.actions["keep"] == result.entries["total"] and len(result.schemes) == 1
    if is_settled and result.command in ("scan", "verify"):
        return
    pictures = result.pictures
    what = "removal" if result.command == "invalidate" else "migration"
    yield Section(
        what,
        f"What the {what} kept" if result.written else f"What a {what} keeps",
        (
            tag("p.lead", clipped(outcome)),
            _flow(pictures.fates, result.actions) if pictures else marks.bar(result.actions, BAR),
            marks.legend(result.actions, ACTIONS),
            holdings(result, with_plan=True),
        ),
    )


def _flow(fates: Mapping[str, Mapping[str, int]], actions: Mapping[str, int]) -> Element:
    moves = [(status, action) for status in words.MEANINGS for action in actions]
    # Ribbons are sized first and the bars from them, so that a thin one meets its segment.
    width = marks.widths({(status, action): fates[status][action] for status, action in moves})
    arriving = sorted(width, key=lambda move: list(actions).index(move[1]))
    top, bottom = (
        dict(zip(order, accumulate(map(width.__getitem__, order), initial=0.0), strict=False))
        for order in (list(width), arriving)
    )
    ribbons = tag(
        "svg",
        (tag(f"path.ribbon.{m[0]}", d=_ribbon(top[m], bottom[m], width[m])) for m in width),
        y=BAR,
        height=RIBBON,
        viewBox="0 0 100 2",
        preserveAspectRatio="none",
    )
    above = {s: w for s in words.MEANINGS if (w := sum(width.get((s, a), 0) for a in actions))}
    below = {a: w for a in actions if (w := sum(width.get((s, a), 0) for s in words.MEANINGS))}
    description = "; ".join(f"{status}: {marks.described(fates[status])}" for status in above)
    bars = marks.segments(above, 0, BAR), marks.segments(below, BAR + RIBBON, BAR)
    sources = (tag("li", marks.icon(s), f"{sum(fates[s].values()):,} {s}") for s in above)
    return tag(
        "figure",
        tag("ul.key", sources),
        marks.picture("flow", description, ribbons, bars, height=2 * BAR + RIBBON),
    )


def _ribbon(top: float, bottom: float, width: float) -> str:
    a, b, c, d = (f"{x:.2f}" for x in (top, bottom, bottom + width, top + width))
    return f"M{a} 0C{a} 1 {b} 1 {b} 2H{c}C{c} 1 {d} 1 {d} 0Z"
