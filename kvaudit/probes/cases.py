"""A few fixed requests, one of each kind: what restarts and lock files are compared on."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from kvaudit.core.scope import ADAPTER_FIELDS, SECRET_FIELDS
from kvaudit.probes.fields import Record
from kvaudit.probes.probe import Kit

PLAIN, COMBINED = "plain", "combined"

_KINDS = dict.fromkeys(ADAPTER_FIELDS, "adapter") | dict.fromkeys(SECRET_FIELDS, "salted")
_KINDS["mm"] = "media"
_WIDTHS = (0, 255, 256, 31999, 65536, 151643)
"""Tokens on both sides of the widths at which encodings change."""


class Case(NamedTuple):
    kind: str
    request: Record

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(name for name in self.request if name != "tokens") or ("tokens",)


def fixed_cases(kit: Kit, values: int = 1) -> list[Case]:
    """`values` is how many values of each field to take."""
    fields = kit.fields

    def scope(names: Iterable[str], number: int) -> Record:
        found = {name: fields.sample(name, number) for name in names}
        if "tags" in found:
            found["tags"] |= {"region": "eu", "tier": "gold"}
        if "mm" in found:
            found["mm"] += [{"id": "c" * 64, "offset": 2, "length": kit.block_size}]
        return found

    cases = [
        Case(PLAIN, kit.request({}, kit.prompt(2, edits))) for edits in ((), enumerate(_WIDTHS))
    ]
    for number in range(values):
        for unit in fields.units:
            cases.append(Case(_KINDS.get(unit[0], unit[0]), kit.request(scope(unit, number))))
        if len(fields.units) > 1:
            cases.append(Case(COMBINED, kit.request(scope(fields.kinds, number))))
    return cases


def by_kind(changed: Iterable[Case], everything: Iterable[Case]) -> dict[str, list[Case]]:
    """The changed cases, without those that the others explain. `all` if none is unchanged."""
    kinds: dict[str, list[Case]] = {}
    for case in changed:
        kinds.setdefault(case.kind, []).append(case)
    if kinds and kinds.keys() == {case.kind for case in everything}:
        return {"all": kinds.get(PLAIN, next(iter(kinds.values())))[:1]}
    if len(kinds) > 1:
        kinds.pop(COMBINED, None)
    return kinds


def fields_of(cases: Iterable[Case]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for case in cases for name in case.fields))
