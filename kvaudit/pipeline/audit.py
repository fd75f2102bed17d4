"""What the stages pass on: an `Audit`, and its parts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from kvaudit.audit.labels import Labels, listing
from kvaudit.audit.observed import Observed
from kvaudit.audit.statuses import Facts, Judgement
from kvaudit.audit.trials import Trial
from kvaudit.core.columns import Ids, Mask
from kvaudit.core.entries import Codes
from kvaudit.core.findings import Finding, Notice
from kvaudit.core.hasher import Contents
from kvaudit.core.request import Location
from kvaudit.core.results import Recomputed
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Adapter, Scope
from kvaudit.evidence.requests import KeyOrder, Tally
from kvaudit.pipeline.open import Inputs
from kvaudit.schemes.views import MovedAdapters, in_full
from kvaudit.stores.target import Target


@dataclass(frozen=True, repr=False, eq=False)
class Reading:
    """What one pass over the evidence showed, besides keys."""

    tally: Tally
    prompt_tally: Tally
    logged: Mapping[Scope, Location | None]
    """Each scope in the logs, and where it first is."""
    observed: Sequence[Observed]
    """One for each of the inputs' `records`."""
    key_order: KeyOrder

    @property
    def requests(self) -> int:
        return self.tally.requests


class Prompts(NamedTuple):
    """The requests to invalidate."""

    rows: Mapping[Location | None, Ids]
    """The blocks of each."""
    unlogged: slice
    """The blocks that they added to those of the log."""


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """A cache as a scheme explains it."""

    old: Scheme
    new: Scheme
    generations: list[Scheme]
    """From the old scheme to the new. The cache may hold keys of each."""
    block_size: int
    facts: Facts
    judgement: Judgement
    prompts: Prompts
    contents: Contents
    """What numbered the tokens of the blocks in `facts`."""
    moved: MovedAdapters | None = None
    """The new scheme with `--new-adapter-path` applied. If set, it gives the new keys."""

    @cached_property
    def trials(self) -> dict[Scheme, Trial]:
        return {scheme: Trial(in_full(scheme), self.block_size) for scheme in self.generations}


class Cause(NamedTuple):
    adapter: Adapter | None
    """That of the blocks."""
    text: str
    """It completes "Pages of ..."."""


@dataclass(repr=False)
class WrongPages:
    entries: int = 0
    scopes: dict[Scope, None] = field(default_factory=dict)
    locations: dict[Location, None] = field(default_factory=dict)


@dataclass(frozen=True, repr=False, eq=False)
class Proof:
    """What comparing the pages with a model showed."""

    summary: Recomputed
    unproven: Mask
    """Entries that could not be checked, or that share a key with one. Not those left unsampled."""
    wrong: Mapping[Cause, WrongPages]

    def findings(self, scheme: str | None, label: Labels) -> Iterator[Finding]:
        for cause, pages in self.wrong.items():
            names = tuple(dict.fromkeys(map(label, pages.scopes)))
            yield Finding(
                "wrong-content",
                scheme,
                f"Pages of {listing(names)} {cause.text}",
                tuple(pages.locations),
                names,
                "wrong output",
                pages.entries,
                pattern=f"On each line: pages {cause.text}",
            )


@dataclass(frozen=True, repr=False, eq=False)
class Audit:
    inputs: Inputs
    reading: Reading
    status: Codes
    """By entry."""
    unfinished_key: Ids
    """The key of each of the target's temporary files."""
    notices: tuple[Notice, ...]
    explanation: Explanation | None = None
    """None if no scheme fits."""
    presumed: Explanation | None = None
    """If the generation is known and its root is not: it shows who meets whom, and no more."""
    proof: Proof | None = None

    @property
    def target(self) -> Target:
        return self.inputs.target

    @property
    def has_history(self) -> bool:
        """Whether more was read than an index, which holds only what was not evicted."""
        return self.reading.requests > 0 or any(len(each.records) for each in self.inputs.streams)
