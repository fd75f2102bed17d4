"""Runs the pairs on one route."""

from __future__ import annotations

import asyncio
import math
import random
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from kvaudit.core.results import PairOutcome
from kvaudit.probes.server.client import (
    Client,
    KeyRefused,
    NotFound,
    OutOfRequests,
    Refused,
    RequestFailed,
)
from kvaudit.probes.server.method import (
    PROMPT_WORDS,
    Counts,
    Measured,
    Side,
    measure_pair,
    random_prompt,
)
from kvaudit.probes.server.pairs import Namespace, Pair
from kvaudit.probes.server.routes import Route

T = TypeVar("T")

_TRIES_PER_REPLICA = 4


class PairResult(NamedTuple):
    outcome: PairOutcome
    counts: Counts | None = None
    failure: RequestFailed | None = None
    route_failed: bool = False
    """Whether even a request without a salt or an adapter failed, so the pair was never sent."""


@dataclass
class Fleet:
    """The server, and what the tests of all its routes share."""

    client: Client
    replicas: int
    rng: random.Random
    on_pairs_done: Callable[[int], None]
    _round_lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def one_round(self) -> AbstractAsyncContextManager[Any]:
        """Replicas may be used in turn, so rounds that overlap could each stay on one of them."""
        return self._round_lock if self.replicas > 1 else nullcontext()

    async def count(self, route: Route, side: Namespace, prompt: str) -> tuple[int | None, bool]:
        """The cached tokens, or None without `usage`; and whether the request may be a repeat."""
        answer = await self.client.ask(route.path, side.key, side.body(route, prompt))
        value: Any = answer.body.get("usage")
        if not isinstance(value, dict):
            return None, answer.may_be_a_repeat
        for key in route.count_path:
            value = value.get(key) if isinstance(value, dict) else value
        if not route.count_path or value is None:  # some servers leave the count out on a miss
            return 0, answer.may_be_a_repeat
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise RequestFailed(f"{route.path} sent a count of cached tokens that is not a number")
        return int(value), answer.may_be_a_repeat


@dataclass(frozen=True)
class _PairSender:
    fleet: Fleet
    route: Route
    pair: Pair

    async def measure(self, prompt: str) -> int | None:
        count, may_hit_itself = await self.fleet.count(self.route.reader, self.pair.b, prompt)
        return None if may_hit_itself else count

    async def round(self, side: Side, prompt: str) -> tuple[int | None, int | None]:
        sender = self.pair.a if side == "a" else self.pair.b
        fleet = self.fleet
        async with fleet.one_round():
            sent = (fleet.count(self.route, sender, prompt) for _ in range(fleet.replicas))
            counts, repeats = zip(*await _all_of(sent), strict=True)
            last = await self.measure(prompt)
        if None in counts:  # the prompt may not have been served
            return None, None
        return None if any(repeats) else min(counts), last


async def _all_of(requests: Iterable[Awaitable[T]]) -> list[T]:
    """Lets every request end before it raises the first failure."""
    answers = []
    for answer in await asyncio.gather(*requests, return_exceptions=True):
        if isinstance(answer, BaseException):
            raise answer
        answers.append(answer)
    return answers


class RouteRun:
    def __init__(self, route: Route, pairs: Sequence[Pair]) -> None:
        self.route = route
        self.pairs = pairs if route.count_path else pairs[:1]
        self.results: dict[Pair, PairResult] = {}
        self._words = PROMPT_WORDS[0]

    @property
    def first_failure(self) -> RequestFailed | None:
        return self.results[self.pairs[0]].failure

    @property
    def is_absent(self) -> bool:
        return self.results[self.pairs[0]].route_failed and isinstance(self.first_failure, NotFound)

    @property
    def has_failed(self) -> bool:
        """Whether the server is at fault, and not a limit or an option of the run."""
        failure = self.first_failure
        if isinstance(failure, Refused) and not isinstance(failure, KeyRefused):
            return self.results[self.pairs[0]].route_failed and not self.is_absent
        return not (failure is None or isinstance(failure, OutOfRequests))

    async def run(self, fleet: Fleet, base: Namespace) -> None:
        try:
            await self._require_served(fleet, base)
        except RequestFailed as failure:
            self._record(
                fleet, self.pairs, PairResult("untested", None, failure, route_failed=True)
            )
            return
        first, *others = self.pairs
        await self._test(fleet, first, set())
        if _others_would_be_untested(self.results[first]):
            self._record(fleet, others, self.results[first])
            return
        for wave in sorted({pair.wave for pair in others}):
            dropped = self._dropped_fields()
            pairs = (pair for pair in others if pair.wave == wave)
            await asyncio.gather(*(self._test(fleet, pair, dropped) for pair in pairs))

    def _dropped_fields(self) -> set[str]:
        failed = (pair for pair, result in self.results.items() if result.outcome == "fail")
        return {name for pair in failed if pair.rule == "field-dropped" for name in pair.fields}

    async def _test(self, fleet: Fleet, pair: Pair, dropped: set[str]) -> None:
        result = PairResult("skipped")
        try:
            if not (dropped.intersection(pair.fields) or await self._is_ruled_out(fleet, pair)):
                result = PairResult(*await self._measure(fleet, pair))
        except RequestFailed as failure:
            result = PairResult("untested", failure=failure)
        self._record(fleet, [pair], result)

    async def _is_ruled_out(self, fleet: Fleet, pair: Pair) -> bool:
        """Whether the server is safe because it never serves one side of the pair."""
        try:
            for side in (pair.b, pair.a) if pair.may_be_refused else ():
                await self._require_served(fleet, side)
        except Refused:
            return True
        return False

    async def _require_served(self, fleet: Fleet, side: Namespace) -> None:
        """Raises Refused only after several tries, since replicas may differ."""
        for tries_left in reversed(range(_TRIES_PER_REPLICA * fleet.replicas)):
            with suppress(Refused) if tries_left else nullcontext():
                await fleet.count(self.route, side, random_prompt(self._words, fleet.rng))
                return

    async def _measure(self, fleet: Fleet, pair: Pair) -> Measured:
        """Tries longer prompts until controls hit. Later pairs begin at the length that worked."""
        sender = _PairSender(fleet, self.route, pair)
        measured = await measure_pair(sender, fleet.replicas, self._words, fleet.rng)
        for words in (words for words in PROMPT_WORDS if words > measured.counts.words):
            if measured.outcome != "untested" or measured.counts.test_hits:
                break
            try:
                longer = await measure_pair(sender, fleet.replicas, words, fleet.rng)
            except Refused:  # the prompt is longer than the model's context
                break
            if (
                longer.outcome == "untested"
                and measured.counts.control_hits
                and not longer.counts.test_hits
            ):
                break  # the prompts were long enough already
            measured = longer
        if measured.outcome != "untested" and pair.wave == 0:
            self._words = measured.counts.words
        return measured

    def _record(self, fleet: Fleet, pairs: Sequence[Pair], result: PairResult) -> None:
        self.results |= dict.fromkeys(pairs, result)
        fleet.on_pairs_done(len(pairs))


def _others_would_be_untested(result: PairResult) -> bool:
    """Given the first pair's result. A refusal says little, since it may be of the salt alone."""
    if result.counts is None:
        return not isinstance(result.failure, Refused)
    return result.outcome == "untested" and not result.counts.test_hits
