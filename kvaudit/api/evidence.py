"""Reads the evidence and hashes it into the facts that the rule needs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import islice
from operator import attrgetter

from kvaudit.api.options import Options, paths
from kvaudit.api.streams import streams_for
from kvaudit.api.workers import Workers
from kvaudit.audit.blocks import BlocksBuilder
from kvaudit.audit.contents import Contents
from kvaudit.audit.hashing import Hashed, Hasher
from kvaudit.audit.index import check_index
from kvaudit.audit.observed import Observed, match_keys, observe, with_logged_paths
from kvaudit.audit.recorded import add_records
from kvaudit.audit.statuses import Facts, Stream
from kvaudit.core.columns import Ids
from kvaudit.core.errors import InputError
from kvaudit.core.numbering import Numbering
from kvaudit.core.progress import Stage, tracked
from kvaudit.core.records import Records
from kvaudit.core.request import Location, Request
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Scope
from kvaudit.evidence.requests import Batch, KeyOrder, RequestLog, Tally, Tokenizer, require_matches
from kvaudit.stores.target import Target


class Logs:
    """Opened once for a command, since a pipe can be."""

    def __init__(self, options: Options) -> None:
        self.tokenizer = Tokenizer.of(options.tokenizer, options.chat_template)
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


class Evidence:
    def __init__(self, target: Target, options: Options, logs: Logs, workers: Workers) -> None:
        self._target, self._logs, self._workers = target, logs, workers
        self._adapter_paths = options.adapter_paths
        self.tokenizer = logs.tokenizer
        self.streams = streams_for(target, options)
        self.records: list[Records] = [stream.records for stream in self.streams]
        self.records += [] if target.index is None else [target.index]

        # These are known once `facts` or `read_through` has run.
        self.tally, self.prompt_tally = Tally(), Tally()
        self.logged: dict[Scope, Location | None] = {}
        """Each scope in the logs, and where it first is."""
        self.observed: list[Observed] = []
        """One for each of `records`."""
        self.prompt_rows: list[Ids] = []
        """The blocks of the prompts to invalidate."""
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

    def sample(self, count: int) -> list[Request]:
        sample = self._logs.requests.sample(count) + self._logs.prompts.sample(count)
        for records in self.records:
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

    def facts(self, hasher: Hasher, keys: Numbering, key: Ids, own: Sequence[Scheme]) -> Facts:
        """`own` are the schemes under which an index may have been written."""
        builder, self.contents = BlocksBuilder(hasher, keys), hasher.contents
        self.tally, self.prompt_tally = Tally(), Tally()
        log = self._logs.requests
        batches = tracked(log.batches(), Stage("Hashing", "bytes", log.size), attrgetter("size"))
        # A root that this process drew at random would be another in each worker.
        spread = map if any(scheme.unstable for scheme in hasher.schemes) else self._workers.map
        for hashed, tally in spread(partial(_hash_batch, hasher), batches):
            builder.add(hashed)
            self.tally.add(tally)
        self._workers.rest()
        self.tally.require_logs()
        prompts = self._logs.prompts.parsed(self.prompt_tally)
        self.prompt_rows = [builder.add(hasher(requests)) for requests in prompts]
        logged = builder.build()
        firsts = (next(iter(places), None) for places in logged.scopes.sightings)
        self.logged = dict(zip(logged.scopes.values, firsts, strict=False))
        self._observe()

        rows = [add_records(builder, records, logged) for records in self.records]
        blocks = builder.build()
        index = None
        if self._target.index is not None:
            index = check_index(self.observed[-1], rows[-1], key, blocks, own, hasher.block_size)
        return Facts(self._target.entries, key, blocks, self.keyed_streams(keys), index)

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


def _refuse_ambiguous_paths(scopes: Iterable[Scope], adapter_paths: Mapping[str, str]) -> None:
    adapters = {(scope.shown("lora_name"), scope.shown("lora_id")) for scope in scopes}
    for name in adapter_paths:
        ids = {number for each, number in adapters if each == name} - {None}
        if len(ids) > 1:
            raise InputError(
                f"--adapter-path {name}: the evidence shows this name with {len(ids)} ids, so it "
                "may have stood for several adapters. Put lora_path in the log instead"
            )
