"""Which namespaces meet which: their names in the middle, with old and new keys on either side."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from statistics import fmean
from xml.etree.ElementTree import Element

from kvaudit.core.results import Meeting, ScanResult, SchemeSummary
from kvaudit.report.common import counted
from kvaudit.report.html import marks
from kvaudit.report.html.markup import clipped, name, tag
from kvaudit.report.html.page import Section, figures


def meetings(result: ScanResult) -> Iterator[Section]:
    if (pictures := result.pictures) and pictures.meetings:
        lead = "Namespaces whose lines join get one key for the same tokens."
        drawn = figures(
            lead, map(_meeting, pictures.meetings), pictures.more_meetings, "more group"
        )
        yield Section("namespaces", "Which namespaces meet", drawn)


def _meeting(meeting: Meeting) -> Element:
    stored = f", {counted(meeting.entries, 'entry', 'entries')}" if meeting.entries else ""
    caption = tag(
        "figcaption",
        tag("b", meeting.impact.capitalize()) if meeting.impact else None,
        tag("span.aside", f" {meeting.namespaces:,} namespaces{stored}"),
    )
    old, new = [m.old for m in meeting.members], [m.new for m in meeting.members]
    return tag(
        "figure.meeting",
        caption,
        _side("old", meeting.old or "observed", old),
        tag("ul.members", (tag("li", name(member.name)) for member in meeting.members)),
        _side("new", meeting.new, new) if meeting.new else None,
    )


def _side(side: str, scheme: str, groups: Sequence[int | None]) -> Iterator[Element]:
    """Heights are in percent, so the lines meet the names however those wrap."""
    heights: dict[tuple[int | None, int], list[float]] = {}
    for row, group in enumerate(groups):
        key = group, row if group is None else 0
        heights.setdefault(key, []).append(100 * (row + 0.5) / len(groups))
    names_at, keys_at = (100, 20) if side == "old" else (0, 80)
    lines, keys = [], []
    for (group, _), rows in heights.items():
        kind, y = "sound" if group is None else "shared", fmean(rows)
        path = "".join(f"M{names_at} {r:.1f}C50 {r:.1f} 60 {y:.1f} {keys_at} {y:.1f}" for r in rows)
        lines.append(tag(f"path.line.{kind}", d=path))
        keys.append(tag("svg.node", marks.block(kind), x=f"{keys_at}%", y=f"{y:.1f}%"))
    state = "own keys" if set(groups) == {None} else "shared keys"
    stretched = tag("svg", lines, viewBox="0 0 100 100", preserveAspectRatio="none")
    yield tag(f"p.scheme.{side}", tag("b", clipped(scheme)), tag("span.aside", f" {state}"))
    yield tag(f"div.fan.{side}", marks.picture("lines", f"{scheme}: {state}", stretched, keys))


def schemes(result: ScanResult) -> Iterator[Section]:
    if not result.schemes or result.command == "invalidate":
        return
    is_pair = len(result.schemes) > 1
    roles = ("Old", "New") if is_pair else ("In use",)
    cards = (
        _scheme(role, summary, result.namespaces)
        for role, summary in zip(roles, result.schemes, strict=True)
    )
    lead = f"Tried on the {counted(result.namespaces, 'namespace')} in the evidence."
    yield Section(
        "schemes",
        "Old and new scheme" if is_pair else "The scheme",
        (tag("p.lead", lead), tag("div.pair", cards)),
    )


def _scheme(role: str, summary: SchemeSummary, namespaces: int) -> Element:
    faults = (
        ("with another's keys", summary.colliding, "shared"),
        ("with keys that depend on an order", summary.order_sensitive, "unknown"),
    )
    return tag(
        "div.card",
        tag("h3", tag("span.aside", role), " ", clipped(summary.scheme)),
        (
            (
                tag("p.fault", tag("b.count", f"{count:,}"), f" {fault}"),
                marks.meter(kind, count, namespaces),
            )
            for fault, count, kind in faults
        ),
    )
