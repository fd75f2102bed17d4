"""Schemes that wrap another: with shortened keys, or with adapters at new paths."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from kvaudit.core.request import Request
from kvaudit.core.scheme import MissingField, Scheme
from kvaudit.core.scope import Scope

SHORT = 8
_SHORTENED_TRAITS = (
    "name",
    "engine",
    "options",
    "fields",
    "release",
    "warning",
    "reach",
    "unstable",
)


class Shortened(Scheme):
    key_size = SHORT
    resumable = False

    def __init__(self, whole: Scheme) -> None:
        self.whole = whole
        for trait in _SHORTENED_TRAITS:
            setattr(self, trait, getattr(whole, trait))

    def keys(self, request: Request, block_size: int, parent: bytes | None = None) -> list[bytes]:
        return [key[-SHORT:] for key in self.whole.keys(request, block_size, parent)]


def shortened(scheme: Scheme) -> Scheme:
    return scheme if scheme.key_size == SHORT else Shortened(scheme)


def in_full(scheme: Scheme) -> Scheme:
    return scheme.whole if isinstance(scheme, Shortened) else scheme


_TRAITS = (
    *("name", "engine", "options", "fields", "kind", "release", "key_size", "reach"),
    *("chained", "resumable", "short_blocks", "last_only"),
)


class MovedAdapters(Scheme):
    def __init__(self, scheme: Scheme, paths: Mapping[str, str]) -> None:
        """`paths` are the new ones, by adapter name."""
        self._scheme, self._paths = scheme, dict(paths)
        self._moved: dict[Scope, Scope] = {}
        for trait in _TRAITS:
            setattr(self, trait, getattr(scheme, trait))

    def keys(self, request: Request, block_size: int, parent: bytes | None = None) -> list[bytes]:
        moved = replace(request, scope=self.move(request.scope))
        return self._scheme.keys(moved, block_size, parent)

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
        """SGLang derives an adapter's id from its path, so the logged id no longer holds."""
        if not isinstance(scope.get("lora_id"), str):
            return scope
        try:
            self._scheme.keys(Request(np.zeros(1, np.uint32), scope.without("lora_id")), 1)
        except MissingField:
            return scope
        return scope.without("lora_id")

    def __str__(self) -> str:
        return f"{self._scheme} with moved adapters"
