"""`--against`: a second key function must agree with the subject on which requests are equal."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence

from kvaudit.core.findings import Example, Finding
from kvaudit.probes.counterexamples import shrink
from kvaudit.probes.fields import Record, content
from kvaudit.probes.kit import TOKENS, Pair, ProbeKit
from kvaudit.probes.scoreboard import Scoreboard
from kvaudit.probes.subject import ORDINARY_LIMIT, Answer, Subject

Both = tuple[Answer, Answer]
"""What the subject and the second function answer to one request."""

NOT_COMPARED = (
    "Whether the two key functions agree on token ids of 2^31 or more, and on collisions that are "
    "constructed for a weak hash."
)


class Comparer:
    """Asks the second function each request of the probes, and records where the two disagree."""

    def __init__(self, subject: Subject, other: Subject, kit: ProbeKit, board: Scoreboard) -> None:
        self._sides, self._kit, self._board = (subject, other), kit, board
        self._refused: list[set[str]] = []
        self._disputed: list[set[str]] = []
        """The fields of each disagreement so far. They explain any later one that includes them."""
        other.plain_keys(kit.request({}, kit.prompt(4)), kit.block_size)
        board.untested["against"] = NOT_COMPARED
        self._skips_media = "mm" in kit.fields.kinds and "mm" not in other.fields.kinds
        if self._skips_media:
            board.untested["media against"] = (
                f"Whether they agree on media, because the scheme {other.name} does not cover them."
            )

    def compare(
        self, requests: Sequence[Record], answers: Sequence[Answer], probed: Sequence[str]
    ) -> None:
        """`answers` are the subject's, and `probed` are the fields that the requests vary."""
        real = [n for n, request in enumerate(requests) if self._is_compared(request)]
        requests = [requests[n] for n in real]
        theirs = self._ask(self._sides[1], requests)
        both = list(zip((answers[n] for n in real), theirs, strict=True))
        for request, answered in zip(requests, both, strict=True):
            suspects = {*request} - {*TOKENS} or {*TOKENS}
            if _one_refuses(answered) and _is_new(suspects, self._refused):
                self._record_refusal(request, answered, probed)
        for example in self._disagreements(requests, both):
            fields = {*self._fields_of(example, probed)}
            if _is_new(fields, self._disputed):
                self._disputed.append(fields)
                self._record_disagreement(shrink(self._kit, example, self._disagreement), probed)

    def _is_compared(self, request: Record) -> bool:
        # No vocabulary has larger ids, so it does not matter which side takes them.
        is_real = max(request["tokens"]) < ORDINARY_LIMIT
        return is_real and not (self._skips_media and "mm" in request)

    def _ask(self, side: Subject, requests: Sequence[Record]) -> list[Answer]:
        """A request that gets too few keys counts as refused."""
        size = self._kit.block_size
        answers = side.ask([(request, size) for request in requests])
        return [
            Answer((), f"it {problem}")
            if not answer.refusal and (problem := side.wrong_count(request, answer, size))
            else answer
            for request, answer in zip(requests, answers, strict=True)
        ]

    def _ask_both(self, requests: Sequence[Record]) -> list[Both]:
        ours, theirs = (self._ask(side, requests) for side in self._sides)
        return list(zip(ours, theirs, strict=True))

    def _disagreements(self, requests: Sequence[Record], both: Sequence[Both]) -> Iterator[Example]:
        """Pairs of whole blocks that have one key on one side and two on the other."""
        size = self._kit.block_size
        first_with: dict[tuple[int, str], tuple[Record, int, tuple[str, str]]] = {}
        for request, (ours, theirs) in zip(requests, both, strict=True):
            whole = range(len(request["tokens"]) // size)
            for block, keys in zip(whole, zip(ours.keys, theirs.keys, strict=False), strict=False):
                for side_and_key in enumerate(keys):
                    other, at, its = first_with.setdefault(side_and_key, (request, block, keys))
                    if its != keys:
                        yield Example((other, request), size, (at, block), equal=True)

    def _disagreement(self, pair: Pair) -> Example | None:
        return next(self._disagreements(pair, self._ask_both(pair)), None)

    def _fields_of(self, example: Example, probed: Sequence[str]) -> tuple[str, ...]:
        """What the two blocks differ in. If it is only an order, the probed fields they have."""
        first, second = example.requests
        differing = [name for name in self._kit.fields.kinds if first.get(name) != second.get(name)]
        fields = [name for name in differing if name in probed] or differing
        ours, theirs = (
            content(request, block, example.block_size)[0]
            for request, block in zip(example.requests, example.blocks, strict=True)
        )
        fields += TOKENS if ours != theirs else ()
        return tuple(fields or (name for name in probed if name in first)) or TOKENS

    def _record_disagreement(self, example: Example, probed: Sequence[str]) -> None:
        fields = self._fields_of(example, probed)
        self._disputed.append({*fields})
        first, second = example.blocks
        one, other = self._ask(self._sides[0], example.requests)
        subject_joins = one.keys[first : first + 1] == other.keys[second : second + 1]
        joins, splits = self._sides if subject_joins else self._sides[::-1]
        which = f"keys[{first}]" + (f" and keys[{second}]" if first != second else "")
        self._record(
            fields,
            f"{joins.name} gives these two requests one key ({which}, with block size "
            f"{example.block_size}), but {splits.name} gives them different keys:",
            example.requests,
        )

    def _record_refusal(self, request: Record, answered: Both, probed: Sequence[str]) -> None:
        for unit in self._kit.fields.units:
            simpler = {name: value for name, value in request.items() if name not in unit}
            if simpler != request and _one_refuses(now := self._ask_both([simpler])[0]):
                request, answered = simpler, now
        present = [name for name in request if name not in TOKENS]
        fields = tuple([name for name in present if name in probed] or present) or TOKENS
        self._refused.append({*fields})
        refuses, takes = self._sides if answered[0].refusal else self._sides[::-1]
        self._record(
            fields,
            f"{takes.name} takes this request, but {refuses.name} refuses it "
            f"({answered[0].refusal or answered[1].refusal}):",
            [request],
        )

    def _record(self, fields: tuple[str, ...], how: str, requests: Sequence[Record]) -> None:
        message = f"The two key functions disagree on {' and '.join(fields)}. {how}"
        lines = tuple(map(json.dumps, requests))
        name = self._sides[0].name
        self._board.add(Finding("scope-mismatch", name, message, fields=fields, values=lines))


def _one_refuses(answered: Both) -> bool:
    return bool(answered[0].refusal) != bool(answered[1].refusal)


def _is_new(fields: set[str], known: Sequence[set[str]]) -> bool:
    return not any(each <= fields for each in known)
