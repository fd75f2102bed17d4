"""Salt files: one tenant a line, as a bare salt or as a JSON object of a request's fields."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from kvaudit.core.errors import InputError
from kvaudit.core.request import Location
from kvaudit.core.scope import SECRET_FIELDS, Scope, Value
from kvaudit.core.selection import ByTenant
from kvaudit.files.errors import PARSE_ERRORS, Malformed, bad_input
from kvaudit.files.fields import parse_scope
from kvaudit.files.text import TextInput
from kvaudit.schemes.trtllm_mixers import SALT_IDS


def read_salts(path: Path) -> list[ByTenant]:
    tenants = []
    for piece in TextInput(path).pieces():
        for number, line in piece.lines():
            location = Location(piece.file, number)
            try:
                spellings = tuple(_spellings(line.decode().rstrip("\r\n")))
            except PARSE_ERRORS as error:
                raise bad_input(location, error) from None
            tenants.append(ByTenant(spellings, location))
    if not tenants:
        raise InputError(f"{path}: holds no salt. Give one a line")
    return tenants


def _spellings(line: str) -> Iterator[Scope]:
    if line.lstrip().startswith("{"):
        scope = parse_scope(msgspec.json.decode(line))
        if all(scope.get(name) is None for name in SECRET_FIELDS):
            raise Malformed(f"the object has none of {', '.join(SECRET_FIELDS)}")
        yield scope
        return
    # A line of text cannot say whether its spaces count, or whether 7 is a number.
    salts: list[Value] = [line, line.strip()]
    if re.fullmatch(r"0|[1-9][0-9]{0,19}", line.strip()):
        salts.append(int(line))
    salts += (rule(line.strip().encode()) for rule in SALT_IDS.values())
    yield from (Scope((("salt", salt),)) for salt in dict.fromkeys(salts))
