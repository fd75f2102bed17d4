"""The key function under test, wherever it runs."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple

from kvaudit.core.errors import InputError
from kvaudit.core.request import Location
from kvaudit.probes.fields import Fields, Record
from kvaudit.probes.process import Process, Program
from kvaudit.probes.worker import answer

Question = tuple[Record, int]
"""A request and a block size."""
Exchange = Callable[[Sequence[Question]], list[dict[str, Any]]]

FEWEST_RESTARTS, MOST_RESTARTS = 2, 12
"""A set of two names comes out in the same order in half of all processes, so more is better."""
RESTART_SECONDS = 4
ORDINARY_LIMIT = 2**31


class Answer(NamedTuple):
    keys: Sequence[str]
    refusal: str | None = None


@dataclass
class Subject:
    name: str
    fields: Fields
    exchange: Exchange
    program: Program | None = None
    """How to start it afresh, if that can be done."""
    reach: int = 0
    """Tokens that must follow a block before it gets a key."""
    source: Location | None = None
    literals: Sequence[str | int] = ()
    """Constants of its source code, to try as separators, tags and multipliers."""
    most_restarts: int = MOST_RESTARTS
    untested: Sequence[str] = ()
    """What the engine does to its keys that this function leaves out."""
    asked: int = field(default=0, init=False)

    def ask(
        self,
        questions: Sequence[Question],
        exchange: Exchange | None = None,
        *,
        may_crash: bool = False,
    ) -> list[Answer]:
        """Raises InputError if the subject crashes on any of them, unless it may."""
        self.asked += len(questions)
        replies = (exchange or self.exchange)(questions) if questions else []
        answered = zip(questions, replies, strict=True)
        return [self._read(request, reply, may_crash) for (request, _), reply in answered]

    def restarts(self) -> Iterator[Exchange]:
        """The subject in one fresh process after another, for as long as that is quick."""
        deadline = monotonic() + RESTART_SECONDS
        for count in range(self.most_restarts):
            if self.program is None or (count >= FEWEST_RESTARTS and monotonic() > deadline):
                return
            with closing(Process(self.program)) as process:
                yield process.exchange

    def _read(self, request: Record, reply: dict[str, Any], may_crash: bool) -> Answer:
        if "keys" in reply:
            return Answer(reply["keys"])
        ((failure, cause),) = reply.items()
        if may_crash or failure == "refused" or (failure == "overflowed" and is_extreme(request)):
            return Answer((), cause)
        shown = {name: value for name, value in request.items() if name != "tokens"}
        raise InputError(
            f"{self.name} crashed on {len(request['tokens'])} tokens with "
            f"{json.dumps(shown) if shown else 'no other field':.200}: {cause}"
        )


def is_extreme(value: object) -> bool:
    """Whether a fixed-width integer or length may rightly have no room for some part of it."""
    if isinstance(value, dict):
        return is_extreme([*value, *value.values()])
    if isinstance(value, list):
        return any(map(is_extreme, value))
    return value >= ORDINARY_LIMIT if isinstance(value, int) else len(str(value)) > 255


def in_this_process(function: Callable[[Record, int], object]) -> Exchange:
    """Each call gets a request of its own, as one decoded from the wire is."""
    return lambda questions: [
        answer(function, json.loads(json.dumps(request)), size) for request, size in questions
    ]
