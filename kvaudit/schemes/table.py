"""The rows in which an engine describes its generations, and its release numbers."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from kvaudit.core.scheme import Kind, MissingField, Scheme
from kvaudit.core.scope import ADAPTER_FIELDS, Scope, Value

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


PROCESS_ROOT = os.urandom(32)
"""Stands in for a root that each of the engine's processes draws anew."""


@dataclass(frozen=True)
class Option:
    name: str
    help: str
    default: str | None = None
    choices: tuple[str, ...] = ()
    pattern: str = ""
    """Without `choices`: a regular expression for the values that `help` describes."""
    guesses: tuple[str, ...] = ()
    """What detection tries besides the default."""
    since: Mapping[str, str] = field(default_factory=dict)
    """The first release of each choice that is younger than its generation; `*` for any value."""
    refused: Mapping[str, str] = field(default_factory=dict)
    """Values that the engine has but whose keys cannot be computed, and why."""
    essential: bool = False
    """Whether a generation that lacks the value cannot have written the same store."""
    per_process: bool = False
    """Whether it stands in for a value that a process drew at random. It is never inherited."""
    replaces: str | None = None
    """An option that cannot be set together with this one."""


@dataclass(frozen=True)
class Generation:
    name: str
    build: Callable[[Setup], BuiltIn]
    summary: str
    releases: str
    """For people to read."""
    since: str | None = None
    """The first release for which `ENGINE@RELEASE` means this generation, if there is one."""
    kind: Kind = "storage"
    line: str | None = None
    """Generations of one line, listed oldest first, may have written the same store."""
    options: tuple[Option, ...] = ()
    upgrade: str | None = None
    """The generation to move to, if it is not the last of this one's line."""
    joins: bool = False
    """Whether this one's line goes on with `upgrade` and what follows that."""
    variant: bool = False
    """Whether only some builds have it in place of the generation before it in its line.

    No release number tells the two apart, so it is taken only where a stored key shows it.
    """
    unconfirmed: str | None = None


class Caveat(NamedTuple):
    """A warning for the releases from `first` up to, but without, `before`."""

    first: str
    before: str | None
    text: str


@dataclass(frozen=True)
class Engine:
    name: str
    title: str
    newest_release: str
    generations: tuple[Generation, ...]
    caveats: tuple[Caveat, ...] = ()
    unconfirmed: tuple[str, ...] = ()
    guesses: tuple[Mapping[str, str], ...] = ()
    """The settings that detection tries, likeliest first, where not every combination occurs."""
    one_manager: bool = False
    """Whether a release's event hashes and storage keys always describe the same pages."""

    def of_kind(self, kind: Kind | None) -> list[Generation]:
        """An engine without event schemes announces its storage keys, so those serve for both."""
        return [row for row in self.generations if row.kind == kind] or list(self.generations)


class Setup(NamedTuple):
    """A generation as someone chose it."""

    engine: str
    generation: Generation
    settings: Mapping[str, str]
    """Every option that has a value, defaults included."""
    release: tuple[int, ...] | None = None
    warning: str | None = None


class BuiltIn(Scheme):
    """A scheme made from a row of an engine's table."""

    def __init__(self, setup: Setup) -> None:
        self.engine, generation, self.settings, self.release, self.warning = setup
        self.name, self.kind, self.variant = generation.name, generation.kind, generation.variant
        self.options = {
            option.name: self.settings[option.name]
            for option in generation.options
            if self.settings.get(option.name) != option.default
        }


def adapter_field(scope: Scope, name: str) -> Value | None:
    """A field that the engine hashes for every adapter, or None for the base model."""
    value = scope.get(name)
    if value is None and any(scope.get(other) is not None for other in ADAPTER_FIELDS):
        raise MissingField(name)
    return value


def string_field(scope: Scope, name: str, engine: str) -> str | None:
    value = scope.get(name)
    if value is None or isinstance(value, str):
        return value
    raise ValueError(f"{engine} takes only a string as {name}")


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise ValueError("a field of the request is not valid Unicode") from None
