"""Checks that fixed requests get the same keys again, in this process and in a fresh one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kvaudit.core.findings import Example, Finding
from kvaudit.core.scope import ADAPTER_FIELDS, SECRET_FIELDS
from kvaudit.probes.fields import Record
from kvaudit.probes.kit import ProbeKit
from kvaudit.probes.subject import Answer, Exchange, Subject

PLAIN, COMBINED = "plain", "combined"

_KINDS = dict.fromkeys(ADAPTER_FIELDS, "adapter") | dict.fromkeys(SECRET_FIELDS, "salted")
_KINDS["mm"] = "media"
_WIDTHS = (0, 255, 256, 31999, 65536, 151643)
"""Tokens on both sides of the widths at which encodings change."""

_VALUES = 4


class Case(NamedTuple):
    kind: str
    request: Record

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(name for name in self.request if name != "tokens") or ("tokens",)


def fixed_cases(kit: ProbeKit, values: int = 1) -> list[Case]:
    """`values` is how many values of each field to take."""
    fields = kit.fields

    def scope(names: Iterable[str], number: int) -> Record:
        found = {name: fields.sample(name, number) for name in names}
        if "tags" in found:
            found["tags"] |= {"region": "eu", "tier": "gold"}
        if "mm" in found:
            found["mm"] += [{"id": "c" * 64, "offset": 2, "length": kit.block_size}]
        return found

    cases = [
        Case(PLAIN, kit.request({}, kit.prompt(2, edits))) for edits in ((), enumerate(_WIDTHS))
    ]
    for number in range(values):
        for unit in fields.units:
            cases.append(Case(_KINDS.get(unit[0], unit[0]), kit.request(scope(unit, number))))
        if len(fields.units) > 1:
            cases.append(Case(COMBINED, kit.request(scope(fields.kinds, number))))
    return cases


def by_kind(changed: Iterable[Case], everything: Iterable[Case]) -> dict[str, list[Case]]:
    """Groups the changed cases by kind, leaving out redundant ones. `all` if every kind changed."""
    kinds: dict[str, list[Case]] = {}
    for case in changed:
        kinds.setdefault(case.kind, []).append(case)
    if kinds and kinds.keys() == {case.kind for case in everything}:
        return {"all": kinds.get(PLAIN, next(iter(kinds.values())))[:1]}
    if len(kinds) > 1:
        kinds.pop(COMBINED, None)
    return kinds


def fields_of(cases: Iterable[Case]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for case in cases for name in case.fields))


class Baseline:
    """The subject's first answers to the fixed cases."""

    def __init__(self, subject: Subject, kit: ProbeKit) -> None:
        self._subject, self._size = subject, kit.block_size
        self._cases = fixed_cases(kit, _VALUES)
        self._answers = self._ask(self._cases)

    def repeated(self) -> list[Finding]:
        answers = self._ask(self._cases)
        return list(self._findings(answers, "unstable-key", "from one call to the next"))

    def restarted(self) -> list[Finding]:
        """Every second process is asked in reverse, to expose ids given out in order of arrival."""
        for count, exchange in enumerate(self._subject.restarts()):
            step = -1 if count % 2 else 1
            answers = self._ask(self._cases[::step], exchange)[::step]
            found = list(self._findings(answers, "unstable-key", "in a fresh process"))
            if found and step == -1:
                cause = "with the order in which a process first meets them"
                by_arrival = self._findings(answers, "order-sensitive", cause)
                adapters = set(self._subject.fields.adapter)
                found += (each for each in by_arrival if adapters.issuperset(each.fields))
            if found:
                return found
        return []

    def _ask(self, cases: Sequence[Case], exchange: Exchange | None = None) -> list[Answer]:
        return self._subject.ask([(case.request, self._size) for case in cases], exchange)

    def _findings(self, answers: Sequence[Answer], rule: str, when: str) -> Iterator[Finding]:
        compared = zip(self._cases, self._answers, answers, strict=True)
        changed = [case for case, before, now in compared if before.keys != now.keys]
        for kind, cases in by_kind(changed, self._cases).items():
            number = self._cases.index(cases[0])
            keys = zip(self._answers[number].keys, answers[number].keys, strict=False)
            block = next((at for at, (before, now) in enumerate(keys) if before != now), 0)
            request = cases[0].request
            yield Finding(
                rule,
                self._subject.name,
                f"The keys of {kind} requests change {when}, so their stored pages become cache "
                "misses.",
                fields=fields_of(cases),
                example=Example((request, request), self._size, (block, block), equal=False),
            )
