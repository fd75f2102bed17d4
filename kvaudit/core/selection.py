"""Whose entries `invalidate` is to remove."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from kvaudit.core.request import Location
from kvaudit.core.scope import ADAPTER_FIELDS, Scope, Value


class Selector(ABC):
    @abstractmethod
    def matching(self, scopes: Sequence[Scope]) -> list[bool]: ...

    @abstractmethod
    def is_hidden_in(self, scope: Scope) -> bool:
        """Whether the scope may match in a field that its evidence does not show."""


@dataclass(frozen=True)
class ByAdapter(Selector):
    word: str
    """A name or, if no adapter is named so, a path or an id."""

    def matching(self, scopes: Sequence[Scope]) -> list[bool]:
        for field in ("lora_name", "lora_path", "lora_id"):
            values = (scope.shown(field) for scope in scopes)
            found = [value is not None and str(value) == self.word for value in values]
            if any(found):
                break
        return found

    def is_hidden_in(self, scope: Scope) -> bool:
        has_adapter = scope.unknown.issuperset(ADAPTER_FIELDS) or scope.namespace.adapter
        return "lora_name" in scope.unknown and bool(has_adapter)

    def __str__(self) -> str:
        return f"adapter {self.word}"


@dataclass(frozen=True, repr=False)
class ByTenant(Selector):
    spellings: tuple[Scope, ...]
    """A scope matches if it has all the fields, and tags, of one of these."""
    location: Location

    def matching(self, scopes: Sequence[Scope]) -> list[bool]:
        wanted = [_parts(spelling) for spelling in self.spellings]
        return [any(each <= parts for each in wanted) for parts in map(_parts, scopes)]

    def is_hidden_in(self, scope: Scope) -> bool:
        return any(name in scope.unknown for each in self.spellings for name, _ in each.fields)

    def __str__(self) -> str:
        return f"the tenant at {self.location}"


def _parts(scope: Scope) -> set[tuple[str, Value]]:
    parts: set[tuple[str, Value]] = set()
    for name, _ in scope.fields:
        if (value := scope.shown(name)) is not None:
            parts |= (
                {(name, (tag,)) for tag in value} if isinstance(value, tuple) else {(name, value)}
            )
    return parts
