"""`--digest`: probes the function that gives a media input its id."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from random import Random
from typing import NamedTuple

from kvaudit.core.errors import InputError
from kvaudit.core.findings import Finding, Impact
from kvaudit.core.results import Property
from kvaudit.probes import media_values, strength
from kvaudit.probes.lookalikes import DRAWS
from kvaudit.probes.media_values import KINDS, Form, Group
from kvaudit.probes.scoreboard import Scoreboard
from kvaudit.probes.subject import NOT_RESTARTED, Exchange, Subject

REQUIREMENTS: dict[Property, str] = {
    "hashed": "a change to any element, item or name changes the id",
    "tagged": "the same bytes in another shape or dtype get another id",
    "framed": "moving a boundary between items, or nesting them otherwise, changes the id",
    "ordered": "a list in another order gets another id",
    "strong": "ids have 128 bits, and are not linear in the value",
    "canonical": "a dict in another order gets the same id",
    "stable": "a second call and a fresh process give the same id",
}
NEVER_PROBED = "Other types, such as floats, tensors and PIL images, and an array's byte order."

_HALF = 24


class _Aspect(NamedTuple):
    property: Property
    rule: str
    fault: str


_ASPECTS = {
    "content": _Aspect("hashed", "content-blind", "Values with different contents get one id"),
    "names": _Aspect(
        "hashed", "content-blind", "Dicts with the same values under other names get one id"
    ),
    "shape": _Aspect(
        "tagged", "content-blind", "Arrays with the same bytes in another shape get one id"
    ),
    "dtype": _Aspect(
        "tagged", "content-blind", "Arrays with the same bytes in another dtype get one id"
    ),
    "boundary": _Aspect(
        "framed", "content-blind", "Values that move a boundary between two items get one id"
    ),
    "nesting": _Aspect(
        "framed", "content-blind", "Values with the same items in another nesting get one id"
    ),
    "list-order": _Aspect(
        "ordered", "order-blind", "Lists with the same items in another order get one id"
    ),
    "dict-order": _Aspect(
        "canonical",
        "order-sensitive",
        "A dict in another order gets another id, so equal inputs miss the cache",
    ),
}
"""By the name that a finding has as its field, and that a waiver may give."""


class DigestExaminer:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._ids: dict[str, str | None] = {}
        """By value. None if the function refused it."""
        self._refusals: dict[str, str] = {}
        self.board = Scoreboard(KINDS)
        self.notes: list[str] = []

    def run(self) -> Scoreboard:
        """Raises InputError if the function takes no value at all."""
        texts = [each for each in self._subject.literals if isinstance(each, str)]
        groups, reordered = [*media_values.groups(texts)], [*media_values.reordered_dicts()]
        self._learn([value for group in (*groups, *reordered) for value in group.values])
        if not any(self._ids.values()):
            first = next(iter(self._refusals.values()))
            raise InputError(
                f"{self._subject.name} takes none of these: {', '.join(KINDS)}. For an array, "
                f"it gave {first}"
            )
        if not self._is_repeatable([*groups, *reordered]):
            return self.board
        compared = [self._must_differ(group) for group in groups]
        for group in reordered:
            self._must_match(group)
        self._strength()
        if not any(compared):
            self.board.doubts["few"] = "The function took too few values to compare their ids."
        self._list_untested(groups)
        self._note_other_types()
        return self.board

    def _ask(self, values: Sequence[str], exchange: Exchange | None = None) -> list[str | None]:
        answers = self._subject.ask([({"value": value}, 0) for value in values], exchange)
        for value, answer in zip(values, answers, strict=True):
            if answer.refusal:
                self._refusals[value] = answer.refusal
        return [next(iter(answer.keys), None) for answer in answers]

    def _learn(self, values: Sequence[str]) -> dict[str, str]:
        """The ids of those values that the function takes. It is asked each value once."""
        new = [value for value in dict.fromkeys(values) if value not in self._ids]
        self._ids.update(zip(new, self._ask(new), strict=True))
        return {value: id for value in values if (id := self._ids[value])}

    def _is_repeatable(self, groups: Sequence[Group]) -> bool:
        kinds: dict[str, str] = {}
        for group in groups:
            for value in list(self._learn(group.values))[:1]:
                kinds.setdefault(value, group.kind)

        def changes(when: str, exchange: Exchange | None = None) -> bool:
            now = zip(kinds, self._ask(list(kinds), exchange), strict=True)
            changed = [value for value, id in now if id != self._ids[value]]
            if changed:
                message = f"The id of this value changes {when}, so its pages become cache misses:"
                finding = self._finding("unstable-key", "id", message, min(changed, key=len))
                self.board.fail("stable", finding, {kinds[value] for value in changed})
            return bool(changed)

        if changes("from one call to the next"):
            self.board.doubts["unrepeatable"] = (
                "The same value gets another id on each call, so nothing else could be probed."
            )
            return False
        for exchange in self._subject.restarts():
            if changes("in a fresh process", exchange):
                break
        self.board.mark("stable", {*kinds.values()}, tested=self._subject.program is not None)
        if self._subject.program is None:
            self.board.untested["restart"] = NOT_RESTARTED
        return True

    def _must_differ(self, group: Group) -> bool:
        """Returns whether the function took enough of the values to compare."""
        ids = self._learn(group.values)
        self._judge(group, _sharing_an_id(ids), tested=len(ids) > 1, impact="wrong output")
        return len(ids) > 1

    def _must_match(self, group: Group) -> None:
        ids = self._learn(group.values)
        one_for_each_id = list({id: value for value, id in reversed(ids.items())}.values())
        pair = one_for_each_id[:2] if len(one_for_each_id) > 1 else []
        self._judge(group, pair, tested=len(ids) > 1)

    def _judge(
        self, group: Group, pair: Sequence[str], *, tested: bool, impact: Impact | None = None
    ) -> None:
        property, rule, fault = _ASPECTS[group.aspect]
        self.board.mark(property, [group.kind], tested=tested)
        if pair:
            finding = self._finding(rule, group.aspect, f"{fault}:", *pair, impact=impact)
            self.board.fail(property, finding, [group.kind])

    def _strength(self) -> None:
        """Each kind may be hashed by other code, so each is tried in the first form it takes."""
        forms = list(media_values.forms())
        for kind in KINDS:
            of_kind = (form for form in forms if form.kind == kind)
            form = next((each for each in of_kind if self._takes(each)), None)
            ids = self._random_ids(form) if form else []
            self.board.mark("strong", [kind], tested=len(ids) >= strength.ENOUGH_DRAWS)
            if form is None or len(ids) < strength.ENOUGH_DRAWS:
                continue
            bits = strength.fewest_bits([[id] for id in ids])
            if 0 < bits < strength.STRONG_BITS:
                message = f"Ids have {bits} bits at most, so a tenant can construct a collision."
            elif strength.is_mixed_linearly(self._paired_ids(form)):
                message = "Ids are linear in the value, so a tenant can solve for a collision."
            else:
                continue
            self.board.fail("strong", self._finding("weak-key", "id", message), [kind])

    def _takes(self, form: Form) -> bool:
        return bool(self._learn([form.make(b"\xff" * _HALF, b"\xfe" * _HALF)]))

    def _random_ids(self, form: Form) -> list[str]:
        draw = Random(0).randbytes
        values = [form.make(draw(_HALF), draw(_HALF)) for _ in range(DRAWS)]
        return list(self._learn(values).values())

    def _paired_ids(self, form: Form) -> list[str]:
        """One change to the first half of a value, made beside each of several second halves."""
        draw = Random(1).randbytes
        firsts, seconds = ([draw(_HALF) for _ in range(n)] for n in (2, strength.ROUNDS))
        values = [form.make(first, second) for second, first in product(seconds, firsts)]
        ids = self._learn(values)
        return list(ids.values()) if len(ids) == len(values) else []

    def _list_untested(self, groups: Sequence[Group]) -> None:
        for kind in KINDS:
            values = [value for group in groups if group.kind == kind for value in group.values]
            if refused := [value for value in values if not self._ids[value]]:
                is_taken = any(row == "pass" for row in self.board.table(())[kind].values())
                which = f"Some {kind}" if is_taken else kind.capitalize()
                self.board.untested[kind] = (
                    f"{which}, such as {refused[0]}: {self._refusals[refused[0]]}."
                )
        self.board.untested["types"] = NEVER_PROBED

    def _note_other_types(self) -> None:
        if pair := _sharing_an_id(self._learn(media_values.other_types())):
            self.notes.append(
                f"{pair[0]} and {pair[1]} get one id. That is safe only if the engine treats them "
                "as the same input."
            )

    def _finding(
        self, rule: str, field: str, message: str, *values: str, impact: Impact | None = None
    ) -> Finding:
        name = self._subject.name
        return Finding(rule, name, message, impact=impact, fields=(field,), values=values)


def _sharing_an_id(ids: dict[str, str]) -> Sequence[str]:
    """The first two values that have one id, if there are any."""
    first_with: dict[str, str] = {}
    for value, id in ids.items():
        if first_with.setdefault(id, value) != value:
            return first_with[id], value
    return ()
