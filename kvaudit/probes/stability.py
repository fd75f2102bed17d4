"""Whether the same request gets the same keys again, here and in a fresh process."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kvaudit.core.findings import Example, Finding
from kvaudit.probes.cases import Case, by_kind, fields_of, fixed_cases
from kvaudit.probes.probe import Kit
from kvaudit.probes.subject import Answer, Exchange, Subject

_VALUES = 4


class Baseline:
    """The subject's first answers to the fixed cases."""

    def __init__(self, subject: Subject, kit: Kit) -> None:
        self._subject, self._size = subject, kit.block_size
        self._cases = fixed_cases(kit, _VALUES)
        self._answers = self._ask(self._cases)

    def repeated(self) -> list[Finding]:
        answers = self._ask(self._cases)
        return list(self._findings(answers, "unstable-key", "from one call to the next"))

    def restarted(self) -> list[Finding]:
        """Every second process is asked backwards, to show numbers that follow arrival."""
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
                f"The keys of {kind} requests change {when}, so stored pages are lost.",
                fields=fields_of(cases),
                example=Example((request, request), self._size, (block, block), equal=False),
            )
