"""A cache as a scheme explains it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from kvaudit.audit.labels import Labels, listing
from kvaudit.audit.statuses import Facts, Judgement
from kvaudit.audit.trials import Trial
from kvaudit.core.columns import Mask
from kvaudit.core.findings import Finding
from kvaudit.core.pages import Mismatch
from kvaudit.core.request import Location
from kvaudit.core.results import Recomputed
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Adapter, Scope
from kvaudit.schemes.views import MovedAdapters, in_full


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


def describe(mismatch: Mismatch, adapter_names: Mapping[str, str], *, is_tainted: bool) -> str:
    if mismatch.is_blank:
        return "hold only zeros."
    for folder in mismatch.computed_by:
        writer = "the base model" if folder is None else f"adapter {adapter_names[folder]}"
        return f"hold what {writer} computes for their tokens."
    first = mismatch.first_layer
    text = f"differ from what the model computes, first in layer {first}."
    if is_tainted:
        return f"{text} They were built on a shared, foreign or damaged block."
    if first == 0 and first not in mismatch.values:
        return f"{text} There only K differs, as it does under another RoPE setting."
    return text
