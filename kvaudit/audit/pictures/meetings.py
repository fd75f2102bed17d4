"""Which namespaces meet which, under the old scheme and under the new."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from kvaudit.core.findings import Finding
from kvaudit.core.pictures import Meeting, Member

MEETINGS_SHOWN = 5
MEMBERS_SHOWN = 5

Sides = Mapping[str, int]
"""For each namespace that meets another, the number of its group."""


def meetings(
    computed: Mapping[str, Sequence[Finding]], others: Iterable[Finding]
) -> tuple[tuple[Meeting, ...], int]:
    """The worst few, and how many are left out.

    `computed` are the findings of the old scheme and, if it is another, of the new.
    """
    groups = {scheme: list(_groups(findings)) for scheme, findings in computed.items()}
    sides = {
        scheme: {name: number for number, group in enumerate(each) for name in group.namespaces}
        for scheme, each in groups.items()
    }
    found: list[Finding] = []
    drawn: dict[str, set[int]] = defaultdict(set)

    def add(group: Finding) -> None:
        # The same namespaces often meet under both schemes, and are seen to meet too.
        if homes := set.intersection(*(drawn[name] for name in group.namespaces)):
            home = found[min(homes)]
            found[min(homes)] = replace(home, entries=max(home.entries, group.entries))
            return
        for name in group.namespaces:
            drawn[name].add(len(found))
        found.append(group)

    for each in groups.values():
        for group in each:
            add(group)
    tried = len(found)
    for group in _groups(others):
        add(group)

    def drawing(number: int) -> Meeting:
        group = found[number]
        if number < tried:
            return _meeting(group, *sides.items())
        return _meeting(group, (group.scheme, dict.fromkeys(group.namespaces, 0)))

    worst = sorted(range(len(found)), key=lambda n: (-found[n].entries, -len(found[n].namespaces)))
    return tuple(map(drawing, worst[:MEETINGS_SHOWN])), len(worst[MEETINGS_SHOWN:])


def _groups(findings: Iterable[Finding]) -> Iterator[Finding]:
    for finding in findings:
        is_meeting = finding.rule in ("namespace-collision", "foreign-prefix") and finding.impact
        if is_meeting and len(finding.namespaces) > 1:
            yield finding


def _meeting(
    group: Finding, old: tuple[str | None, Sides], new: tuple[str | None, Sides] = (None, {})
) -> Meeting:
    (old_scheme, before), (new_scheme, after) = old, new
    names = group.namespaces
    named = len(names) if len(names) <= MEMBERS_SHOWN else MEMBERS_SHOWN - 1
    members = [Member(name, before.get(name), after.get(name)) for name in names[:named]]
    if rest := names[named:]:
        met = (next((side[n] for n in rest if n in side), None) for side in (before, after))
        members.append(Member(f"and {len(rest):,} more", *met))
    return Meeting(tuple(members), len(names), group.entries, group.impact, old_scheme, new_scheme)
