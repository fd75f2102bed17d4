"""Every known engine. Finds a scheme by name or release, and knows which follow which."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from itertools import product

from kvaudit.core.errors import InputError
from kvaudit.core.records import Releases
from kvaudit.core.scheme import Kind, Scheme
from kvaudit.engines.lmcache import keys as lmcache
from kvaudit.engines.lmcache import mp_keys as lmcache_mp
from kvaudit.engines.sglang import keys as sglang
from kvaudit.engines.trtllm import keys as trtllm
from kvaudit.engines.vllm import keys as vllm
from kvaudit.schemes.table import BuiltIn, Engine, Generation, Option, Release, Setup

_TABLES = (trtllm.ENGINE, vllm.ENGINE, sglang.ENGINE, lmcache.ENGINE, lmcache_mp.ENGINE)
CATALOG = {engine.name: engine for engine in _TABLES}
ENGINES = tuple(CATALOG)

_ROWS = {row.name: (engine, row) for engine in CATALOG.values() for row in engine.generations}


def get_scheme(spec: str, *, inherit: Scheme | None = None, kind: Kind = "storage") -> Scheme:
    """The scheme `NAME[:option=value,...]` or `ENGINE@RELEASE[:option=value,...]`.

    It takes the options of `inherit` that it supports and does not set, `root` never.
    `kind` says which keys a release stands for, where the engine has both.
    """
    label, _, option_text = spec.strip().partition(":")
    engine_name, by_release, version = label.partition("@")
    release = None
    if by_release:
        engine = get_engine(engine_name)
        try:
            release = Release.parse(version)
        except ValueError as error:
            raise InputError(f"{label}: {error}") from None
        row = _generation_of(engine, release, kind, label)
    else:
        engine, row = _named(label)

    given = _parse_options(option_text, row, label)
    inherited = _inherited(inherit, row, release)
    for option in row.options:
        if option.name in given and option.replaces:
            inherited.pop(option.replaces, None)
    settings = _defaults(row) | inherited | given
    for option in row.options:
        if option.name in settings and (why := _objection(option, settings[option.name], release)):
            raise InputError(f"{label}: {why}")
        if option.name in given and option.replaces in given:
            raise InputError(f"{label}: set {option.name} or {option.replaces}, not both")

    if release is None:
        return row.build(Setup(engine.name, row, settings))
    warnings = "; ".join(_doubts(engine, row, release))
    warning = f"{label} is taken as {row.name}: {warnings}" if warnings else None
    return row.build(Setup(engine.name, row, settings, release.number, warning))


def scheme_label(spec: str) -> str:
    """A scheme with its releases, such as `vllm-0.29 (vLLM 0.29 to 0.30)`.

    A name that is unknown, or that no known release has, comes back unchanged.
    """
    name = spec.partition(":")[0]
    if name not in _ROWS:
        return spec
    engine, row = _ROWS[name]
    if not re.search(r"\d", row.releases):
        return spec
    product, releases = engine.title.partition(",")[0], row.releases.replace(", ", " to ")
    return f"{spec} ({product}{' ' if releases[0].isdigit() else ', '}{releases})"


def get_engine(name: str) -> Engine:
    if name not in CATALOG:
        hint = _did_you_mean(name, ENGINES)
        raise InputError(f"unknown engine {name!r}.{hint} Engines: {', '.join(ENGINES)}")
    return CATALOG[name]


def lineage(scheme: Scheme) -> list[Scheme]:
    """The generations that may have written the same store as `scheme`, oldest first."""
    if not isinstance(scheme, BuiltIn):
        return [scheme]
    engine, own = _ROWS[scheme.name]
    members = (
        scheme if row is own else _relative(scheme, engine, row) for row in _line(engine, own)
    )
    return [member for member in members if member is not None]


def newest(scheme: Scheme) -> Scheme:
    """The scheme that a cache written under `scheme` moves to unless another is named."""
    if not isinstance(scheme, BuiltIn):
        return scheme
    engine, row = _ROWS[scheme.name]
    usual = [each for each in _line(engine, row) if each is row or not each.variant]
    return get_scheme(row.upgrade or usual[-1].name, inherit=scheme)


def variant_of(scheme: Scheme) -> Scheme | None:
    """The generation that some builds have in place of `scheme`, under the same release numbers."""
    line = lineage(scheme)
    return next((after for after in line[line.index(scheme) + 1 :][:1] if after.variant), None)


def candidates(engine: str, kind: Kind | None = None) -> list[Scheme]:
    """What detection tries. Of two that can give the same keys, the likelier comes first."""
    table = get_engine(engine)
    rows = sorted(table.of_kind(kind), key=lambda row: not row.variant)[::-1]
    if table.guesses:
        tries = [(row, guess) for guess in table.guesses for row in rows if _takes(row, guess)]
    else:
        tries = [(row, guess) for row in rows for guess in _combinations(row)]
    found = (row.build(Setup(engine, row, _defaults(row) | dict(guess))) for row, guess in tries)
    return [scheme for scheme in found if not scheme.unstable]


def _named(name: str) -> tuple[Engine, Generation]:
    if name in _ROWS:
        return _ROWS[name]
    engine, _, version = name.rpartition("-")
    if name in CATALOG:
        hint = f" Name a release too, such as {name}@{CATALOG[name].newest_release}."
    elif engine in CATALOG and re.match(r"v?\d+\.\d", version):
        hint = f" Did you mean the release {engine}@{version}?"
    else:
        hint = _did_you_mean(name, _ROWS)
    raise InputError(f"unknown scheme {name!r}.{hint} `kvaudit schemes` lists them all")


def _did_you_mean(word: str, known: Iterable[str]) -> str:
    close = get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def _generation_of(engine: Engine, release: Release, kind: Kind, label: str) -> Generation:
    shipped = {row.since: row for row in engine.of_kind(kind) if row.since}
    reached = [row for since, row in shipped.items() if release.reaches(since)]
    if not reached:
        oldest = next(iter(shipped))
        raise InputError(f"{label}: {engine.title}'s {kind} keys are known from {oldest} on")
    return reached[-1]


def _doubts(engine: Engine, row: Generation, release: Release) -> Iterable[str]:
    if release.follows(engine.newest_release):
        yield f"the newest known release is {engine.newest_release}, and keys may have changed"
    elif release.development:
        yield "a development build may have the keys of the release before or after it"
    if release.patch is None:
        for later in _line(engine, row):
            if later.since and not release.reaches(later.since):
                if Release.parse(later.since).number[:2] == release.number[:2]:
                    yield f"keys changed in {later.since}, so give the full release number"
                break
    for caveat in engine.caveats:
        if release.reaches(caveat.first) and not (caveat.before and release.reaches(caveat.before)):
            yield caveat.text


def _parse_options(text: str, row: Generation, label: str) -> dict[str, str]:
    known = [option.name for option in row.options]
    given: dict[str, str] = {}
    for item in text.split(",") if text else ():
        name, equals, value = (part.strip() for part in item.partition("="))
        valid = f"Options: {', '.join(known)}" if known else "It takes no options"
        if not (equals and value):
            raise InputError(f"{label}: write each option as name=value. {valid}")
        if name not in known:
            raise InputError(f"{label}: no option {name!r}.{_did_you_mean(name, known)} {valid}")
        if name in given:
            raise InputError(f"{label}: {name} is set twice")
        given[name] = value.lower()
    return given


def _objection(option: Option, value: str, release: Release | None = None) -> str | None:
    """Why the option cannot have this value, if it cannot."""
    if value in option.refused:
        return option.refused[value]
    if option.choices and value not in option.choices:
        hint = _did_you_mean(value, option.choices)
        return f"{option.name} must be one of {', '.join(option.choices)}.{hint}"
    if option.pattern and not re.fullmatch(option.pattern, value):
        return f"{option.name} must be {option.help}"
    since = option.since.get(value, option.since.get("*"))
    if release and since and value != option.default and not release.reaches(since):
        return f"{option.name}={value} came with release {since}"
    return None


def _defaults(row: Generation) -> dict[str, str]:
    return {option.name: option.default for option in row.options if option.default is not None}


def _takes(row: Generation, settings: Mapping[str, str]) -> bool:
    options = {option.name: option for option in row.options}
    return all(name in options and not _objection(options[name], v) for name, v in settings.items())


def _combinations(row: Generation) -> Iterable[Mapping[str, str]]:
    for values in product(*map(_guesses, row.options)):
        yield {o.name: v for o, v in zip(row.options, values, strict=True) if v is not None}


def _guesses(option: Option) -> list[str | None]:
    values = dict.fromkeys((option.default, *option.choices, *option.guesses))
    return [value for value in values if value not in option.refused]


def _inherited(source: Scheme | None, row: Generation, release: Release | None) -> dict[str, str]:
    settings: Mapping[str, str] = source.settings if isinstance(source, BuiltIn) else {}
    return {
        option.name: settings[option.name]
        for option in row.options
        if option.name in settings
        and not option.per_process
        and not _objection(option, settings[option.name], release)
    }


def _line(engine: Engine, row: Generation) -> list[Generation]:
    rows = [other for other in engine.generations if other.line == row.line] if row.line else [row]
    if row.joins and row.upgrade:
        upgrade = _ROWS[row.upgrade][1]
        onward = _line(engine, upgrade)
        rows += onward[onward.index(upgrade) :]
    return rows


def _relative(scheme: BuiltIn, engine: Engine, row: Generation) -> Scheme | None:
    """Another generation as it would run with the settings of `scheme`, if it could."""
    settings = _defaults(row) | _inherited(scheme, row, None)
    for option in _ROWS[scheme.name][1].options:
        ours, theirs = scheme.settings.get(option.name), settings.get(option.name, option.default)
        if option.essential and ours != theirs:
            return None
    relative = row.build(Setup(engine.name, row, settings))
    if relative.unstable:
        drawn = {option.name for option in row.options if option.per_process}
        pinned = {name: value for name, value in scheme.settings.items() if name in drawn}
        relative = row.build(Setup(engine.name, row, settings | pinned))
    return None if relative.unstable else relative


def generations_in(engine: str, kind: Kind, releases: Releases) -> list[str]:
    """The names of the generations that some of the releases may have had, oldest first."""
    rows = get_engine(engine).of_kind(kind)
    return [row.name for row in rows if _overlap(_span(engine, row.name), releases)]


def only_generation(engine: str, kind: Kind, releases: Releases) -> Scheme | None:
    """The generation that all of the releases had, if there is one."""
    dated = [name for name in generations_in(engine, kind, releases) if _span(engine, name).first]
    return get_scheme(dated[0]) if len(dated) == 1 else None


def storage_beside(events: Scheme, releases: Releases) -> list[Scheme]:
    """The schemes that name pages in those of the releases that announce them under `events`."""
    engine = get_engine(events.engine)
    if events.kind != "event" or not engine.one_manager:
        return []
    if events.release:
        release = ".".join(map(str, events.release))
        return [get_scheme(f"{engine.name}@{release}", inherit=events)]
    found = [
        get_scheme(row.name, inherit=events)
        for row in engine.of_kind("storage")
        if _overlap(_span(engine.name, row.name), _span(engine.name, events.name), releases)
    ]
    # Generations after the default upgrade change only names, and would repeat its findings.
    last = next((n for n, scheme in enumerate(found) if newest(scheme) == scheme), len(found))
    return found[: last + 1]


def also_announced(scheme: Scheme) -> list[Scheme]:
    """The other hashes that a release's events may hold, by a setting or in some builds."""
    if scheme.kind == "storage":
        return list(filter(None, [variant_of(scheme)]))
    rows = get_engine(scheme.engine).generations
    optional = (row for row in rows if row.kind == "event" and row.since is None)
    schemes = [get_scheme(row.name, inherit=scheme) for row in optional]
    return sorted(schemes, key=lambda each: not each.variant)[::-1]


def with_lookahead(schemes: Iterable[Scheme], tokens: int) -> list[Scheme]:
    """Those of the schemes that take the option, with it set."""
    found = []
    for scheme in schemes if tokens else ():
        with suppress(InputError):
            found.append(get_scheme(f"{scheme.name}:lookahead={tokens}", inherit=scheme))
    return found


def _span(engine: str, name: str) -> Releases:
    """Open at both ends for a generation that no release has by default."""
    rows = get_engine(engine).generations
    (row,) = (each for each in rows if each.name == name)
    if row.since is None:
        return Releases()
    later = (each.since for each in rows[rows.index(row) + 1 :] if each.kind == row.kind)
    return Releases(row.since, next(filter(None, later), None))


def _overlap(*spans: Releases) -> bool:
    firsts = _given(span.first for span in spans)
    ends = _given(span.before for span in spans)
    return not any(Release.parse(first).reaches(end) for first in firsts for end in ends)


def _given(releases: Iterable[str | None]) -> list[str]:
    return list(filter(None, releases))
