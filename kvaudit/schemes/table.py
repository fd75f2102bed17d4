"""An engine's table of generations: how to describe one, and how to make schemes from it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from kvaudit.core.errors import InputError
from kvaudit.core.records import Releases
from kvaudit.core.scheme import Kind, MissingField, Scheme
from kvaudit.core.scope import ADAPTER_FIELDS, Scope, Value
from kvaudit.schemes.spec import Release, did_you_mean, parse_options

Settings = Mapping[str, str]
"""Option values, by name."""

PROCESS_ROOT = os.urandom(32)
"""Stands in for a root that each engine process picks at random."""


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
    """The first release of each choice that came after the generation; `*` for any value."""
    refused: Mapping[str, str] = field(default_factory=dict)
    """Values that the engine has but whose keys cannot be computed, and why."""
    essential: bool = False
    """Whether a generation that lacks the value cannot have written the same store."""
    per_process: bool = False
    """Whether it stands in for a value that a process drew at random. It is never inherited."""
    replaces: str | None = None
    """An option that cannot be set together with this one."""

    def objection(self, value: str, release: Release | None = None) -> str | None:
        """Why the option cannot have this value, if it cannot."""
        if value in self.refused:
            return self.refused[value]
        if self.choices and value not in self.choices:
            hint = did_you_mean(value, self.choices)
            return f"{self.name} must be one of {', '.join(self.choices)}.{hint}"
        if self.pattern and not re.fullmatch(self.pattern, value):
            return f"{self.name} must be {self.help}"
        since = self.since.get(value, self.since.get("*"))
        if release and since and value != self.default and not release.reaches(since):
            return f"{self.name}={value} needs release {since} or later"
        return None

    def values_to_try(self) -> list[str | None]:
        values = dict.fromkeys((self.default, *self.choices, *self.guesses))
        return [value for value in values if value not in self.refused]


@dataclass(frozen=True)
class Generation:
    """One way in which a span of an engine's releases makes keys."""

    name: str
    build: Callable[[Setup], BuiltIn]
    """The scheme's class, or a `partial` of it with this generation's own arguments."""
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
    """Whether this generation's line continues with `upgrade` and the generations after it."""
    variant: bool = False
    """Whether only some builds have it in place of the generation before it in its line.

    No release number tells the two apart, so it is taken only where a stored key shows it.
    """
    unconfirmed: str | None = None

    @property
    def defaults(self) -> dict[str, str]:
        return {each.name: each.default for each in self.options if each.default is not None}

    def scheme(self, engine: str, settings: Settings) -> BuiltIn:
        """The scheme with these settings, which are not checked."""
        return self.build(Setup(engine, self, {**self.defaults, **settings}))

    def accepts(self, settings: Settings) -> bool:
        options = {option.name: option for option in self.options}
        return all(n in options and not options[n].objection(v) for n, v in settings.items())

    def combinations(self) -> Iterator[Settings]:
        for values in product(*(option.values_to_try() for option in self.options)):
            yield {o.name: v for o, v in zip(self.options, values, strict=True) if v is not None}

    def inherited(self, source: Scheme | None, release: Release | None = None) -> dict[str, str]:
        """The settings of `source` that this generation can take over."""
        settings: Settings = source.settings if isinstance(source, BuiltIn) else {}
        return {
            option.name: settings[option.name]
            for option in self.options
            if option.name in settings
            and not option.per_process
            and not option.objection(settings[option.name], release)
        }


class Caveat(NamedTuple):
    """A warning for the releases from `first` up to, but without, `before`."""

    first: str
    before: str | None
    text: str


class Setup(NamedTuple):
    """A generation with its settings."""

    engine: str
    generation: Generation
    settings: Settings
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

    def refuse_parent(self, parent: bytes | None) -> None:
        """For the `keys` of a scheme that is not `resumable`."""
        if parent is not None:
            raise ValueError(
                f"{self.name} needs the whole prompt, and cannot continue from a parent's hash"
            )


@dataclass(frozen=True, kw_only=True)
class SchemeTable:
    name: str
    title: str
    newest_release: str
    generations: tuple[Generation, ...]
    caveats: tuple[Caveat, ...] = ()
    unconfirmed: tuple[str, ...] = ()
    guesses: tuple[Settings, ...] = ()
    """The settings that detection tries, likeliest first. By default, every combination."""
    one_manager: bool = False
    """Whether a release's event hashes and storage keys always describe the same pages."""

    def generation(self, name: str) -> Generation:
        return next(row for row in self.generations if row.name == name)

    def of_kind(self, kind: Kind | None) -> list[Generation]:
        """An engine without event schemes announces its storage keys, so those serve for both."""
        return [row for row in self.generations if row.kind == kind] or list(self.generations)

    def parse(self, spec: str, inherit: Scheme | None = None, kind: Kind = "storage") -> Scheme:
        """The scheme for a `spec` that names this engine's release, or one of its generations."""
        label, _, option_text = spec.partition(":")
        if "@" not in label:
            row = self.generation(label)
            return row.scheme(self.name, _settings(row, option_text, label, inherit, None))
        try:
            release = Release.parse(label.partition("@")[2])
        except ValueError as error:
            raise InputError(f"{label}: {error}") from None
        shipped = {row.since: row for row in self.of_kind(kind) if row.since}
        reached = [row for since, row in shipped.items() if release.reaches(since)]
        if not reached:
            oldest = next(iter(shipped))
            raise InputError(f"{label}: {self.title}'s {kind} keys are known from {oldest} on")
        row = reached[-1]
        settings = _settings(row, option_text, label, inherit, release)
        warnings = "; ".join(self._warnings(row, release))
        warning = f"{label} is taken as {row.name}: {warnings}" if warnings else None
        return row.build(Setup(self.name, row, settings, release.number, warning))

    def lineage(self, scheme: Scheme) -> list[Scheme]:
        if not isinstance(scheme, BuiltIn):
            return [scheme]
        own = self.generation(scheme.name)
        line = (scheme if row is own else self._like(scheme, row) for row in self._line(own))
        return [member for member in line if member is not None]

    def newest(self, scheme: Scheme) -> Scheme:
        if not isinstance(scheme, BuiltIn):
            return scheme
        own = self.generation(scheme.name)
        usual = [row for row in self._line(own) if row is own or not row.variant]
        return self.parse(own.upgrade or usual[-1].name, inherit=scheme)

    def candidates(self, kind: Kind | None) -> list[Scheme]:
        rows = sorted(self.of_kind(kind), key=lambda row: not row.variant)[::-1]
        if self.guesses:
            tries = [(row, guess) for guess in self.guesses for row in rows if row.accepts(guess)]
        else:
            tries = [(row, guess) for row in rows for guess in row.combinations()]
        schemes = (row.scheme(self.name, guess) for row, guess in tries)
        return [scheme for scheme in schemes if not scheme.unstable]

    def span(self, name: str) -> Releases:
        """A generation's releases. Open at both ends if no release has it by default."""
        row = self.generation(name)
        if row.since is None:
            return Releases()
        later = self.generations[self.generations.index(row) + 1 :]
        ends = (each.since for each in later if each.since and each.kind == row.kind)
        return Releases(row.since, next(ends, None))

    def generations_in(self, kind: Kind, *spans: Releases) -> list[str]:
        """The generations that a release in all of `spans` may have had, oldest first."""
        return [row.name for row in self.of_kind(kind) if _overlap(self.span(row.name), *spans)]

    def _line(self, row: Generation) -> list[Generation]:
        rows = [each for each in self.generations if each.line == row.line] if row.line else [row]
        if row.joins and row.upgrade:
            upgrade = self.generation(row.upgrade)
            onward = self._line(upgrade)
            rows += onward[onward.index(upgrade) :]
        return rows

    def _like(self, scheme: BuiltIn, row: Generation) -> Scheme | None:
        """Another generation with the settings of `scheme`, if it can run with them."""
        settings = row.defaults | row.inherited(scheme)
        for option in self.generation(scheme.name).options:
            theirs = settings.get(option.name, option.default)
            if option.essential and scheme.settings.get(option.name) != theirs:
                return None
        other = row.scheme(self.name, settings)
        if other.unstable:
            drawn = {option.name for option in row.options if option.per_process}
            pinned = {name: value for name, value in scheme.settings.items() if name in drawn}
            other = row.scheme(self.name, settings | pinned)
        return None if other.unstable else other

    def _warnings(self, row: Generation, release: Release) -> Iterator[str]:
        if release.follows(self.newest_release):
            yield f"the newest known release is {self.newest_release}, and keys may have changed"
        elif release.development:
            yield "a development build may have the keys of the release before or after it"
        starts = (each.since for each in self._line(row) if each.since)
        later = next((since for since in starts if not release.reaches(since)), None)
        if later and release.patch is None and Release.parse(later)[:2] == release[:2]:
            yield f"keys changed in {later}, so give the full release number"
        for first, before, text in self.caveats:
            if release.reaches(first) and not (before and release.reaches(before)):
                yield text


def _settings(
    row: Generation, text: str, label: str, inherit: Scheme | None, release: Release | None
) -> Settings:
    given = parse_options(text, [option.name for option in row.options], label)
    inherited = row.inherited(inherit, release)
    for option in row.options:
        if option.name in given and option.replaces:
            inherited.pop(option.replaces, None)
    settings = row.defaults | inherited | given
    for option in row.options:
        if option.name in settings and (why := option.objection(settings[option.name], release)):
            raise InputError(f"{label}: {why}")
        if option.name in given and option.replaces in given:
            raise InputError(f"{label}: set {option.name} or {option.replaces}, not both")
    return settings


def _overlap(*spans: Releases) -> bool:
    firsts = [Release.parse(span.first) for span in spans if span.first]
    return not any(first.reaches(end) for first in firsts for _, end in spans if end)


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
