"""Stage 1: opens the target and the evidence."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from kvaudit.audit.trials import Trial
from kvaudit.core.columns import NONE
from kvaudit.core.errors import InputError
from kvaudit.core.hasher import RequestSample
from kvaudit.core.links import Sample
from kvaudit.core.records import EventStream, Records
from kvaudit.core.request import Request
from kvaudit.core.scope import FIELDS, Scope
from kvaudit.core.selection import ByTenant, Selector
from kvaudit.core.urls import is_url
from kvaudit.engines.catalog import (
    candidates,
    chat_rules,
    event_readers,
    generations_in,
    get_cache_scheme,
    get_engine,
    get_scheme,
    layouts,
    listed_layouts,
    log_readers,
    remote_layouts,
)
from kvaudit.engines.row import LostSalts
from kvaudit.evidence.events.reader import is_event_file, read_events
from kvaudit.evidence.ledger.source import LedgerEvidence
from kvaudit.evidence.requests import RequestLog, Tally, Tokenizer
from kvaudit.evidence.source import Evidence, LogEvidence
from kvaudit.files.output import check_output
from kvaudit.files.text import TextInput
from kvaudit.migration.remote.journal import open_server, unfinished_run_notices
from kvaudit.migration.unfinished import blaming_unfinished_run, in_place_run_notices
from kvaudit.pipeline.no_target import evidence_target
from kvaudit.pipeline.options import Paths, ScanOptions, paths
from kvaudit.pipeline.workers import Workers
from kvaudit.schemes.views import SHORT
from kvaudit.stores.backend import FolderBackend
from kvaudit.stores.events import event_target
from kvaudit.stores.listing import read_listing
from kvaudit.stores.remote.target import read_remote
from kvaudit.stores.snapshot import is_snapshot
from kvaudit.stores.snapshot.target import read_snapshot
from kvaudit.stores.store import read_store
from kvaudit.stores.target import Depth, Target


@dataclass(frozen=True, repr=False, eq=False)
class Inputs:
    target: Target
    log: Evidence
    prompts: Evidence
    """The requests that `invalidate` is to remove. They are evidence too."""
    streams: Sequence[EventStream]
    """The target's own events first, if it has any."""
    tokenizer: str | None

    @property
    def ledger(self) -> LedgerEvidence | None:
        return self.log if isinstance(self.log, LedgerEvidence) else None

    @property
    def records(self) -> list[Records]:
        """The blocks that each stream recorded, and then those in the target's index."""
        index = [] if self.target.index is None else [self.target.index]
        return [*(stream.records for stream in self.streams), *index]

    @property
    def lost_salts(self) -> LostSalts | None:
        """Set if no name in the target has a salt, and its engine knows why that may be."""
        hints = self.target.hints
        engines = map(get_engine, hints.engines if "salt" in hints.never_spelled else ())
        return next((engine.lost_salts for engine in engines if engine.lost_salts), None)

    def logged_samples(self, count: int) -> list[Sample]:
        return [self.log.sample(count), self.prompts.sample(count)]

    def samples(self, count: int) -> list[Sample]:
        recorded = (RequestSample(list(islice(each.chains(), count))) for each in self.records)
        return [*self.logged_samples(count), *recorded]

    def samples_of_scopes(self, length: int) -> list[Sample]:
        recorded = (RequestSample.of_each_scope(each.chains(), length) for each in self.records)
        return [self.log.sample_of_scopes(length), *recorded]

    def requests(self) -> Iterator[Request]:
        """Every logged request and recorded chain, with its tokens."""
        yield from self.log.requests()
        for records in self.records:
            yield from records.chains()


@contextmanager
def start(options: ScanOptions) -> Iterator[Workers]:
    """Starts the hashing workers. If a stage fails, an unfinished migration is reported first."""
    path = None if options.target is None or is_url(options.target) else Path(options.target)
    if options.entries is not None:
        check_output(Path(options.entries), options.inputs, path)
    with (
        blaming_unfinished_run(in_place_run_notices(path) if path else []),
        Workers(options.jobs, options.executor, options.scheduler) as workers,
    ):
        yield workers


def open_inputs(
    options: ScanOptions,
    workers: Workers,
    depth: Depth,
    prompts: Paths = (),
    selectors: Sequence[Selector] = (),
) -> Iterator[Inputs]:
    """Opens the inputs once for each engine that may have written the target, likeliest first."""
    rules = () if options.tokenizer is None else chat_rules(options.from_scheme, options.engine)
    tokenizer = Tokenizer.of(options.tokenizer, options.chat_template, rules)
    logs = [_open_log(given, options, tokenizer) for given in (options.requests, prompts)]
    logs[0], ledgers = logs[0].split_ledgers()
    log, prompt_log = (LogEvidence(each, workers) for each in logs)
    workers.expect(logs[0].size, frees_gil=logs[0].has_long_prompts())

    def with_evidence(target: Target) -> Inputs:
        name = tokenizer.name if tokenizer else None
        inputs = Inputs(target, log, prompt_log, _streams_for(target, options), name)
        if not ledgers:
            return inputs
        return replace(inputs, log=LedgerEvidence(ledgers, log, _real_scopes(inputs, selectors)))

    if options.target is None:
        yield with_evidence(evidence_target(log, ledgers, options))
        return
    if is_url(options.target):
        yield with_evidence(_open_remote(str(options.target), options, depth))
        return
    path = Path(options.target)
    before = [notice for notice in in_place_run_notices(path) if notice.is_doubt]
    for target in _possible_targets(path, options):
        target = target.with_pages_read(depth)
        after = in_place_run_notices(path, target.nested)  # a run may have begun meanwhile
        target = replace(target, notices=(*dict.fromkeys([*before, *after]), *target.notices))
        yield with_evidence(target)


def _open_remote(url: str, options: ScanOptions, depth: Depth) -> Target:
    server, folder = open_server(url, options.journal, options.rate)
    before = unfinished_run_notices(folder, url)
    target = read_remote(server, url, remote_layouts(), options.only).with_pages_read(depth)
    unfinished = before or unfinished_run_notices(folder, url)
    return replace(target, notices=(*unfinished, *target.notices))


def _real_scopes(inputs: Inputs, selectors: Sequence[Selector]) -> Iterator[Scope]:
    """Every scope that a ledger's digests may have to be matched with."""
    for log in inputs.log, inputs.prompts:
        yield from (scope for scope, _ in log.scopes(Tally()))
    for records in inputs.records:
        yield from records.scopes
    for selector in selectors:
        yield from selector.spellings if isinstance(selector, ByTenant) else ()


def _open_log(given: Paths, options: ScanOptions, tokenizer: Tokenizer | None) -> RequestLog:
    return RequestLog(
        paths(given),
        adapter_paths=options.adapter_paths,
        fields=options.fields,
        skip_bad_lines=options.skip_bad_lines,
        tokenizer=tokenizer,
        readers=log_readers(),
    )


def _possible_targets(path: Path, options: ScanOptions) -> Iterator[Target]:
    """Usually one. An event stream whose format fits several engines gives one for each."""
    if path.is_dir() or not (path.exists() or str(path) == "-"):
        yield open_folder(path, options.only)
        return
    text = TextInput(path)
    if not is_event_file(text, event_readers()):
        yield read_listing(text, listed_layouts(), options.only)
        return
    if options.only:
        raise InputError(
            f"--only filters file names, so it cannot apply to {path}, an event stream"
        )
    named = _named_engine(options)
    read = partial(read_events, text, event_readers(), adapter_paths=options.adapter_paths)
    stream = read(engine=named)
    likeliest, *others = stream.senders
    yield event_target(path, stream, get_engine(likeliest))
    for engine in others if named is None else ():
        yield event_target(path, read(engine=engine), get_engine(engine))


def open_folder(path: Path, only: str | None = None) -> Target:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if is_snapshot(path):
        if only:
            raise InputError(f"--only filters file names, so it cannot apply to {path}, a snapshot")
        return read_snapshot(path)
    backend = FolderBackend(path)
    return replace(read_store(path, backend, layouts(), only), nested=backend.nested)


def _streams_for(target: Target, options: ScanOptions) -> list[EventStream]:
    """The target's own stream, if it is one, and then those of `--events`."""
    own = [target.stream] if target.stream is not None else []
    engine = next(iter(target.hints.engines), None)
    files = (file for file in dict.fromkeys(paths(options.events)) if file != target.path)
    read = (
        read_events(file, event_readers(), engine=engine, adapter_paths=options.adapter_paths)
        for file in files
    )
    return own + [_as_evidence_for(target, stream) for stream in read]


def _named_engine(options: ScanOptions) -> str | None:
    spec = options.from_scheme or options.to_scheme
    try:
        return get_cache_scheme(spec).engine if spec else None
    except InputError:
        return None  # it is reported with its flag when the schemes are chosen


def _as_evidence_for(target: Target, stream: EventStream) -> EventStream:
    """The stream as evidence for this target. Another engine's events lack some of its fields."""
    records = stream.records
    hidden = set[str]()
    if not stream.senders.keys() & set(target.hints.engines):
        sender = next(iter(stream.senders))
        hidden = set().union(*map(_fields, target.hints.engines)) - _fields(sender)
    scopes = [Scope(scope.fields, scope.unknown | hidden) for scope in records.scopes]
    keys = records.keys[:, -SHORT:] if target.hints.short_keys else records.keys
    restated = stream.restated
    if target.hints.key_kind == "storage" and _storage_keys_separate_scopes(stream):
        restated = np.full_like(restated, NONE)
    return replace(stream, records=replace(records, scopes=scopes, keys=keys), restated=restated)


def _storage_keys_separate_scopes(stream: EventStream) -> bool:
    """Whether every field changes the storage key, in each release that may have sent this."""
    engine, releases = next(iter(stream.senders.items()))
    if not get_engine(engine).one_manager:
        return False
    trials = [Trial(get_scheme(name), 1) for name in generations_in(engine, "storage", releases)]
    scopes = [Scope(((field, "a"),)) for field in _fields(engine)]
    return not any(trial.share_a_key(Scope(), scope) for trial in trials for scope in scopes)


def _fields(engine: str) -> set[str]:
    declared = candidates(engine)[0].fields.split(",")
    return {field.partition(":")[0] for field in declared}.intersection(FIELDS)
