"""Decides whether namespace B gets cache hits on the prompts of namespace A.

A round sends a fresh prompt as A (a test) or as B (a control), and then measures it as B. A coin
chooses between the two, so no router can treat them differently. A pair is clean only if controls
hit and tests did not: a server that hides its hits is untested. docs/release.md has the error
rates.
"""

from __future__ import annotations

import random
import string
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

Side = Literal["a", "b"]

PROMPT_WORDS = (75, 300, 900, 2400)
"""From about 100 tokens to about 4,000. A prompt that fills no block never hits."""
HIT_MARGIN = 8
"""A few tokens of two random prompts can match by chance."""
HITS_FOR_A_FINDING = 3
_FRESH_PROMPTS_PER_TEST = 4


class Sender(Protocol):
    """Sends one pair's prompts. A count is None if it shows nothing, and is then left out."""

    async def round(self, side: Side, prompt: str) -> tuple[int | None, int | None]:
        """Sends the prompt as `side`, once for each replica, and then once as B.

        Returns the count when the prompt was fresh, and that of the last request.
        """

    async def measure(self, prompt: str) -> int | None:
        """Sends the prompt once as B."""


@dataclass
class Counts:
    """The cached token counts in B's answers, for prompts of one length."""

    words: int
    floor: int = 0
    """The highest count for a fresh prompt. A chat template or a system prompt is always cached."""
    tests: list[int] = field(default_factory=list)
    controls: list[int] = field(default_factory=list)

    @property
    def test_hits(self) -> int:
        return self._hits(self.tests)

    @property
    def control_hits(self) -> int:
        return self._hits(self.controls)

    def raise_floor(self, count: int | None) -> None:
        self.floor = max(self.floor, count or 0)

    def _hits(self, counts: list[int]) -> int:
        return sum(count >= self.floor + HIT_MARGIN for count in counts)


class Measured(NamedTuple):
    outcome: Literal["pass", "fail", "untested"]
    counts: Counts


async def measure_pair(sender: Sender, replicas: int, words: int, rng: random.Random) -> Measured:
    """Tries prompts of this many words."""
    needed, counts = 4 * (replicas + 1), Counts(words)

    async def measure_floor(prompts: int) -> None:
        for _ in range(prompts):
            counts.raise_floor(await sender.measure(random_prompt(words, rng)))

    await measure_floor(replicas + 1)
    for rounds in range(6 * needed):
        is_test = rng.random() < 0.5
        first, last = await sender.round("a" if is_test else "b", random_prompt(words, rng))
        if not is_test:
            counts.raise_floor(first)
        if last is not None:
            (counts.tests if is_test else counts.controls).append(last)

        if counts.test_hits >= HITS_FOR_A_FINDING:
            # If a template almost fills a block, B's own prompts share that block by chance.
            # Fresh prompts then hit as often as tests do, and raise the floor.
            await measure_floor(_FRESH_PROMPTS_PER_TEST * len(counts.tests))
            if counts.test_hits >= HITS_FOR_A_FINDING:
                return Measured("fail", counts)
        if counts.test_hits:
            continue
        if min(counts.control_hits, len(counts.tests)) >= needed:
            return Measured("pass", counts)
        if not counts.control_hits and (len(counts.controls) >= needed // 2 or rounds > 2 * needed):
            break  # longer prompts may do better
    return Measured("untested", counts)


def random_prompt(words: int, rng: random.Random) -> str:
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=3)) for _ in range(words))
