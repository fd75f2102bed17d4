"""The two kinds of probe, and the kit that builds their requests."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kvaudit.core.results import Property
from kvaudit.probes.fields import Fields, Record

Pair = tuple[Record, Record]

TOKENS = ("tokens",)
LONG_PROMPT = 300
"""In blocks. Long enough to show a chain that restarts, or a counter that wraps."""


@dataclass(frozen=True)
class MustDiffer:
    """No two different blocks among these requests may have one key."""

    property: Property
    fields: tuple[str, ...]
    difference: str
    """Completes "Requests ... get one key"."""
    requests: Sequence[Record]
    block_size: int
    constructed: bool = False
    """Whether a collision here was worked out from the arithmetic of a weak hash."""
    only_with_first: bool = False
    """Whether only a collision with the first request counts. Other probes cover the rest."""


@dataclass(frozen=True)
class MustMatch:
    """The two requests of each pair must agree on their common whole blocks."""

    property: Property
    fields: tuple[str, ...]
    rule: str
    fault: str
    pairs: Sequence[Pair]
    """Smallest first."""


@dataclass(frozen=True)
class ProbeKit:
    """Builds prompts, requests and probes that suit one key function."""

    fields: Fields
    block_size: int
    reach: int = 0
    literals: Sequence[str | int] = ()

    @property
    def tail(self) -> int:
        """Tokens after the last whole block: some schemes hash a short block, some look ahead."""
        return max(self.block_size // 2, self.reach)

    @property
    def texts(self) -> list[str]:
        return [literal for literal in self.literals if isinstance(literal, str)]

    @property
    def numbers(self) -> list[int]:
        return [literal for literal in self.literals if isinstance(literal, int)]

    def prompt(self, blocks: int = 2, edits: Iterable[tuple[int, int]] = ()) -> list[int]:
        """1, 2, 3, ..., with tokens set at some positions."""
        tokens = list(range(1, 1 + blocks * self.block_size + self.tail))
        for position, token in edits:
            tokens[position] = token
        return tokens

    def request(self, scope: Record, tokens: list[int] | None = None) -> Record:
        return {"tokens": tokens or self.prompt(), **self.fields.completed(scope)}

    def probe(
        self, property: Property, fields: Iterable[str], difference: str, scopes: Iterable[Record]
    ) -> MustDiffer:
        """A probe of several scopes on one prompt. A scope may have its own `tokens`."""
        requests = [self.request(scope) for scope in scopes]
        names = tuple(dict.fromkeys(fields))
        return MustDiffer(property, names, difference, requests, self.block_size)
