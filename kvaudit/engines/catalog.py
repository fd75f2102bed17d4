"""The list of engines, and the lookup of their schemes and other parts.

`--help` reads this module, so an engine is imported only when it is asked for.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from kvaudit.core.errors import InputError
from kvaudit.schemes.spec import did_you_mean

if TYPE_CHECKING:
    from kvaudit.core.records import Releases
    from kvaudit.core.scheme import Kind, Scheme
    from kvaudit.engines.row import Engine
    from kvaudit.evidence.events.reader import ReaderType
    from kvaudit.evidence.requests.engine_logs import LogReader
    from kvaudit.evidence.requests.text.protocol import Rules
    from kvaudit.stores.layout import Layout

ENGINES = {
    "trtllm": "kvaudit.engines.trtllm.engine:ENGINE",
    "vllm": "kvaudit.engines.vllm.engine:ENGINE",
    "sglang": "kvaudit.engines.sglang.engine:ENGINE",
    "lmcache": "kvaudit.engines.lmcache.engine:ENGINE",
    "lmcache-mp": "kvaudit.engines.lmcache.engine:MP_ENGINE",
    "dynamo": "kvaudit.engines.dynamo.engine:ENGINE",
}
"""Each engine's name, and where its row is."""


def get_engine(name: str) -> Engine:
    if name not in ENGINES:
        hint = did_you_mean(name, ENGINES)
        raise InputError(f"unknown engine {name!r}.{hint} Engines: {', '.join(ENGINES)}")
    engine: Engine = resolve_name(ENGINES[name])
    return engine


def all_engines() -> list[Engine]:
    """Likeliest first."""
    return sorted(map(get_engine, ENGINES), key=lambda engine: engine.tried_last)


def layouts() -> list[Layout]:
    return [layout for engine in all_engines() for layout in engine.layouts]


def remote_layouts() -> list[Layout]:
    return [layout for engine in all_engines() for layout in engine.remote_layouts]


def listed_layouts() -> list[Layout]:
    """A listing may be of a folder or of a server."""
    return list(dict.fromkeys([*layouts(), *remote_layouts()]))


def event_readers() -> list[ReaderType]:
    return [reader for engine in all_engines() for reader in engine.event_readers]


def log_readers() -> list[type[LogReader]]:
    return [engine.log_reader for engine in all_engines() if engine.log_reader]


def salt_ids() -> list[Callable[[bytes], int]]:
    return [rule for engine in all_engines() for rule in engine.salt_ids]


def chat_rules(*specs: str | None) -> tuple[Rules, ...]:
    """The ways in which a server may have rendered request bodies, given the schemes that ran."""
    renderers = (engine.chat_rules for engine in all_engines() if engine.chat_rules)
    return tuple(rules for since in renderers for rules in since(*specs))


def get_scheme(spec: str, *, inherit: Scheme | None = None, kind: Kind = "storage") -> Scheme:
    """The scheme `NAME[:option=value,...]` or `ENGINE@RELEASE[:option=value,...]`.

    Options that `spec` does not set are taken from `inherit` where they apply, except `root`.
    `kind` says whether a release stands for its storage keys or for its event hashes.
    """
    spec = spec.strip()
    name, by_release, _ = spec.partition(":")[0].partition("@")
    engine = get_engine(name) if by_release else _engine_with(name)
    if engine is None:
        raise InputError(f"unknown scheme {name!r}.{_hint(name)} `kvaudit schemes` lists them all")
    return engine.parse(spec, inherit, kind)


def get_cache_scheme(spec: str, *, inherit: Scheme | None = None, kind: Kind = "storage") -> Scheme:
    """As `get_scheme`, for the commands on a cache. They have no use for a router's hash."""
    scheme = get_scheme(spec, inherit=inherit, kind=kind)
    if scheme.kind == "router":
        raise InputError(
            f"{scheme.name} is a router's hash. It names no stored page, so only `hash` and "
            "`check` take it. Give the scheme of the workers' engine"
        )
    return scheme


def scheme_label(spec: str) -> str:
    """A scheme with its releases, such as `vllm-0.29 (vLLM 0.29 to 0.30)`.

    A name that is unknown, or that no known release has, comes back unchanged.
    """
    name = spec.partition(":")[0]
    engine = _engine_with(name)
    if engine is None or not re.search(r"\d", releases := engine.generation(name).releases):
        return spec
    product, separator = engine.title.partition(",")[0], " " if releases[0].isdigit() else ", "
    return f"{spec} ({product}{separator}{releases.replace(', ', ' to ')})"


def _engine_with(generation: str) -> Engine | None:
    # Most generations start with their engine's name, and then only that engine is imported.
    engines = map(get_engine, sorted(ENGINES, key=lambda name: not generation.startswith(name)))
    return next((e for e in engines if any(row.name == generation for row in e.generations)), None)


def _hint(unknown: str) -> str:
    if unknown in ENGINES:
        return f" Name a release too, such as {unknown}@{get_engine(unknown).newest_release}."
    engine, _, version = unknown.rpartition("-")
    if engine in ENGINES and re.match(r"v?\d+\.\d", version):
        return f" Did you mean the release {engine}@{version}?"
    return did_you_mean(unknown, (row.name for each in all_engines() for row in each.generations))


def lineage(scheme: Scheme) -> list[Scheme]:
    """The generations that may have written the same store as `scheme`, oldest first."""
    return get_engine(scheme.engine).lineage(scheme) if scheme.engine in ENGINES else [scheme]


def newest(scheme: Scheme) -> Scheme:
    """The default for `--to`, for a cache written under `scheme`."""
    return get_engine(scheme.engine).newest(scheme) if scheme.engine in ENGINES else scheme


def variant_of(scheme: Scheme) -> Scheme | None:
    """The generation that some builds have in place of `scheme`, under the same release numbers."""
    line = lineage(scheme)
    return next((after for after in line[line.index(scheme) + 1 :][:1] if after.variant), None)


def candidates(engine: str, kind: Kind | None = None) -> list[Scheme]:
    """What detection tries. Of two that can give the same keys, the likelier comes first."""
    return get_engine(engine).candidates(kind)


def with_lookahead(schemes: Iterable[Scheme], tokens: int) -> list[Scheme]:
    """The schemes that have the option `lookahead`, with it set to `tokens`."""
    found = []
    for scheme in schemes if tokens else ():
        with suppress(InputError):
            found.append(get_scheme(f"{scheme.name}:lookahead={tokens}", inherit=scheme))
    return found


def generations_in(engine: str, kind: Kind, releases: Releases) -> list[str]:
    """The names of the generations that some of the releases may have had, oldest first."""
    return get_engine(engine).generations_in(kind, releases)


def only_generation(engine: str, kind: Kind, releases: Releases) -> Scheme | None:
    """The generation that all of the releases had, if there is one."""
    row = get_engine(engine)
    dated = [name for name in row.generations_in(kind, releases) if row.span(name).first]
    return get_scheme(dated[0]) if len(dated) == 1 else None


def storage_beside(events: Scheme, releases: Releases) -> list[Scheme]:
    """The storage schemes of those `releases` whose event hashes are those of `events`."""
    engine = get_engine(events.engine)
    if events.kind != "event" or not engine.one_manager:
        return []
    if events.release:
        release = ".".join(map(str, events.release))
        return [get_scheme(f"{engine.name}@{release}", inherit=events)]
    names = engine.generations_in("storage", engine.span(events.name), releases)
    found = [get_scheme(name, inherit=events) for name in names]
    # Generations after the default upgrade change only names, and would repeat its findings.
    last = next((n for n, scheme in enumerate(found) if newest(scheme) == scheme), len(found))
    return found[: last + 1]


def also_announced(scheme: Scheme) -> list[Scheme]:
    """The other hashes that a release's events may hold, under some setting or in some builds."""
    if scheme.kind == "storage":
        return list(filter(None, [variant_of(scheme)]))
    rows = get_engine(scheme.engine).generations
    optional = (row for row in rows if row.kind == "event" and row.since is None)
    schemes = [get_scheme(row.name, inherit=scheme) for row in optional]
    return sorted(schemes, key=lambda each: not each.variant)[::-1]


def generations_in_front(engine: str | None, oldest: str | None = None) -> list[Scheme]:
    """The generations of the prefix cache in front of `engine`'s store, from `oldest` on.

    Without `engine`, any store counts. That checks `--engine` before the target is open.
    """
    engines = [get_engine(engine)] if engine else all_engines()
    fronts = dict.fromkeys(each.in_front for each in engines if each.in_front)
    label = (oldest or "").partition(":")[0].strip()
    every: list[Scheme] = []
    for name, options, _ in fronts:
        front = get_engine(name)
        line = [front.parse(f"{row.name}:{options}") for row in front.generations if row.since]
        unreleased = {row.name for row in front.generations if not row.since}
        if label.startswith(name) and label not in unreleased:
            try:
                return line[line.index(get_scheme(f"{label}:{options}")) :]
            except InputError as error:
                raise InputError(f"--engine: {error}") from None
        every += line
    if oldest is None or not fronts:
        return every
    wanted = (f"{get_engine(name).title}, such as {name}@{example}" for name, _, example in fronts)
    raise InputError(f"--engine takes a release of {', or of '.join(wanted)}, or none")
