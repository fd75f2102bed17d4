"""Tests a scheme on a made-up prompt, to find collisions even before they have happened."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import product

import numpy as np

from kvaudit.audit.labels import NOUNS, listing
from kvaudit.core.request import Request
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import ADAPTER_FIELDS, FIELDS, SECRET_FIELDS, Namespace, Scope, Value

Key = tuple[bytes, str]
"""A hash and its suffix."""

Recorded = Callable[[Scheme, Scope], str | None]
"""A ledger's result of such a trial. It used the real secrets, of which the scope has digests."""

STRONG_KEY_BYTES = 16

_SIMILAR_VALUES: dict[str, tuple[Value, ...]] = {
    "int": (1, 2),
    "str": ("a", "b", "ab"),
    "tags": ((("a", "b"),), (("a", "b"), ("b", "a")), (("a", "b@b%a"),)),
}
"""By field type: values that collide if a scheme does not tag or delimit its fields."""


class Trial:
    """Hashes one made-up prompt under many scopes, to see which of them one scheme keeps apart."""

    def __init__(self, scheme: Scheme, block_size: int, recorded: Recorded | None = None) -> None:
        self.scheme, self._recorded = scheme, recorded
        self._block_size = block_size
        self._tokens = np.arange(1000, 1002 + 2 * block_size + scheme.reach, dtype=np.uint32)
        self._keys: dict[Scope, frozenset[Key]] = {}
        declared = (field.partition(":") for field in scheme.fields.split(","))
        self._types = {
            name: "tags" if name == "tags" else kind or "str"
            for name, _, kind in declared
            if name in FIELDS
        }

    def keys(self, scope: Scope) -> frozenset[Key]:
        """The prompt's keys in this scope. Empty if the scheme refuses the scope."""
        if scope not in self._keys:
            try:
                keys = self.scheme.keys(Request(self._tokens, scope), self._block_size)
                self._keys[scope] = frozenset(product(keys, [self.scheme.suffix(scope)]))
            except ValueError:
                self._keys[scope] = frozenset()
        return self._keys[scope]

    def share_a_key(self, first: Scope, second: Scope) -> bool:
        return not self.keys(first).isdisjoint(self.keys(second))

    def colliding_pairs(self, scopes: Sequence[Scope]) -> Iterator[tuple[int, int]]:
        """Pairs of indexes whose scopes share a key, as given or with fields or tags reversed."""
        first: dict[Key | str, int] = {}
        for position in sorted(range(len(scopes)), key=lambda i: len(scopes[i].unknown)):
            scope = scopes[position]
            spellings = {scope, fields_reversed(scope), tags_reversed(scope)}
            keys: list[Key | str] = [key for each in spellings for key in self.keys(each)]
            if self._recorded and (digest := self._recorded(self.scheme, scope)):
                keys.append(digest)
            for key in keys:
                if first.setdefault(key, position) != position:
                    yield first[key], position

    def can_merge(self) -> bool:
        """Whether the scheme can give two namespaces one key, even ones that the evidence lacks."""
        if self.scheme.key_size < STRONG_KEY_BYTES:
            return True
        choices = [
            [(), *(((name, value),) for value in _SIMILAR_VALUES[kind])]
            for name, kind in self._types.items()
        ]
        adapter = self._types.keys() & set(ADAPTER_FIELDS)
        owner: dict[Key, Namespace] = {}
        for fields in product(*choices):
            scope = Scope(sum(fields, ()))
            if len({scope.get(name) is None for name in adapter}) > 1:
                continue  # a real request has all of the adapter's fields, or none
            for key in self.keys(scope):
                if owner.setdefault(key, scope.namespace) != scope.namespace:
                    return True
        return False

    def collision_reason(self, first: Scope, second: Scope) -> str:
        """Says why two scopes collide, found by changing one field at a time."""
        differing = [name for name in FIELDS if first.get(name) != second.get(name)]
        hashed = [
            n for n in differing if self._affects_key(first, n) or self._affects_key(second, n)
        ]
        if not hashed:
            return f"the key leaves out the {listing(_left_out(first, second, differing))}"
        if self.swapped(first, second):
            return f"the key does not say which value is the {NOUNS[hashed[0]]}"
        for ours, theirs in product(hashed, repeat=2):
            value = first.get(ours)
            if ours != theirs and value is not None and value == second.get(theirs):
                one, other = sorted((NOUNS[ours], NOUNS[theirs]))
                return f"the key treats an {one} and an equal {other} as the same"
        return f"different values of {listing(NOUNS[name] for name in hashed)} hash the same"

    @staticmethod
    def swapped(first: Scope, second: Scope) -> bool:
        """Whether the scopes differ only in that two fields have swapped their values."""
        differing = [name for name in FIELDS if first.get(name) != second.get(name)]
        ours, theirs = ([scope.get(name) for name in differing] for scope in (first, second))
        return len(differing) == 2 and None not in ours and ours == theirs[::-1]

    def separating_field(self, first: Scope, second: Scope) -> str | None:
        """A field that would keep the two scopes apart if each had its own value in it."""
        for name in SECRET_FIELDS:
            if name in self._types:
                ours, theirs = _SIMILAR_VALUES[self._types[name]][:2]
                pair = _with_field(first, name, ours), _with_field(second, name, theirs)
                if all(map(self.keys, pair)) and not self.share_a_key(*pair):
                    return name
        return None

    def _affects_key(self, scope: Scope, name: str) -> bool:
        value = scope.get(name)
        if value is None:
            return False
        other: Value
        if isinstance(value, tuple):
            other = (*value, ("x", "x"))
        else:
            other = value ^ 1 if isinstance(value, int) else value + "x"
        return not self.share_a_key(scope, _with_field(scope, name, other))


def fields_reversed(scope: Scope) -> Scope:
    return Scope(scope.fields[::-1], scope.unknown)


def tags_reversed(scope: Scope) -> Scope:
    return _with_field(scope, "tags", scope.tags[::-1]) if scope.tags else scope


def _with_field(scope: Scope, name: str, value: Value) -> Scope:
    return Scope(tuple({**dict(scope.fields), name: value}.items()), scope.unknown)


def _left_out(first: Scope, second: Scope, differing: list[str]) -> list[str]:
    nouns = [NOUNS[name] for name in differing if name in SECRET_FIELDS]
    if not first.may_share_adapter_with(second):
        name = first.get("lora_name")
        same_name = name is not None and name == second.get("lora_name")
        nouns.insert(0, "adapter's path" if same_name else "adapter")
    return nouns or ["fields that differ"]
