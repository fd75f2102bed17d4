"""The geometry of the HTML report's pictures. Lengths are in percent of the picture."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import accumulate
from statistics import fmean
from typing import NamedTuple, TypeVar

from kvaudit.core.results import Exposure
from kvaudit.report.words import STATUSES

T = TypeVar("T")

THINNEST_SEGMENT = 1.0
"""One entry in ten million must still be visible."""


class Flow(NamedTuple):
    """A bar of statuses, a bar of actions, and ribbons from one to the other."""

    statuses: dict[str, float]
    actions: dict[str, float]
    ribbons: list[tuple[str, str]]
    """Each one's status, and its SVG path."""


class Fan(NamedTuple):
    """The lines from one or more namespaces to the key that they get."""

    status: str
    path: str
    x: int
    y: float


class Timeline(NamedTuple):
    ends: list[datetime]
    """The earliest time and the latest. One if they are equal, and none if no time is known."""
    rows: list[tuple[Exposure, list[float]]]
    """Each exposure, the earliest first, with the positions of its first and last request."""


def timeline(exposures: Sequence[Exposure]) -> Timeline:
    times = [time for each in exposures for time in (each.first, each.last) if time]
    ends = sorted({min(times), max(times)}) if times else []

    def position(time: datetime) -> float:
        return round(100 * (time - ends[0]) / (ends[1] - ends[0]), 2) if ends[1:] else 0

    rows = [(each, [position(t) for t in (each.first, each.last) if t]) for each in exposures]
    return Timeline(ends, sorted(rows, key=lambda row: (not row[1], row[1])))


def widths(counts: Mapping[T, int], length: float = 1.0) -> dict[T, float]:
    """The segments of a bar that fills `length` of its picture. A count of 0 gets none."""
    total = sum(counts.values())
    wide = {kind: max(100 * n / total, THINNEST_SEGMENT) for kind, n in counts.items() if n}
    return {kind: 100 * width / sum(wide.values()) * length for kind, width in wide.items()}


def starts(widths: Mapping[T, float]) -> dict[T, float]:
    return dict(zip(widths, accumulate(widths.values(), initial=0.0), strict=False))


def flow(fates: Mapping[str, Mapping[str, int]], actions: Sequence[str]) -> Flow:
    # The bars are sized from the ribbons, so that even a thin ribbon meets its segments.
    width = widths({(s, a): fates[s][a] for s in STATUSES for a in actions})
    by_action = dict(sorted(width.items(), key=lambda item: actions.index(item[0][1])))
    top, bottom = starts(width), starts(by_action)
    return Flow(
        {s: w for s in STATUSES if (w := sum(width.get((s, a), 0) for a in actions))},
        {a: w for a in actions if (w := sum(width.get((s, a), 0) for s in STATUSES))},
        [(move[0], _ribbon(top[move], bottom[move], width[move])) for move in width],
    )


def _ribbon(top: float, bottom: float, width: float) -> str:
    a, b, c, d = (f"{x:.2f}" for x in (top, bottom, bottom + width, top + width))
    return f"M{a} 0C{a} 1 {b} 1 {b} 2H{c}C{c} 1 {d} 1 {d} 0Z"


def fans(groups: Sequence[int | None], side: str) -> list[Fan]:
    """`groups` has an item for each namespace: equal numbers share a key, and None has its own."""
    heights: dict[tuple[int | None, int], list[float]] = {}
    for row, group in enumerate(groups):
        key = group, row if group is None else 0
        heights.setdefault(key, []).append(100 * (row + 0.5) / len(groups))
    names_at, keys_at = (100, 20) if side == "old" else (0, 80)
    found = []
    for (group, _), rows in heights.items():
        y = fmean(rows)
        path = "".join(f"M{names_at} {r:.1f}C50 {r:.1f} 60 {y:.1f} {keys_at} {y:.1f}" for r in rows)
        found.append(Fan("sound" if group is None else "shared", path, keys_at, round(y, 1)))
    return found
