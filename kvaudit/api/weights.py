"""Which folder holds each adapter's weights. Only `--adapter-path` says: a log is users' data."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping

from kvaudit.core.errors import InputError
from kvaudit.core.pages import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Unchecked
from kvaudit.core.scope import ADAPTER_FIELDS, Adapter, Scope

_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS)

_HIDDEN = Unchecked("the evidence does not show their adapter")
_NOT_GIVEN = Unchecked("no --adapter-path NAME=PATH gives their adapter's weights")
_AMBIGUOUS = Unchecked(
    "their adapter's name stands for several paths (pass --adapter-path LOGGED_PATH=PATH)"
)


class Weights:
    def __init__(self, adapter_paths: Mapping[str, str], scopes: Iterable[Scope]) -> None:
        self._given = adapter_paths
        self._paths: dict[object, set[object]] = defaultdict(set)
        for adapter in filter(None, (scope.namespace.adapter for scope in scopes)):
            self._paths[adapter.name].add(adapter.path)
        self.names = {
            path: name for name, path in reversed(list(adapter_paths.items())) if _is_adapter(path)
        }
        """By folder that holds an adapter, the name that it was given."""

    def of(self, scope: Scope) -> str | Unchecked | None:
        """None for the base model."""
        adapter = scope.namespace.adapter
        if adapter is None:
            return _HIDDEN if scope.unknown.issuperset(ADAPTER_FIELDS) else None
        folder = self._folder(adapter)
        if isinstance(folder, str) and folder not in self.names:
            raise InputError(
                f"--adapter-path: {folder} is not a folder with {' and '.join(_FILES)}. If it is "
                f"the engine's path, add --adapter-path {folder}=FOLDER"
            )
        return folder

    def _folder(self, adapter: Adapter) -> str | Unchecked:
        if str(adapter.path) in self._given and adapter.path is not None:
            return self._given[str(adapter.path)]
        # Beside a name, an id only tells the order of loading.
        word = adapter.id if adapter.name is None else adapter.name
        folder = None if word is None else self._given.get(str(word))
        if folder is None:
            return _NOT_GIVEN
        if adapter.name is not None and len(self._paths[adapter.name] - {None}) > 1:
            is_this = os.path.abspath(folder) == os.path.abspath(str(adapter.path))
            return folder if is_this else _AMBIGUOUS
        return folder


def _is_adapter(folder: str) -> bool:
    return all(os.path.isfile(os.path.join(folder, name)) for name in _FILES)
