"""Selectors, which say whose entries `invalidate` removes: an adapter's or a tenant's."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvaudit.core.request import Location
from kvaudit.core.scope import ADAPTER_FIELDS, Scope, Value

_Adapter = tuple[tuple[str, Value], ...]


class ScopeIndex:
    """Scopes by their fields and tags, so that a long list of tenants is quick to look up."""

    def __init__(self, scopes: Sequence[Scope]) -> None:
        self.scopes = scopes
        self._having: defaultdict[tuple[str, Value], set[int]] = defaultdict(set)
        for number, scope in enumerate(scopes):
            for part in _fields_and_tags(scope):
                self._having[part].add(number)

    def containing(self, scope: Scope) -> set[int]:
        """The indexes of the scopes that have all the fields and tags of this one."""
        found = sorted((self._having.get(part, set()) for part in _fields_and_tags(scope)), key=len)
        return set.intersection(*found) if found else set(range(len(self.scopes)))


class Selector(ABC):
    @abstractmethod
    def matching(self, index: ScopeIndex) -> list[int]:
        """The indexes of the scopes that are selected."""

    @abstractmethod
    def hiding(self, scopes: Sequence[Scope]) -> list[bool]:
        """For each scope, whether it may be selected by a field that the evidence lacks."""


@dataclass(frozen=True)
class ByAdapter(Selector):
    word: str
    """An adapter's name. If no adapter has that name, it is tried as a path and then as an id."""

    def matching(self, index: ScopeIndex) -> list[int]:
        """Also matches scopes that give the same adapter by other fields, such as its id only."""
        field, adapters = self._field(index.scopes), list(map(_adapter, index.scopes))
        meant = {each for each in adapters if field and self._equals_word(dict(each).get(field))}
        return [
            n for n, each in enumerate(adapters) if any(_is_same_adapter(each, m) for m in meant)
        ]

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
        """The adapter field in which the word occurs."""
        fields = ("lora_name", "lora_path", "lora_id")
        return next(
            (f for f in fields if any(self._equals_word(each.shown(f)) for each in scopes)), None
        )

    def _equals_word(self, value: Value | None) -> bool:
        return value is not None and str(value) == self.word

    def __str__(self) -> str:
        return f"adapter {self.word}"


@dataclass(frozen=True, repr=False)
class ByTenant(Selector):
    spellings: tuple[Scope, ...]
    """A scope matches if it has all the fields and tags of one of these."""
    location: Location

    def matching(self, index: ScopeIndex) -> list[int]:
        return [number for each in self.spellings for number in index.containing(each)]

    def hiding(self, scopes: Sequence[Scope]) -> list[bool]:
        fields = {name for each in self.spellings for name, _ in each.fields}
        return [not fields.isdisjoint(scope.unknown) for scope in scopes]

    def __str__(self) -> str:
        return f"the tenant at {self.location}"


def joined(selectors: Sequence[Selector]) -> list[Selector]:
    """Selectors that select the same, with all the tenants in one."""
    tenants = [each for each in selectors if isinstance(each, ByTenant)]
    spellings = tuple(scope for each in tenants for scope in each.spellings)
    others = (each for each in selectors if not isinstance(each, ByTenant))
    return [*others, *(replace(first, spellings=spellings) for first in tenants[:1])]


def _adapter(scope: Scope) -> _Adapter:
    return tuple((f, value) for f in ADAPTER_FIELDS if (value := scope.shown(f)) is not None)


def _is_same_adapter(first: _Adapter, second: _Adapter) -> bool:
    """Compares the fields that both have. Ids follow load order, so paths take precedence."""
    ours, theirs = dict(first), dict(second)
    given = ours.keys() & theirs.keys()
    given -= {"lora_id"} if "lora_path" in given else set()
    return bool(given) and all(ours[field] == theirs[field] for field in given)


def _fields_and_tags(scope: Scope) -> set[tuple[str, Value]]:
    parts: set[tuple[str, Value]] = set()
    for name, _ in scope.fields:
        if (value := scope.shown(name)) is not None:
            parts |= (
                {(name, (tag,)) for tag in value} if isinstance(value, tuple) else {(name, value)}
            )
    return parts
