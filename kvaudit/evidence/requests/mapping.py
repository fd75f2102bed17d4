"""`--field`: where a gateway keeps each of a request's fields."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import msgspec

from kvaudit.core.errors import InputError
from kvaudit.core.request import Producer
from kvaudit.evidence.requests.record import SPELLINGS
from kvaudit.files.errors import Malformed
from kvaudit.files.nested import Member, children
from kvaudit.files.objects import members

NOWHERE = "-"
"""As a path: the operator's word that the log has no such field."""

_MAPPABLE = {**SPELLINGS, **{name: name for name in Producer._fields}}

_Route = tuple[str, str]
"""A field, and what is left of its path."""

_NULL = msgspec.Raw(b"null")


@dataclass(frozen=True)
class FieldMap:
    paths: dict[str, str]
    """By field. List indexes are spelled as steps: `choices.0.token_ids`."""
    absent: frozenset[str]

    @classmethod
    def of(cls, given: Mapping[str, str]) -> FieldMap:
        paths: dict[str, str] = {}
        for name, spelled in given.items():
            if name not in _MAPPABLE:
                fields = ", ".join(dict.fromkeys(_MAPPABLE.values()))
                raise InputError(f"--field takes FIELD=PATH, where FIELD is one of {fields}")
            field = _MAPPABLE[name]
            path = re.sub(r"\[([0-9]+)\]", r".\1", re.sub(r"\A\$?\.", "", spelled))
            if "" in path.split(".") or (field, path) == ("tokens", NOWHERE):
                raise InputError(f"--field {name}: give a path such as body.choices[0].{name}")
            if paths.setdefault(field, path) != path:
                raise InputError(f"--field gives {field} twice, with different paths")
        absent = frozenset(field for field, path in paths.items() if path == NOWHERE)
        return cls({field: path for field, path in paths.items() if field not in absent}, absent)

    def find(self, field: str, line: bytes) -> msgspec.Raw | None:
        """The value at a mapped field's path."""
        routes = [(field, self.paths[field])]
        found = (value for member in members(line) for _, value in _follow(*member, routes))
        return next(found, None)

    def respelled(self, line: bytes, matched: set[str]) -> bytes:
        """The line with our names alone, in its own order. Adds to `matched` the fields found.

        A mapped value outranks one under our own names, which a gateway may use for other things.
        """
        routes = [route for route in self.paths.items() if route[0] in SPELLINGS]
        found: list[tuple[str, msgspec.Raw, bool]] = []
        for name, value in members(line):
            mapped = [(*each, True) for each in _follow(name, value, routes)]
            found += mapped or [(name, value, False)] * (name in SPELLINGS)
        matched.update(field for field, _, is_mapped in found if is_mapped)
        given = {field for field, value, is_mapped in found if is_mapped and value != _NULL}
        own = {name for name, _, is_mapped in found if not is_mapped} - given
        return b"{%b}" % b",".join(
            b'"%b":%b' % (name.encode(), value)
            for name, value, is_mapped in found
            if (name not in own if is_mapped else SPELLINGS[name] not in given)
        )


def _follow(name: str, value: msgspec.Raw, routes: list[_Route]) -> Iterator[Member]:
    """A name may hold dots itself, as OpenTelemetry's do."""
    yield from ((field, value) for field, path in routes if path == name)
    step = f"{name}."
    if onward := [(field, path[len(step) :]) for field, path in routes if path.startswith(step)]:
        try:
            inside = children(value)
        except msgspec.DecodeError:
            raise Malformed("a --field path leads into a string that is not valid JSON") from None
        for child in inside:
            yield from _follow(*child, onward)
