"""Opens a target and its event files."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from kvaudit.audit.trials import Trial
from kvaudit.core.columns import NONE
from kvaudit.core.errors import InputError
from kvaudit.core.records import EventStream
from kvaudit.core.scope import FIELDS, Scope
from kvaudit.engines.catalog import (
    candidates,
    event_readers,
    generations_in,
    get_engine,
    get_scheme,
    layouts,
)
from kvaudit.evidence.events.reader import is_event_file, read_events
from kvaudit.files.text import TextInput
from kvaudit.pipeline.options import Options, paths
from kvaudit.schemes.views import SHORT
from kvaudit.stores.backend import FolderBackend
from kvaudit.stores.events import event_target
from kvaudit.stores.listing import read_listing
from kvaudit.stores.snapshot import is_snapshot
from kvaudit.stores.snapshot.target import read_snapshot
from kvaudit.stores.store import read_store
from kvaudit.stores.target import Target


def open_folder(path: Path, only: str | None = None) -> Target:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if is_snapshot(path):
        if only:
            raise InputError(f"--only selects by file name, and {path} is a snapshot")
        return read_snapshot(path)
    backend = FolderBackend(path)
    return replace(read_store(path, backend, layouts(), only), nested=backend.nested)


def readings(path: Path, options: Options) -> Iterator[Target]:
    """The target, likeliest first. There are several only if two engines spell events like it."""
    if path.is_dir() or not (path.exists() or str(path) == "-"):
        yield open_folder(path, options.only)
        return
    text = TextInput(path)
    if not is_event_file(text, event_readers()):
        yield read_listing(text, layouts(), options.only)
        return
    if options.only:
        raise InputError(f"--only selects by file name, and {path} is an event stream")
    named = _named_engine(options)
    stream = read_events(text, event_readers(), engine=named, adapter_paths=options.adapter_paths)
    likeliest, *others = stream.senders
    yield event_target(path, stream, get_engine(likeliest))
    for engine in others if named is None else ():
        stream = read_events(
            text, event_readers(), engine=engine, adapter_paths=options.adapter_paths
        )
        yield event_target(path, stream, get_engine(engine))


def streams_for(target: Target, options: Options) -> list[EventStream]:
    """The target's own stream, if it is one, and then those of `--events`."""
    own = [target.stream] if target.stream is not None else []
    engine = next(iter(target.hints.engines), None)
    files = (file for file in dict.fromkeys(paths(options.events)) if file != target.path)
    read = (
        read_events(f, event_readers(), engine=engine, adapter_paths=options.adapter_paths)
        for f in files
    )
    return own + [_seen_from(target, stream) for stream in read]


def _named_engine(options: Options) -> str | None:
    spec = options.from_scheme or options.to_scheme
    try:
        return get_scheme(spec).engine if spec else None
    except InputError:
        return None  # it is reported with its flag when the schemes are chosen


def _seen_from(target: Target, stream: EventStream) -> EventStream:
    """vLLM's events are evidence for LMCache's store too, but they know nothing of its tags."""
    records = stream.records
    hidden = set[str]()
    if not stream.senders.keys() & set(target.hints.engines):
        hidden = set().union(*map(_fields, target.hints.engines)) - _fields(
            next(iter(stream.senders))
        )
    scopes = [Scope(scope.fields, scope.unknown | hidden) for scope in records.scopes]
    keys = records.keys[:, -SHORT:] if target.hints.short_keys else records.keys
    restated = stream.restated
    if target.hints.key_kind == "storage" and _stores_twins_apart(stream):
        restated = np.full_like(restated, NONE)
    return replace(stream, records=replace(records, scopes=scopes, keys=keys), restated=restated)


def _stores_twins_apart(stream: EventStream) -> bool:
    """Whether two blocks with one event hash have two storage keys, in any release that sent it."""
    engine, releases = next(iter(stream.senders.items()))
    if not get_engine(engine).one_manager:
        return False
    trials = [Trial(get_scheme(name), 1) for name in generations_in(engine, "storage", releases)]
    scopes = [Scope(((field, "a"),)) for field in _fields(engine)]
    return not any(trial.meet(Scope(), scope) for trial in trials for scope in scopes)


def _fields(engine: str) -> set[str]:
    declared = candidates(engine)[0].fields.split(",")
    return {field.partition(":")[0] for field in declared}.intersection(FIELDS)
