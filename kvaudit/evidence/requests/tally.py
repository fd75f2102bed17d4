"""Counts and warnings from reading a log. Each batch has its own tally, and they are added up."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from os.path import basename
from typing import NamedTuple

from kvaudit.core.errors import InputError
from kvaudit.core.request import Location
from kvaudit.evidence.requests.record import NOWHERE, FieldMap
from kvaudit.evidence.requests.text.protocol import NAME_THE_RELEASE
from kvaudit.evidence.requests.unread_fields import names_an_owner

MOST_MODELS = 4
MOST_NAMES = 64
_NAMES_SHOWN = 8
_EXPECTED = {
    "tenant": "a name",
    "request_id": "a name",
    "cached_tokens": "a count",
    "time": "Unix seconds or an ISO 8601 time",
}
_UNTRUSTED = "so the log counts as incomplete, even with --trust-log."


@dataclass
class Count:
    first: Location
    count: int = 0


@dataclass(repr=False)
class TextTally:
    rendered: int = 0
    unrendered: dict[str, Count] = field(default_factory=dict)
    """Requests that could not be rendered, by cause."""
    by_release: Count | None = None
    """Requests to which vLLM's releases give different tokens."""
    ignored_ids: bool = False
    """Whether forwarded token ids were ignored. A server flag can make the engine use them."""
    dated: int = 0
    """Requests in which the template wrote today's date."""
    models: dict[str, Location] = field(default_factory=dict)
    """The first few names that were taken for the base model."""
    order_digests: bytearray = field(default_factory=bytearray)
    """The rows that `parser.order_digests` returns, concatenated."""

    def add(self, later: TextTally) -> None:
        self.rendered += later.rendered
        for cause, each in later.unrendered.items():
            self.count_unrendered(cause, each.first, each.count)
        if later.by_release:
            self.count_by_release(later.by_release.first, later.by_release.count)
        self.ignored_ids |= later.ignored_ids
        self.dated += later.dated
        for name, location in later.models.items():
            self.note_base_model(name, location)
        self.order_digests += later.order_digests

    def count_unrendered(self, cause: str, first: Location, count: int = 1) -> None:
        self.unrendered.setdefault(cause, Count(first)).count += count

    def count_by_release(self, first: Location, count: int) -> None:
        self.by_release = self.by_release or Count(first)
        self.by_release.count += count

    def note_base_model(self, name: str, location: Location) -> None:
        if len(self.models) < MOST_MODELS:
            self.models.setdefault(name, location)

    def require_rendered(self) -> None:
        """Raises unless every request has known tokens, for output with a line per request."""
        for cause, each in self.unrendered.items():
            raise InputError(f"{each.first}: requests with {cause} cannot be rendered")
        if self.by_release:
            raise InputError(
                f"{self.by_release.first}: vLLM's releases give this request different tokens. "
                "Name the one that served it: vllm@RELEASE, as SCHEME or with --engine"
            )

    def notes(self) -> Iterator[str]:
        if self.by_release:
            yield (
                f"Requests whose tokens depend on the vLLM release: {self.by_release.count:,} (the "
                f"first: {self.by_release.first}). kvaudit tried every release that may have "
                "served them, so it may report entries as shared that were not. To narrow this, "
                f"{NAME_THE_RELEASE}. To settle it, log token ids."
            )

    def doubts(self) -> Iterator[str]:
        if self.unrendered:
            causes = "; ".join(
                f"{each.count:,} with {cause} (the first: {each.first})"
                for cause, each in self.unrendered.items()
            )
            yield (
                f"Requests that cannot be rendered as the engine did: {causes}. Any of them may "
                f"have written an entry, {_UNTRUSTED} Log their token ids instead."
            )
        if self.dated:
            yield (
                f"Requests whose template wrote the date: {self.dated:,}. If they were served on "
                f"another day, the engine hashed other tokens, {_UNTRUSTED} Pass --chat-template "
                "with the date written in, or log token ids."
            )


class NearMiss(NamedTuple):
    line: int
    field: str
    is_weak: bool
    is_in_text: bool


@dataclass
class FileTally:
    requests: int = 0
    has_scope: bool = False
    """Whether any line has a scope field, even as null."""
    near_misses: dict[str, NearMiss] = field(default_factory=dict)
    """The first use of each unread name that resembles a scope field, by printable name."""
    other_names: dict[str, None] = field(default_factory=dict)
    skipped: int = 0
    first_skipped: str = ""
    """The location and cause of the first skipped line."""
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
    """The `--field` mappings that matched at least one line."""
    text: TextTally = field(default_factory=TextTally)
    adapter_from_model: str | None = None
    """The path of a `model` field whose every value was taken for an adapter's name."""
    invalid: dict[str, Location] = field(default_factory=dict)
    """For each field of `Serving`, the first line where its value could not be read."""
    refused: Count | None = None
    """Requests that were skipped for their HTTP status."""
    gaps: dict[str, Count] = field(default_factory=dict)
    """What the engines' own logs do not show. See `Logged.gaps`."""

    def count_gap(self, gap: str, first: Location, count: int = 1) -> None:
        self.gaps.setdefault(gap, Count(first)).count += count

    def add(self, later: Tally) -> None:
        for gap, each in later.gaps.items():
            self.count_gap(gap, each.first, each.count)
        if later.refused:
            self.refused = self.refused or Count(later.refused.first)
            self.refused.count += later.refused.count
        self.invalid = later.invalid | self.invalid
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
        """Raises for a file with no record at all, even if bad lines are skipped."""
        for tally in self.files.values():
            if tally.skipped and not (tally.requests or tally.has_object):
                raise InputError(f"{tally.first_skipped}. No line of this file is a request")

    def doubts(self) -> Iterator[str]:
        """Reasons why some tenant's requests may have been missed."""
        if self.skipped:
            first = next(each.first_skipped for each in self.files.values() if each.skipped)
            yield (
                f"Bad lines skipped: {self.skipped:,}. The first: {first}. Any of them may have "
                f"written an entry, {_UNTRUSTED}"
            )
        for gap, each in self.gaps.items():
            what, _, advice = gap.partition(". ")
            yield (
                f"{what}: {each.count:,} (the first: {each.first}). A collision may be hidden "
                f"there, {_UNTRUSTED}" + f" {advice}." * bool(advice)
            )
        yield from self.text.doubts()
        if self.adapter_from_model:
            yield (
                f"--field lora_name={self.adapter_from_model} treats every model as an adapter, "
                "even the base model, and that can hide collisions. Pass --adapter-path NAME=PATH "
                "for each real adapter."
            )
        misses: dict[str, tuple[Location, NearMiss]] = {}
        for file, tally in self.files.items():
            for name, miss in tally.near_misses.items():
                if not (miss.is_weak and tally.has_scope):
                    misses.setdefault(name, (Location(file, miss.line), miss))
        for name, (place, miss) in islice(misses.items(), _NAMES_SHOWN):
            meant = miss.field
            what, remedy = "looks like", f"Pass --field {meant}={name}"
            if miss.is_in_text:
                what, remedy = "has text that sets", f"Copy the value into a {meant} field"
            yield (
                f"{place} has {name}, which {what} {meant} but is not read, so different tenants "
                f"may count as one. {remedy}, or pass --field {meant}={NOWHERE} if the log has no "
                "such field." + " A * stands for a name that may be a secret." * ("*" in name)
            )

    def notes(self) -> Iterator[str]:
        yield from self.text.notes()
        if self.refused:
            yield (
                f"Refused requests skipped: {self.refused.count:,} (the first: "
                f"{self.refused.first}). Their HTTP status says that they never reached the cache."
            )
        for name, place in sorted(self.invalid.items()):
            yield f"{place}: {name} is not {_EXPECTED[name]}, so exposures ignore such values."
        unscoped = {
            file: tally
            for file, tally in self.files.items()
            if tally.requests and not (tally.has_scope or tally.near_misses)
        }
        if not unscoped:
            return
        more = f" (nor of {len(unscoped) - 1:,} more of the files)" * (len(unscoped) > 1)
        names = dict.fromkeys(name for tally in unscoped.values() for name in tally.other_names)
        likeliest = sorted(names, key=lambda name: not names_an_owner(name))[:_NAMES_SHOWN]
        others = f" Its other fields: {', '.join(likeliest)}." if likeliest else ""
        yield (
            f"No line of {next(iter(unscoped))}{more} has a salt, an adapter or any other scope "
            "field, so its requests all count as one tenant's. If the log has one under another "
            "name, this result means nothing: pass --field salt=NAME or --field lora_name=NAME."
            f"{others}"
        )


def model_doubts(tallies: Sequence[TextTally]) -> Iterator[str]:
    """Checks the log and the prompts to invalidate together, since they share one base model."""
    models = {name: place for tally in tallies for name, place in tally.models.items()}
    if len(models) > 1:
        shown = (f"{name!r} ({place})" for name, place in islice(models.items(), MOST_MODELS))
        yield (
            f"Requests name several models that --adapter-path does not list: {', '.join(shown)}. "
            "All were taken for the base model, so if one is an adapter, its collisions are "
            "missed. Pass --adapter-path NAME=PATH for each adapter, or --field lora_name=- if all "
            "these names mean the base model."
        )


def model_notes(tally: TextTally, tokenizer: str) -> Iterator[str]:
    for name in tally.models if len(tally.models) == 1 else ():
        if basename(name.rstrip("/")) != basename(tokenizer):
            yield (
                f"Model {name!r} was taken for the base model. If it is an adapter, pass "
                "--adapter-path NAME=PATH."
            )


def require_matches(fields: FieldMap, tallies: Iterable[Tally]) -> None:
    matched = {name for tally in tallies for name in tally.matched}
    for name, path in fields.paths.items():
        if name not in matched:
            raise InputError(f"--field {name}={path}: no line of the log has that path")
