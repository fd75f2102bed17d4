"""Whose entries `invalidate` is to remove."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from kvaudit.core.request import Location
from kvaudit.core.scope import ADAPTER_FIELDS, Scope, Value

_Adapter = tuple[tuple[str, Value], ...]


class Selector(ABC):
    @abstractmethod
    def matching(self, scopes: Sequence[Scope]) -> list[bool]: ...

    @abstractmethod
    def hiding(self, scopes: Sequence[Scope]) -> list[bool]:
        """The scopes that may match in a field that their evidence does not show."""


@dataclass(frozen=True)
class ByAdapter(Selector):
    word: str
    """A name or, if no adapter is named so, a path or an id."""

    def matching(self, scopes: Sequence[Scope]) -> list[bool]:
        """The adapter matches wherever it is spelled without the word, too."""
        field, adapters = self._field(scopes), list(map(_adapter, scopes))
        meant = {each for each in adapters if field and self._is(dict(each).get(field))}
        return [any(_is_same(each, other) for other in meant) for each in adapters]

    def hiding(self, scopes: Sequence[Scope]) -> list[bool]:
        field = self._field(scopes)
        may_be_path = field == "lora_path" or (field is None and "/" in self.word)
        may_be_name = field is None and not self.word.isdecimal()

        def hides(scope: Scope) -> bool:
            adapter = scope.namespace.adapter
            if adapter is None:
                return scope.unknown.issuperset(ADAPTER_FIELDS)
            if adapter.name is None:
                return may_be_name or "lora_name" in scope.unknown
            return may_be_path and adapter.path is None

        return list(map(hides, scopes))

    def _field(self, scopes: Sequence[Scope]) -> str | None:
        fields = ("lora_name", "lora_path", "lora_id")
        return next((f for f in fields if any(self._is(each.shown(f)) for each in scopes)), None)

    def _is(self, value: Value | None) -> bool:
        return value is not None and str(value) == self.word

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

    def hiding(self, scopes: Sequence[Scope]) -> list[bool]:
        fields = {name for each in self.spellings for name, _ in each.fields}
        return [not fields.isdisjoint(scope.unknown) for scope in scopes]

    def __str__(self) -> str:
        return f"the tenant at {self.location}"


def _adapter(scope: Scope) -> _Adapter:
    return tuple((f, value) for f in ADAPTER_FIELDS if (value := scope.shown(f)) is not None)


def _is_same(first: _Adapter, second: _Adapter) -> bool:
    """By the fields that both give. Ids follow load order, so a path outranks them."""
    ours, theirs = dict(first), dict(second)
    given = ours.keys() & theirs.keys()
    given -= {"lora_id"} if "lora_path" in given else set()
    return bool(given) and all(ours[field] == theirs[field] for field in given)


def _parts(scope: Scope) -> set[tuple[str, Value]]:
    parts: set[tuple[str, Value]] = set()
    for name, _ in scope.fields:
        if (value := scope.shown(name)) is not None:
            parts |= (
                {(name, (tag,)) for tag in value} if isinstance(value, tuple) else {(name, value)}
            )
    return parts
