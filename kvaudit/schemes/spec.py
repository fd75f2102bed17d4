"""Parses the parts of a scheme as a user writes it: a release number, and options."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import NamedTuple

from kvaudit.core.errors import InputError

_VERSION = re.compile(
    r"v?(?P<major>\d{1,6})\.(?P<minor>\d{1,6})(?:\.(?P<patch>\d{1,6}))?(?:\.?rc(?P<rc>\d{1,6}))?"
    r"(?:\.post\d+)?(?P<dev>\.dev\d*)?(?:\+[\w.-]+)?",
    re.IGNORECASE,
)


class Release(NamedTuple):
    major: int
    minor: int
    patch: int | None
    candidate: int | None
    development: bool

    @classmethod
    def parse(cls, text: str) -> Release:
        match = _VERSION.fullmatch(text)
        if match is None:
            raise ValueError(f"{text!r} is not a release number such as 0.30.0 or 1.3.0rc15")
        patch, candidate = (None if n is None else int(n) for n in match.group("patch", "rc"))
        return cls(int(match["major"]), int(match["minor"]), patch, candidate, bool(match["dev"]))

    @property
    def number(self) -> tuple[int, int, int]:
        return self.major, self.minor, self.patch or 0

    def reaches(self, first: str) -> bool:
        """Whether this is `first` or later. A release candidate counts as its release."""
        other = Release.parse(first)
        return self._order >= (*other.number, other.candidate or 0)

    def follows(self, last: str) -> bool:
        return self._order > Release.parse(last)._order

    @property
    def _order(self) -> tuple[float, ...]:
        return (*self.number, math.inf if self.candidate is None else self.candidate)


def parse_options(text: str, known: Sequence[str], label: str) -> dict[str, str]:
    """Parses `name=value,...`. Errors start with `label`."""
    valid = f"Options: {', '.join(known)}" if known else "It takes no options"
    given: dict[str, str] = {}
    for item in text.split(",") if text else ():
        name, equals, value = (part.strip() for part in item.partition("="))
        if not (equals and value):
            raise InputError(f"{label}: write each option as name=value. {valid}")
        if name not in known:
            raise InputError(f"{label}: no option {name!r}.{did_you_mean(name, known)} {valid}")
        if name in given:
            raise InputError(f"{label}: {name} is set twice")
        given[name] = value.lower()
    return given


def did_you_mean(word: str, known: Iterable[str]) -> str:
    close = get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""
