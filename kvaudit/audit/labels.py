"""Names namespaces in reports: adapters by name, and salts and other secrets by number.

SARIF fingerprints are derived from these labels, so their words must not change.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from os.path import basename

from kvaudit.core.request import Location
from kvaudit.core.scope import SECRET_FIELDS, Adapter, Scope

NOUNS = {
    "lora_id": "adapter id",
    "lora_name": "adapter name",
    "lora_path": "adapter path",
    "salt": "salt",
    "extra_key": "extra key",
    "tags": "tags",
}


class Labels:
    """Call it with a scope to get a label, such as `adapter sql + salt #2 (requests.jsonl:7)`.

    Secrets are numbered in the order seen. With `reveal`, their values are shown instead.
    """

    def __init__(self, seen: Iterable[tuple[Scope, Location | None]], reveal: bool) -> None:
        self._secrets: dict[tuple[str, object], str] = {}
        numbers: Counter[str] = Counter()
        adapters = set()
        for scope, location in seen:
            adapters.add(scope.namespace.adapter)
            for field in SECRET_FIELDS:
                value = getattr(scope.namespace, field)
                if value is None or (field, value) in self._secrets:
                    continue
                numbers[field] += 1
                place = f" ({basename(location.file)}:{location.line})" if location else ""
                shown = repr(scope.as_record()[field]) if reveal else f"#{numbers[field]}"
                self._secrets[field, value] = f"{NOUNS[field]} {shown}{place}"
        self._adapters_named = Counter(adapter.name for adapter in adapters if adapter)

    def __call__(self, scope: Scope) -> str:
        namespace = scope.namespace
        parts = [self._adapter(namespace.adapter)] if namespace.adapter else []
        parts += [
            self._secrets[field, value]
            for field in SECRET_FIELDS
            if (value := getattr(namespace, field)) is not None
        ]
        if parts:
            return " + ".join(parts)
        if "lora_id" in scope.unknown and "lora_name" in scope.unknown:
            return "a namespace that the events do not show"
        return "the base model (salt not shown)" if "salt" in scope.unknown else "the base model"

    def _adapter(self, adapter: Adapter) -> str:
        if adapter.name is None:
            return f"adapter {adapter.path if adapter.id is None else adapter.id}"
        if self._adapters_named[adapter.name] == 1 or adapter[1:] == (None, None):
            return f"adapter {adapter.name}"
        return f"adapter {adapter.name} ({adapter.path or f'id {adapter.id}'})"


def listing(items: Iterable[str], most: int = 4) -> str:
    """Joins items as `a, b and c`. A list longer than `most` ends in `and 5 more`."""
    shown = list(items)
    if len(shown) > most:
        shown[most - 1 :] = [f"{len(shown) - most + 1:,} more"]
    return " and ".join(filter(None, (", ".join(shown[:-1]), shown[-1])))
