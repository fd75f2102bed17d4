"""Engine version numbers, as far as they decide which keys a build makes."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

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
        """Whether it has what `first` brought. A release's candidates already have its changes."""
        other = Release.parse(first)
        return self._order >= (*other.number, other.candidate or 0)

    def follows(self, last: str) -> bool:
        return self._order > Release.parse(last)._order

    @property
    def _order(self) -> tuple[float, ...]:
        return (*self.number, math.inf if self.candidate is None else self.candidate)
