"""Who a request belongs to: its scope (the fields as given) and its namespace (their meaning)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

Tags = tuple[tuple[str, str], ...]
Value = int | str | Tags

ADAPTER_FIELDS = ("lora_id", "lora_name", "lora_path")
SECRET_FIELDS = ("salt", "extra_key", "tags")
FIELDS = ADAPTER_FIELDS + SECRET_FIELDS

Parts = tuple[str, ...]
"""Some of the parts of a namespace: `adapter`, `salt`, `extra_key` and `tags`."""

_FIELDS_OF = {"adapter": ADAPTER_FIELDS} | {name: (name,) for name in SECRET_FIELDS}


class Adapter(NamedTuple):
    """Name and path if both are known. Otherwise name and id, though ids follow load order."""

    name: Value | None
    path: Value | None
    id: Value | None


class Namespace(NamedTuple):
    """A scope's meaning, whatever its field order. Only equal namespaces may share pages."""

    adapter: Adapter | None = None
    salt: Value | None = None
    extra_key: Value | None = None
    tags: frozenset[tuple[str, str]] | None = None

    def __repr__(self) -> str:
        return f"Namespace(adapter={self.adapter!r}, ...)"


@dataclass(frozen=True, repr=False)
class Scope:
    """A request's adapter, salt, extra key and tags, in the order given. Schemes hash this."""

    fields: tuple[tuple[str, Value], ...] = ()
    unknown: frozenset[str] = frozenset()
    """Fields that the evidence cannot show, as in many events. Any value for one is a guess."""

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> Scope:
        """The scope of an already validated log record. Nulls and other fields are left out."""
        return cls(
            tuple(
                (name, tuple(value.items()) if isinstance(value, Mapping) else value)
                for name, value in record.items()
                if name in FIELDS and value is not None
            )
        )

    def as_record(self) -> dict[str, Any]:
        return {name: dict(v) if isinstance(v, tuple) else v for name, v in self.fields}

    def without(self, *names: str) -> Scope:
        kept = tuple(field for field in self.fields if field[0] not in names)
        return Scope(kept, self.unknown.difference(names))

    @cached_property
    def stripped(self) -> dict[Parts, Scope]:
        """The scope as it would arrive if some parts were dropped, for each combination of parts.

        Smaller combinations come first.
        """
        parts = [part for part in _FIELDS_OF if getattr(self.namespace, part) is not None]
        choices = (each for count in range(len(parts)) for each in combinations(parts, count + 1))
        return {
            lost: self.without(*(name for part in lost for name in _FIELDS_OF[part]))
            for lost in choices
        }

    def spelled(self, name: str) -> Value | None:
        """A field's value as given, even if it is empty."""
        return self._values.get(name)

    def get(self, name: str) -> Value | None:
        """A field's value, or None if it is absent or empty. 0 counts as a value."""
        value = self._values.get(name)
        return None if value in ("", ()) else value

    @property
    def tags(self) -> Tags:
        tags = self._values.get("tags")
        return tags if isinstance(tags, tuple) else ()

    @cached_property
    def secrets(self) -> frozenset[str]:
        """The salt, the extra key and the tags' values, as text. No label may be one of them."""
        values = (self.get("salt"), self.get("extra_key"), *(value for _, value in self.tags))
        return frozenset(str(value) for value in values if value is not None)

    def shown(self, name: str) -> Value | None:
        """Like `get`, but None for a guessed value."""
        return None if name in self.unknown else self.get(name)

    @cached_property
    def namespace(self) -> Namespace:
        lora_id, name, path = (self.shown(field) for field in ADAPTER_FIELDS)
        adapter: Adapter | None
        if name is not None and path is not None:
            adapter = Adapter(name, path, None)
        elif (lora_id, name, path) != (None, None, None):
            adapter = Adapter(name, path, lora_id)
        else:
            adapter = None
        tags = frozenset(self.tags) if self.shown("tags") else None
        return Namespace(adapter, self.shown("salt"), self.shown("extra_key"), tags)

    def agrees_with(self, other: Scope) -> bool:
        """Whether the two may be the same namespace: no field that both show differs."""
        hidden = self.unknown | other.unknown
        ours, theirs = self.namespace, other.namespace
        if not hidden:
            return ours == theirs
        return self.may_share_adapter_with(other) and all(
            getattr(ours, name) == getattr(theirs, name)
            for name in SECRET_FIELDS
            if name not in hidden
        )

    def may_share_adapter_with(self, other: Scope) -> bool:
        """Like `agrees_with`, for the adapter only."""
        ours, theirs = self.namespace.adapter, other.namespace.adapter
        if ours == theirs:
            return True
        if not (self.unknown | other.unknown).intersection(ADAPTER_FIELDS):
            return False
        if ours is None or theirs is None:
            return (self if ours is None else other).unknown.issuperset(ADAPTER_FIELDS)
        pairs = ((self.shown(name), other.shown(name)) for name in ADAPTER_FIELDS)
        return all(a == b for a, b in pairs if a is not None and b is not None)

    @cached_property
    def _values(self) -> dict[str, Value]:
        return dict(self.fields)

    def __repr__(self) -> str:
        return f"Scope({', '.join(name for name, _ in self.fields)})"
