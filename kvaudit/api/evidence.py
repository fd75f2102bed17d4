"""Reads the evidence and hashes it into the facts that the rule needs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from kvaudit.api.options import Options, paths
from kvaudit.audit.blocks import BlocksBuilder
from kvaudit.audit.hashing import Hasher
from kvaudit.audit.index import check_index
from kvaudit.audit.keys import Numbering
from kvaudit.audit.observed import Observed, observe
from kvaudit.audit.recorded import add_records
from kvaudit.audit.statuses import Facts
from kvaudit.core.columns import Ids
from kvaudit.core.errors import InputError
from kvaudit.core.request import Request
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Scope
from kvaudit.evidence.requests import RequestLog
from kvaudit.stores.target import Target


class Evidence:
    def __init__(self, target: Target, options: Options) -> None:
        self._target = target
        self._adapter_paths = options.adapter_paths
        self._log = RequestLog(paths(options.requests), adapter_paths=options.adapter_paths)
        self._index = None if target.index is None else observe(target.index)
        self.block_size: int | None = None
        self.requests = 0

    @property
    def has_history(self) -> bool:
        """Whether more was read than an index, which holds only what was not evicted."""
        return self.requests > 0

    @property
    def observed(self) -> list[Observed]:
        return [self._index] if self._index else []

    def sample(self, count: int) -> list[Request]:
        sample = self._log.sample(count)
        for observed in self.observed:
            records = observed.records
            sample += map(records.request, islice(records.paths(observed.whole), count))
        return sample

    def read_through(self) -> Iterator[Request]:
        """The logged requests, for when there is nothing to hash them with."""
        for request in self._log.requests():
            self.requests += 1
            yield request

    def facts(self, hasher: Hasher, keys: Numbering, key: Ids, own: Sequence[Scheme]) -> Facts:
        """`own` are the schemes under which an index may have been written."""
        builder = BlocksBuilder(hasher, keys)
        for batch in self._log.batches():
            hashed = hasher(batch.requests())
            self.requests += len(hashed.scope)
            builder.add(hashed)
        index = None
        if self._index is not None:
            row = add_records(builder, self._index, builder.build())
            index = check_index(self._index, row, key, builder.build(), own, hasher.block_size)
        blocks = builder.build()
        _refuse_ambiguous_paths(blocks.scopes.values, self._adapter_paths)
        return Facts(self._target.entries, key, blocks, index=index)


def _refuse_ambiguous_paths(scopes: Sequence[Scope], adapter_paths: Mapping[str, str]) -> None:
    for name in adapter_paths:
        ids = {s.shown("lora_id") for s in scopes if s.shown("lora_name") == name} - {None}
        if len(ids) > 1:
            raise InputError(
                f"--adapter-path {name}: the evidence shows this name with {len(ids)} ids, so it "
                "may have stood for several adapters. Put lora_path in the log instead"
            )
