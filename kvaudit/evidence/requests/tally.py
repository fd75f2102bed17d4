"""What reading a log showed besides its requests. Each batch has a tally, and they add up."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from kvaudit.core.errors import InputError
from kvaudit.core.request import Location
from kvaudit.evidence.requests.mapping import NOWHERE, FieldMap
from kvaudit.evidence.requests.strangers import names_an_owner
from kvaudit.evidence.requests.text.tally import TextTally

MOST_NAMES = 64
_NAMES_SHOWN = 8


class NearMiss(NamedTuple):
    line: int
    field: str
    is_faint: bool
    is_in_text: bool


@dataclass
class FileTally:
    requests: int = 0
    has_scope: bool = False
    """Whether any line has a scope field, even as null."""
    near_misses: dict[str, NearMiss] = field(default_factory=dict)
    """By name as shown: its first line."""
    other_names: dict[str, None] = field(default_factory=dict)
    skipped: int = 0
    first_skipped: str = ""
    """Its place and cause."""
    has_object: bool = False
    """Whether any line that was skipped starts like a record."""

    def add(self, later: FileTally) -> None:
        self.requests += later.requests
        self.has_scope |= later.has_scope
        for name, miss in later.near_misses.items():
            self.near_misses.setdefault(name, miss)
        self.other_names = dict.fromkeys(islice(self.other_names | later.other_names, MOST_NAMES))
        self.skipped += later.skipped
        self.first_skipped = self.first_skipped or later.first_skipped
        self.has_object |= later.has_object


@dataclass
class Tally:
    files: dict[str, FileTally] = field(default_factory=dict)
    matched: set[str] = field(default_factory=set)
    """The fields that a mapping found."""
    text: TextTally = field(default_factory=TextTally)
    adapter_from_model: str | None = None
    """The path of a `model` field whose every value was taken for an adapter's name."""

    def add(self, later: Tally) -> None:
        self.matched |= later.matched
        self.text.add(later.text)
        self.adapter_from_model = self.adapter_from_model or later.adapter_from_model
        for file, tally in later.files.items():
            self.files.setdefault(file, FileTally()).add(tally)

    @property
    def requests(self) -> int:
        return sum(tally.requests for tally in self.files.values())

    @property
    def skipped(self) -> int:
        return sum(tally.skipped for tally in self.files.values())

    def require_logs(self) -> None:
        """Bad lines may be skipped. A file that holds nothing like a record may not."""
        for tally in self.files.values():
            if tally.skipped and not (tally.requests or tally.has_object):
                raise InputError(f"{tally.first_skipped}. No line of this file is a request")

    def doubts(self) -> Iterator[str]:
        """Why some tenant's requests may have gone unseen."""
        if self.skipped:
            first = next(each.first_skipped for each in self.files.values() if each.skipped)
            yield (
                f"Bad lines skipped: {self.skipped:,}. The first: {first}. Any of them may have "
                "written an entry, so this log cannot be trusted, with --trust-log or without."
            )
        yield from self.text.doubts()
        if self.adapter_from_model:
            yield (
                f"--field lora_name={self.adapter_from_model} takes every model for an adapter, "
                "the base model too, and that can hide its collisions. Pass --adapter-path "
                "NAME=PATH for each real adapter."
            )
        misses: dict[str, tuple[Location, NearMiss]] = {}
        for file, tally in self.files.items():
            for name, miss in tally.near_misses.items():
                if not (miss.is_faint and tally.has_scope):
                    misses.setdefault(name, (Location(file, miss.line), miss))
        for name, (place, miss) in islice(misses.items(), _NAMES_SHOWN):
            meant = miss.field
            what, remedy = "looks like", f"Pass --field {meant}={name}"
            if miss.is_in_text:
                what, remedy = "has text that sets", f"Copy the value into a {meant} field"
            yield (
                f"{place} has {name}, which is not read and {what} {meant}, so tenants that "
                f"it keeps apart would pass for one. {remedy}, or pass "
                f"--field {meant}={NOWHERE} if the log has no such field."
                + " A * stands for a name that may be a secret."
                * ("*" in name)
            )

    def notes(self) -> Iterator[str]:
        yield from self.text.notes()
        bare = {
            file: tally
            for file, tally in self.files.items()
            if tally.requests and not (tally.has_scope or tally.near_misses)
        }
        if not bare:
            return
        more = f" (nor of {len(bare) - 1:,} more of the files)" * (len(bare) > 1)
        names = dict.fromkeys(name for tally in bare.values() for name in tally.other_names)
        likeliest = sorted(names, key=lambda name: not names_an_owner(name))[:_NAMES_SHOWN]
        others = f" Its other fields: {', '.join(likeliest)}." if likeliest else ""
        yield (
            f"No line of {next(iter(bare))}{more} has a salt, an adapter or any other scope field, "
            "so its requests all count as one tenant's. If the log has one under another name, "
            f"this result means nothing: pass --field salt=NAME or --field lora_name=NAME.{others}"
        )


def require_matches(fields: FieldMap, tallies: Iterable[Tally]) -> None:
    matched = {name for tally in tallies for name in tally.matched}
    for name, path in fields.paths.items():
        if name not in matched:
            raise InputError(f"--field {name}={path}: no line of the log has that path")
