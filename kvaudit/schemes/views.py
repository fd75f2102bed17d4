"""Schemes that wrap another: with shortened keys, or with adapters at new paths."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kvaudit.core.columns import KeyBytes
from kvaudit.core.request import Request
from kvaudit.core.scheme import MissingField, Scheme
from kvaudit.core.scope import Scope

SHORT = 8
_COPIED = ("name", "engine", "options", "fields", "release", "reach")
_SHORTENED_TRAITS = (*_COPIED, "warning", "unstable")
_MOVED_TRAITS = (*_COPIED, "kind", "key_size", "chained", "resumable", "short_blocks", "last_only")


class Shortened(Scheme):
    """The last 8 bytes of each key, which is all that some events and stores show."""

    key_size = SHORT
    resumable = False

    def __init__(self, whole: Scheme, *, is_reversed: bool = False) -> None:
        """With `is_reversed`, it is the first 8 bytes backwards, as in llm-d's oldest names."""
        self.whole = whole
        self.shown = slice(SHORT - 1, None, -1) if is_reversed else slice(-SHORT, None)
        for trait in _SHORTENED_TRAITS:
            setattr(self, trait, getattr(whole, trait))

    def keys(self, request: Request, block_size: int, parent: bytes | None = None) -> list[bytes]:
        return [key[self.shown] for key in self.whole.keys(request, block_size, parent)]

    def key_matrix(
        self, request: Request, block_size: int, parent: bytes | None = None
    ) -> KeyBytes:
        return self.whole.key_matrix(request, block_size, parent)[:, self.shown]


def shortened(scheme: Scheme, *, is_reversed: bool = False) -> Scheme:
    return scheme if scheme.key_size == SHORT else Shortened(scheme, is_reversed=is_reversed)


def in_full(scheme: Scheme) -> Scheme:
    return scheme.whole if isinstance(scheme, Shortened) else scheme


class MovedAdapters(Scheme):
    """The keys that requests get once their adapters are loaded from new paths."""

    def __init__(self, scheme: Scheme, paths: Mapping[str, str]) -> None:
        """`paths` are the new ones, by adapter name."""
        self._scheme, self._paths = scheme, dict(paths)
        self._moved: dict[Scope, Scope] = {}
        for trait in _MOVED_TRAITS:
            setattr(self, trait, getattr(scheme, trait))

    def keys(self, request: Request, block_size: int, parent: bytes | None = None) -> list[bytes]:
        moved = replace(request, scope=self.move(request.scope))
        return self._scheme.keys(moved, block_size, parent)

    def key_matrix(
        self, request: Request, block_size: int, parent: bytes | None = None
    ) -> KeyBytes:
        moved = replace(request, scope=self.move(request.scope))
        return self._scheme.key_matrix(moved, block_size, parent)

    def suffix(self, scope: Scope) -> str:
        return self._scheme.suffix(self.move(scope))

    def move(self, scope: Scope) -> Scope:
        path = self._paths.get(str(scope.get("lora_name")))
        if path is None or path == scope.get("lora_path"):
            return scope
        if scope not in self._moved:
            moved = Scope(tuple({**dict(scope.fields), "lora_path": path}.items()), scope.unknown)
            self._moved[scope] = self._with_derived_id(moved)
        return self._moved[scope]

    def _with_derived_id(self, scope: Scope) -> Scope:
        """Drops the logged id if the engine derives it from the path, which has changed."""
        if not isinstance(scope.get("lora_id"), str):
            return scope
        try:
            self._scheme.keys(Request(np.zeros(1, np.uint32), scope.without("lora_id")), 1)
        except MissingField:
            return scope
        return scope.without("lora_id")

    def __str__(self) -> str:
        return f"{self._scheme} with moved adapters"
