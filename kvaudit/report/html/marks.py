"""The shapes that pictures are made of. Each kind has a sign and a texture beside its colour."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TypeVar
from xml.etree.ElementTree import Element

from kvaudit.core.findings import Verdict
from kvaudit.report.html.markup import Content, tag

T = TypeVar("T")

SIDE = 20
_TICK, _BANG, _CROSS = "M5.5 10.5l3 3 6-7", "M10 5v6M10 14.5v.3", "M6 6l8 8M14 6l-8 8"
SIGNS = {
    "sound": _TICK,
    "shared": "M5.5 7.5h9M5.5 12.5h9",
    "tainted": _BANG,
    "unknown": "M7.2 7.5a2.8 2.8 0 1 1 4.2 2.4Q10 10.7 10 12M10 15v.3",
    "damaged": _CROSS,
    "absent": "",
    "keep": _TICK,
    "rekey": "M5 10h10M11 6l4 4-4 4",
    "invalidate": _CROSS,
}
_RISING, _FALLING = "M-2 2l4-4M0 8l8-8M6 10l4-4", "M-2 6l4 4M0 0l8 8M6-2l4 4"
TEXTURES = {
    "shared": "M0 2h8M0 6h8",
    "tainted": _RISING,
    "unknown": "M2 2h.1M6 6h.1",
    "damaged": _RISING + _FALLING,
    "rekey": "M4 0v8",
    "invalidate": _FALLING,
}
_VERDICTS: dict[Verdict, str] = {"clean": "sound", "findings": "tainted", "inconclusive": "unknown"}
THINNEST = 1.0
"""Percent of a bar. One entry in ten million still has to show."""


def definitions() -> Element:
    textures = (
        tag(
            "pattern",
            tag("path", d=path),
            id=f"texture-{kind}",
            width=8,
            height=8,
            patternUnits="userSpaceOnUse",
        )
        for kind, path in TEXTURES.items()
    )
    signs = (
        tag(
            "g",
            tag("rect", x=1, y=1, width=SIDE - 2, height=SIDE - 2, rx=4),
            tag("path.sign", d=path) if path else None,
            id=f"sign-{kind}",
        )
        for kind, path in SIGNS.items()
    )
    return tag("svg.definitions", tag("defs", textures, signs), aria_hidden="true")


def block(kind: str, x: int = 0) -> Element:
    return tag(f"use.{kind}", href=f"#sign-{kind}", x=x)


def icon(kind: str) -> Element:
    return tag("svg.icon", block(kind), viewBox=f"0 0 {SIDE} {SIDE}", aria_hidden="true")


def verdict(tone: Verdict) -> Element:
    return icon(_VERDICTS[tone])


def picture(selector: str, description: str, *content: Content, **attributes: object) -> Element:
    return tag(f"svg.{selector}", content, role="img", aria_label=description, **attributes)


def widths(counts: Mapping[T, int]) -> dict[T, float]:
    """In percent, for the kinds that occur."""
    total = sum(counts.values())
    wide = {kind: max(100 * count / total, THINNEST) for kind, count in counts.items() if count}
    return {kind: 100 * width / sum(wide.values()) for kind, width in wide.items()}


def segments(parts: Mapping[str, float], y: int, height: int) -> Iterator[Element]:
    x = 0.0
    for kind, width in parts.items():
        box = {"x": f"{x:.2f}%", "width": f"{width:.2f}%", "y": y, "height": height}
        yield tag(f"rect.segment.{kind}", **box)
        if kind in TEXTURES:
            yield tag("rect", fill=f"url(#texture-{kind})", **box)
        x += width


def described(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)


def bar(counts: Mapping[str, int], height: int, length: float = 1.0) -> Element:
    parts = {kind: width * length for kind, width in widths(counts).items()}
    return picture("bar", described(counts), segments(parts, 0, height), height=height)


def meter(kind: str, count: int, total: int) -> Element:
    """It repeats a number that stands beside it."""
    parts = widths({kind: count, "rest": max(total - count, 0)}) or {"rest": 100.0}
    return tag("svg.bar", segments(parts, 0, 10), height=10, aria_hidden="true")


def legend(counts: Mapping[str, int], meanings: Mapping[str, str]) -> Element:
    items = (
        tag(
            "li",
            tag("span.kind", icon(kind), kind),
            tag("b.number", f"{count:,}"),
            tag("span.aside", meanings[kind]),
        )
        for kind, count in counts.items()
        if count
    )
    return tag("ul.legend", items)
