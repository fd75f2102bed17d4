"""What the request bodies of a log showed besides their tokens."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from os.path import basename

from kvaudit.core.errors import InputError
from kvaudit.core.request import Location
from kvaudit.evidence.requests.text.vllm_releases import NAME_THE_RELEASE

MOST_MODELS = 4
_UNTRUSTED = "so this log cannot be trusted, with --trust-log or without."


@dataclass
class Count:
    first: Location
    count: int = 0


@dataclass(repr=False)
class TextTally:
    rendered: int = 0
    unrendered: dict[str, Count] = field(default_factory=dict)
    """By cause."""
    by_release: Count | None = None
    """Requests to which vLLM's releases give different tokens."""
    ignored_ids: bool = False
    """Whether forwarded token ids were passed over, which a server's flag can change."""
    dated: int = 0
    """Requests in which the template wrote today's date."""
    models: dict[str, Location] = field(default_factory=dict)
    """The first few names that were taken for the base model."""
    spellings: bytearray = field(default_factory=bytearray)
    """Rows of `spellings.spellings`."""

    def add(self, later: TextTally) -> None:
        self.rendered += later.rendered
        for cause, each in later.unrendered.items():
            self.leave_out(cause, each.first, each.count)
        if later.by_release:
            self.count_by_release(later.by_release.first, later.by_release.count)
        self.ignored_ids |= later.ignored_ids
        self.dated += later.dated
        for name, location in later.models.items():
            self.take_for_base(name, location)
        self.spellings += later.spellings

    def leave_out(self, cause: str, first: Location, count: int = 1) -> None:
        self.unrendered.setdefault(cause, Count(first)).count += count

    def count_by_release(self, first: Location, count: int) -> None:
        self.by_release = self.by_release or Count(first)
        self.by_release.count += count

    def take_for_base(self, name: str, location: Location) -> None:
        if len(self.models) < MOST_MODELS:
            self.models.setdefault(name, location)

    def require_rendered(self) -> None:
        """For output that has a line for each request, where none may go missing."""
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
                f"first: {self.by_release.first}). Each claims its keys under every release that "
                "may have served it, so entries may count as shared that were not. To narrow this, "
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
                f"Requests whose template wrote the date: {self.dated:,}. On another day the "
                f"engine hashed other tokens, {_UNTRUSTED} Pass --chat-template with the date "
                "written in, or log token ids."
            )


def model_doubts(tallies: Sequence[TextTally]) -> Iterator[str]:
    """A log and the prompts to invalidate are judged together: they have one base model."""
    models = {name: place for tally in tallies for name, place in tally.models.items()}
    if len(models) > 1:
        shown = (f"{name!r} ({place})" for name, place in islice(models.items(), MOST_MODELS))
        yield (
            f"Requests name several models that --adapter-path does not list: {', '.join(shown)}. "
            "All were taken for the base model, so an adapter among them hides its collisions. "
            "Pass --adapter-path NAME=PATH for each adapter, or --field lora_name=- if all that "
            "are left name the base model."
        )


def model_notes(tally: TextTally, tokenizer: str) -> Iterator[str]:
    for name in tally.models if len(tally.models) == 1 else ():
        if basename(name.rstrip("/")) != basename(tokenizer):
            yield (
                f"Model {name!r} was taken for the base model. If it is an adapter, pass "
                "--adapter-path NAME=PATH."
            )
