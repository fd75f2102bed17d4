"""A cache as a scheme explains it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from kvaudit.audit.statuses import Facts, Judgement
from kvaudit.audit.trials import Trial
from kvaudit.core.scheme import Scheme
from kvaudit.schemes.moved import MovedAdapters
from kvaudit.schemes.shortened import in_full


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    old: Scheme
    new: Scheme
    generations: list[Scheme]
    """From the old scheme to the new. The cache may hold keys of each."""
    block_size: int
    facts: Facts
    judgement: Judgement
    moved: MovedAdapters | None = None
    """The new scheme with `--new-adapter-path` applied. If set, it gives the new keys."""

    @cached_property
    def trials(self) -> dict[Scheme, Trial]:
        return {scheme: Trial(in_full(scheme), self.block_size) for scheme in self.generations}
