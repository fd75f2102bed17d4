"""Which releases had a generation, and what else those releases had."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from kvaudit.core.errors import InputError
from kvaudit.core.scheme import Kind, Scheme
from kvaudit.core.streams import Releases
from kvaudit.schemes.catalog import get_engine, get_scheme, newest, variant_of
from kvaudit.schemes.releases import Release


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
