"""The request fields that a key function takes, and sample values for them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from kvaudit.core.errors import InputError
from kvaudit.core.scope import ADAPTER_FIELDS

Record = dict[str, Any]
Kind = Literal["str", "int", "tags", "mm"]

_TYPES: dict[str, Kind] = {"": "str", "str": "str", "int": "int"}
_STRUCTURED: dict[str, Kind] = {"tags": "tags", "mm": "mm"}


@dataclass(frozen=True)
class Fields:
    kinds: Mapping[str, Kind]

    @classmethod
    def parse(cls, spec: str | Iterable[str]) -> Fields:
        """From `lora_id:int,salt`, or a list of such items."""
        kinds: dict[str, Kind] = {}
        items = spec.split(",") if isinstance(spec, str) else spec
        for item in filter(str.strip, items):
            name, _, mark = (part.strip() for part in item.partition(":"))
            if not name.replace("-", "_").replace(".", "_").isidentifier():
                raise InputError(
                    f"--fields: {name!r} is not a field's name; write lora_id:int,salt"
                )
            if name in ("tokens", "output_tokens"):
                raise InputError(f"--fields: leave out {name}; tokens are always probed")
            if name in kinds:
                raise InputError(f"--fields: {name} is listed twice")
            if mark not in _TYPES or (mark and name in _STRUCTURED):
                wanted = "no type" if name in _STRUCTURED else "the type int or str"
                raise InputError(f"--fields: {name} takes {wanted}, not {mark!r}")
            kinds[name] = _STRUCTURED.get(name, _TYPES[mark])
        return cls(kinds)

    def __str__(self) -> str:
        return ",".join(f"{n}:int" if kind == "int" else n for n, kind in self.kinds.items())

    @cached_property
    def adapter(self) -> tuple[str, ...]:
        return tuple(name for name in self.kinds if name in ADAPTER_FIELDS)

    @cached_property
    def load_order(self) -> str | None:
        """`lora_id`, if the name and path are known too. It then only tells the load order."""
        return "lora_id" if len(self.adapter) == len(ADAPTER_FIELDS) else None

    @cached_property
    def units(self) -> list[tuple[str, ...]]:
        """Groups of fields that are set together. A named adapter sets all of its fields."""
        together = self.adapter if "lora_name" in self.adapter else ()
        return list(dict.fromkeys(together if n in together else (n,) for n in self.kinds))

    def sample(self, name: str, number: int = 0) -> Any:
        """An ordinary value, which differs from the other fields' samples."""
        kind, letter = self.kinds[name], "abcdefgh"[number]
        if kind == "int":
            return 11 + 10 * list(self.kinds).index(name) + number
        if kind == "tags":
            return {"user": f"user-{letter}"}
        if kind == "mm":
            return [{"id": f"{number + 1:x}a" * 32, "offset": 0, "length": 1}]
        return f"/adapters/{letter}" if name == "lora_path" else f"{name}-{letter}"

    def samples(self, names: Iterable[str]) -> Record:
        return {name: self.sample(name) for name in names}

    def completed(self, scope: Record) -> Record:
        """Adds the adapter's other fields, if the scope has one of them."""
        unit = next((unit for unit in self.units if len(unit) > 1), ())
        if scope.keys().isdisjoint(unit):
            return scope
        return scope | self.samples(name for name in unit if name not in scope)

    def namespace(self, request: Record) -> frozenset[tuple[str, Hashable]]:
        return frozenset(
            (name, frozenset(value.items()) if isinstance(value, dict) else value)
            for name, value in request.items()
            if name not in ("tokens", "mm", self.load_order)
        )


def content(
    request: Record, block: int, block_size: int
) -> tuple[list[int], list[tuple[int, str]]]:
    """The tokens and media up to the end of a block. One media id has one length."""
    end = (block + 1) * block_size
    media = [(item["offset"], item["id"]) for item in request.get("mm", ()) if item["offset"] < end]
    return request["tokens"][:end], sorted(media)
