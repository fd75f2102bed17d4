"""Reads the evidence and hashes it into the facts that the rule needs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice, tee
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from kvaudit.audit.blocks import Blocks, BlocksBuilder
from kvaudit.audit.dropped_fields import (
    DropFinder,
    Dropped,
    Parts,
    StoredKeys,
    Stripped,
    hash_stripped,
)
from kvaudit.audit.hashing import Hashed, Hasher
from kvaudit.audit.keys import Contents
from kvaudit.audit.observed import Observed, match_keys, observe, with_logged_paths
from kvaudit.audit.recorded import add_records
from kvaudit.audit.statuses import Facts, Stream, check_index
from kvaudit.core.columns import Ids
from kvaudit.core.errors import InputError
from kvaudit.core.numbering import Numbering
from kvaudit.core.progress import Stage, tracked
from kvaudit.core.records import Records
from kvaudit.core.request import Location, Request
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Scope
from kvaudit.evidence.requests import Batch, KeyOrder, RequestLog, Tally, Tokenizer, require_matches
from kvaudit.evidence.requests.text.protocol import rules_since
from kvaudit.pipeline.open import streams_for
from kvaudit.pipeline.options import Options, paths
from kvaudit.pipeline.workers import Workers
from kvaudit.stores.target import Target


class Logs:
    """Opened once for a command, since a pipe can be."""

    def __init__(self, options: Options) -> None:
        rules = rules_since(options.from_scheme, options.engine)
        self.tokenizer = Tokenizer.of(options.tokenizer, options.chat_template, rules)
        self.requests, self.prompts = (
            RequestLog(
                paths(given),
                adapter_paths=options.adapter_paths,
                fields=options.fields,
                skip_bad_lines=options.skip_bad_lines,
                tokenizer=self.tokenizer,
            )
            for given in (options.requests, options.prompts)
        )


_CHAINS_A_BATCH = 256


class Prompt(NamedTuple):
    """A request to invalidate."""

    location: Location | None
    rows: Ids


class Evidence:
    def __init__(self, target: Target, options: Options, logs: Logs, workers: Workers) -> None:
        self._target, self._logs, self._workers = target, logs, workers
        self._adapter_paths = options.adapter_paths
        # An operator who names the connector has said what it sends.
        self._never_sent = (
            () if "connector" in (options.from_scheme or "") else target.hints.never_spelled
        )
        self.tokenizer, self.has_prompt_files = logs.tokenizer, bool(paths(options.prompts))
        self.streams = streams_for(target, options)
        self.records: list[Records] = [stream.records for stream in self.streams]
        self.records += [] if target.index is None else [target.index]

        # These are known once `facts` or `read_through` has run.
        self.tally, self.prompt_tally = Tally(), Tally()
        self.logged: dict[Scope, Location | None] = {}
        """Each scope in the logs, and where it first is."""
        self.observed: list[Observed] = []
        """One for each of `records`."""
        self.prompts: list[Prompt] = []
        self.rows_of_prompts_alone = slice(0)
        """The blocks that the prompts added to those of the logs."""
        self.contents: Contents
        """What numbered the blocks' tokens in `facts`."""

    @property
    def requests(self) -> int:
        return self.tally.requests

    @property
    def has_history(self) -> bool:
        """Whether more was read than an index, which holds only what was not evicted."""
        return self.requests > 0 or any(len(stream.records) for stream in self.streams)

    @cached_property
    def key_order(self) -> KeyOrder:
        return self._logs.requests.key_order(self.tally)

    def sample(self, count: int, *, logs_only: bool = False) -> list[Request]:
        sample = self._logs.requests.sample(count) + self._logs.prompts.sample(count)
        for records in () if logs_only else self.records:
            sample += map(records.request, islice(records.paths(records.whole), count))
        return sample

    def again(self) -> Iterator[Request]:
        """Every request and recorded chain, since the facts keep no token."""
        yield from self._logs.requests.requests()
        for records in self.records:
            yield from map(records.request, records.paths(records.whole))

    def read_through(self) -> None:
        """For when there is nothing to hash with. A broken log is an error all the same."""
        self.tally, self.prompt_tally = Tally(), Tally()
        for request in self._logs.requests.requests(self.tally):
            self.logged.setdefault(request.scope, request.location)
        for _ in self._logs.prompts.parsed(self.prompt_tally):
            pass
        self._observe()

    def facts(
        self,
        hasher: Hasher,
        keys: Numbering,
        key: Ids,
        own: Sequence[Scheme],
        stated: Sequence[Scheme] = (),
    ) -> Facts:
        """`own` may have written an index. `stated` are the generations from `--from` on."""
        held = len(keys)
        builder, self.contents = BlocksBuilder(hasher, keys), hasher.contents
        self.tally, self.prompt_tally = Tally(), Tally()
        # A root that this process drew at random would be another in each worker.
        is_unstable = any(scheme.unstable for scheme in hasher.schemes)
        spread = map if is_unstable else self._workers.map
        for hashed, tally in spread(partial(_hash_batch, hasher), self._batches("Hashing")):
            builder.add(hashed)
            self.tally.add(tally)
        self._workers.rest()
        self.tally.require_logs()
        start = len(builder)
        self.prompts = [
            Prompt(request.location, builder.add(hasher([request])))
            for request in self._logs.prompts.requests(self.prompt_tally)
        ]
        self.rows_of_prompts_alone = slice(start, len(builder))
        logged = builder.build()
        firsts = (next(iter(places), None) for places in logged.scopes.sightings)
        self.logged = dict(zip(logged.scopes.values, firsts, strict=False))
        self._observe()

        rows = [add_records(builder, records, logged) for records in self.records]
        builder.recorded = slice(len(logged), len(builder))
        as_sent, stored = (
            builder.build(),
            StoredKeys(self._target.entries, key, held, self._never_sent),
        )
        dropped = {} if is_unstable else self._find_dropped(builder, logged, stored, stated)
        blocks = builder.build()
        streams = [replace(s, row=r) for s, r in zip(self.keyed_streams(keys), rows, strict=False)]
        index = None
        if self._target.index is not None:
            index = check_index(self.observed[-1], rows[-1], key, blocks, own, hasher.block_size)
        return Facts(
            self._target.entries, key, blocks, streams, index, dropped, as_sent if dropped else None
        )

    def _batches(self, title: str) -> Iterable[Batch]:
        log = self._logs.requests
        return tracked(log.batches(), Stage(title, "bytes", log.size), attrgetter("size"))

    def _find_dropped(
        self, builder: BlocksBuilder, logged: Blocks, stored: StoredKeys, stated: Sequence[Scheme]
    ) -> dict[Parts, Dropped]:
        """Hashes the evidence again with each field left out, if a stored key is unexplained."""
        finder, hasher, as_sent = DropFinder(builder), builder.hasher, builder.build()
        if wanted := stored.wanted(logged, list(self.logged), stated):
            ours, theirs = tee(self._batches("Looking for dropped fields"))
            results = self._workers.map(partial(_strip_batch, hasher), theirs)
            for stripped, batch in zip(results, ours, strict=True):
                if matches := finder.matches(stripped, wanted):
                    finder.claim(batch.parse().requests, matches)
            self._workers.rest()
            for number, request in enumerate(self._logs.prompts.requests()):
                if matches := finder.matches(hash_stripped(hasher, [request]), wanted):
                    prompt = self.prompts[number]
                    rows = np.append(prompt.rows, finder.claim([request], matches))
                    self.prompts[number] = prompt._replace(rows=rows)
        # An engine's events can show a salt that the store behind it never got.
        for stream in self.streams if hasher.schemes[0].behind else ():
            records = stream.records
            if wanted := stored.wanted(as_sent, records.scopes, stated):
                chains = map(records.request, records.paths(records.whole))
                while requests := list(islice(chains, _CHAINS_A_BATCH)):
                    if matches := finder.matches(hash_stripped(hasher, requests), wanted):
                        finder.claim(requests, matches)
        return finder.found

    def keyed_streams(self, keys: Numbering) -> list[Stream]:
        observed = self.observed[: len(self.streams)]
        return [Stream(each, match_keys(each.records, keys)) for each in observed]

    def _observe(self) -> None:
        require_matches(self._logs.requests.fields, [self.tally, self.prompt_tally])
        recorded = [scope for records in self.records for scope in records.scopes]
        _refuse_ambiguous_paths([*self.logged, *recorded], self._adapter_paths)
        self.observed = [
            observe(with_logged_paths(stream.records, self.logged), stream.restated)
            for stream in self.streams
        ]
        self.observed += map(observe, self.records[len(self.streams) :])


def _hash_batch(hasher: Hasher, batch: Batch) -> tuple[Hashed, Tally]:
    requests, tally = batch.parse()
    return hasher(requests), tally


def _strip_batch(hasher: Hasher, batch: Batch) -> Stripped:
    return hash_stripped(hasher, batch.parse().requests)


def _refuse_ambiguous_paths(scopes: Iterable[Scope], adapter_paths: Mapping[str, str]) -> None:
    adapters = {(scope.shown("lora_name"), scope.shown("lora_id")) for scope in scopes}
    for name in adapter_paths:
        ids = {number for each, number in adapters if each == name} - {None}
        if len(ids) > 1:
            raise InputError(
                f"--adapter-path {name}: the evidence shows this name with {len(ids)} ids, so it "
                "may have stood for several adapters. Put lora_path in the log instead"
            )
