"""Finds the requests that lack a field which `--require` names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from kvaudit.audit.labels import NOUNS
from kvaudit.core.findings import MAX_LOCATIONS, Finding
from kvaudit.core.request import Location
from kvaudit.core.scope import Scope


@dataclass
class Requirement:
    name: str
    """A field of a scope, or `adapter` for any of the adapter's."""
    lacking: int = 0
    locations: dict[Location, None] = field(default_factory=dict)

    def check(self, requests: Iterable[tuple[Scope, Location | None]]) -> None:
        for scope, location in requests:
            value = scope.namespace.adapter if self.name == "adapter" else scope.get(self.name)
            is_unknown = ("lora_name" if self.name == "adapter" else self.name) in scope.unknown
            if value is None and not is_unknown:  # an unknown field is the log's doubt
                self.lacking += 1
                if location and len(self.locations) < MAX_LOCATIONS:
                    self.locations[location] = None

    def findings(self) -> Iterator[Finding]:
        if self.lacking:
            noun = NOUNS.get(self.name, self.name)
            yield Finding(
                "missing-scope",
                None,
                f"Requests with no {noun}: {self.lacking:,}. Whoever sent them, they share cached "
                "pages with each other if their other fields are equal.",
                tuple(self.locations),
                fields=(self.name,),
            )
