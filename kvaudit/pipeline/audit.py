"""What the stages pass on: an `Audit`, and its parts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from kvaudit.audit.exposures import Traffic
from kvaudit.audit.labels import Labels, listing
from kvaudit.audit.observed import Observed
from kvaudit.audit.outside_the_hash import Requirement
from kvaudit.audit.statuses import Facts, Judgement
from kvaudit.audit.trials import Recorded, Trial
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
class EvidenceSummary:
    """What reading the evidence found, apart from keys: counts, scopes and faults."""

    tally: Tally
    prompt_tally: Tally
    logged: Mapping[Scope, Location | None]
    """Each scope in the logs, with the first line that has it."""
    observed: Sequence[Observed]
    """One for each of the inputs' `records`."""
    key_order: KeyOrder
    required: Sequence[Requirement] = ()
    traffic: Traffic = field(default_factory=Traffic)
    """The logged requests, if they were hashed."""

    @property
    def requests(self) -> int:
        return self.tally.requests


class Prompts(NamedTuple):
    """The requests to invalidate."""

    rows: Mapping[Location | None, Ids]
    """By each prompt's line, the rows of its blocks."""
    unlogged: slice
    """The rows of the blocks that only the prompts have, and the log does not."""


@dataclass(frozen=True, repr=False, eq=False)
class Explanation:
    """The scheme that wrote a cache, and what recomputing its keys showed."""

    old: Scheme
    new: Scheme
    generations: list[Scheme]
    """From the old scheme to the new. The cache may hold keys of each."""
    block_size: int
    facts: Facts
    judgement: Judgement
    prompts: Prompts
    contents: Contents
    """Hashes prefixes as for `facts`, so that a block can be found in the evidence again."""
    moved: MovedAdapters | None = None
    """The new scheme with `--new-adapter-path` applied. If set, it gives the new keys."""
    recorded: Recorded | None = None

    @cached_property
    def trials(self) -> dict[Scheme, Trial]:
        size = self.block_size
        return {each: Trial(in_full(each), size, self.recorded) for each in self.generations}


class WrongPageCause(NamedTuple):
    """Why some pages are wrong. Pages with the same cause go into one finding."""

    adapter: Adapter | None
    """The adapter that the pages should have been computed with."""
    text: str
    """The rest of a sentence that starts "Pages of adapter X ..."."""


@dataclass(repr=False)
class WrongPages:
    entries: int = 0
    scopes: dict[Scope, None] = field(default_factory=dict)
    locations: dict[Location, None] = field(default_factory=dict)


@dataclass(frozen=True, repr=False, eq=False)
class ModelCheck:
    """What comparing the pages with a model showed."""

    summary: Recomputed
    unproven: Mask
    """Entries that could not be checked or share a key with one, unless `--sample` skipped them."""
    wrong: Mapping[WrongPageCause, WrongPages]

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
    """The status of every entry, and all that it was derived from."""

    inputs: Inputs
    evidence: EvidenceSummary
    status: Codes
    """The `Status` of each entry."""
    unfinished_key: Ids
    """The key of each of the target's temporary files."""
    notices: tuple[Notice, ...]
    explanation: Explanation | None = None
    """None if no scheme fits."""
    presumed: Explanation | None = None
    """Set if the scheme is known but its root is random. It shows collisions, but no stored key."""
    model_check: ModelCheck | None = None

    @property
    def target(self) -> Target:
        return self.inputs.target

    @property
    def has_history(self) -> bool:
        """Whether a log or events were read. An index alone lacks the evicted entries."""
        return self.evidence.requests > 0 or any(len(each.records) for each in self.inputs.streams)
