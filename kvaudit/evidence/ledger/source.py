"""Ledgers as evidence, together with any request logs beside them.

A ledger's scopes have digests for secrets. Each digest whose value is known is replaced by that
value: an adapter's name, or with the key, a salt from a log, from events or from `--salt-file`. So
equal secrets are equal everywhere, and the audit treats the remaining digests as the secrets.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from kvaudit.core.columns import Ids, Words
from kvaudit.core.errors import InputError
from kvaudit.core.hasher import Contents, Hasher, RequestSample
from kvaudit.core.links import Links, Refusal, Refusals, Sample, SampledKeys
from kvaudit.core.progress import Stage, tracked
from kvaudit.core.request import Location, Request, Serving
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Scope
from kvaudit.evidence.ledger.file import LedgerFile, Line
from kvaudit.evidence.ledger.key import KEY_VARIABLE, Key, key_paths, with_secrets
from kvaudit.evidence.ledger.lines import CONTENT_BYTES, Record
from kvaudit.evidence.requests.log import sample_evenly
from kvaudit.evidence.requests.record import NoTokens, parse_record
from kvaudit.evidence.requests.tally import FileTally, Tally
from kvaudit.evidence.requests.text.key_order import KeyOrder
from kvaudit.evidence.source import Evidence
from kvaudit.files.errors import PARSE_ERRORS, bad_input
from kvaudit.schemes.views import in_full

_SAMPLED = 256
_NO_TOKENS = np.empty(0, np.uint32)

_Read = tuple[Line, Record]


class LedgerEvidence:
    """`known` are the scopes of all other evidence and of the selectors, with real secrets."""

    def __init__(self, files: Sequence[LedgerFile], log: Evidence, known: Iterable[Scope]) -> None:
        self.files, self._log = files, log
        first = self.files[0]
        for file in self.files:
            if file.header.key_id != first.header.key_id:
                raise InputError(
                    f"{first.text.label} and {file.text.label} are ledgers with different keys, so "
                    f"their tenants cannot be compared. Give all writers one key in {KEY_VARIABLE}"
                )
        self._sampled = sample_evenly(chain(*(file.survey() for file in files)), _SAMPLED)
        others = set(known)
        has_plain = others or any(file.header.tokens for file in self.files)
        has_digests = any(file.unconfirmed or not file.header.tokens for file in self.files)
        self._key = self._find_key() if has_plain and has_digests else None
        plain = {digest: value for file in self.files for digest, value in file.plain.items()}
        if key := self._key:
            for scope in others:
                with_secrets(scope, lambda value: plain.setdefault(key.value(value), value))
        self._resolved = {
            scope: with_secrets(scope, lambda digest: plain.get(digest, digest))
            for file in self.files
            for scope in file.trials
        }

    def contents(self, block_size: int) -> Contents | None:
        """What other evidence must hash its prefixes with, to be compared with the ledgers."""
        return self._key.contents(block_size) if self._key else None

    def trial(self, scheme: Scheme, scope: Scope) -> str | None:
        """A digest that is equal for two scopes if their real secrets give them the same keys."""
        recorded = self._trials.get((scheme.key_label, scope))
        return recorded or (self._key.trial(scheme, scope) if self._key else None)

    def lacking(self, scheme: Scheme) -> list[LedgerFile]:
        """The files that have no keys under the scheme."""
        label = in_full(scheme).key_label
        return [each for each in self.files if not (each.header.tokens or label in each.columns)]

    def unfinished(self) -> list[tuple[Scope, Location]]:
        found = (each for file in self.files for each in file.unfinished.values())
        return [(self._resolved[scope], location) for location, scope in found]

    def links(self, hasher: Hasher, tally: Tally) -> Iterator[Links]:
        self._count(tally)
        for listed, requests in self._batches("Reading ledgers"):
            if listed:
                yield self._links(hasher, listed, [0] * len(listed))
            if requests:
                yield hasher(requests)
        yield hasher(Request(_NO_TOKENS, scope, location=at) for scope, at in self.unfinished())
        yield from self._log.links(hasher, tally)

    def stripped_links(self, hasher: Hasher) -> Iterator[Links]:
        for listed, _ in self._batches("Looking for dropped fields"):
            lost = [
                (number, variant, parts)
                for number, (line, record) in enumerate(listed)
                for variant, parts in enumerate(self._scope(line, record).stripped, 1)
                if variant < len(record.keys)
            ]
            if lost:
                links = self._links(
                    hasher, [listed[n] for n, _, _ in lost], [v for _, v, _ in lost]
                )
                yield replace(links, lost=[(number, parts) for number, _, parts in lost])
        yield from self._log.stripped_links(hasher)

    def scopes(self, tally: Tally) -> Iterator[tuple[Scope, Location | None]]:
        self._count(tally)
        yield from ((self._scope(line, record), line.location) for line, record in self._records())
        yield from self.unfinished()
        yield from self._log.scopes(tally)

    def sample(self, count: int) -> Sample:
        lines = sample_evenly(self._sampled, count)
        return self._sample([(line, line.record()) for line in lines], self._log.sample(count))

    def sample_of_scopes(self, length: int) -> Sample:
        last = {bytes(record.scope): (line, record) for line, record in self._records()}
        return self._sample(list(last.values()), self._log.sample_of_scopes(length))

    def key_order(self, tally: Tally) -> KeyOrder:
        return self._log.key_order(tally)

    def requests(self) -> Iterator[Request]:
        """Only those with tokens."""
        yield from filter(None, (self._with_tokens(*each) for each in self._records()))
        yield from self._log.requests()

    def _find_key(self) -> Key:
        places = key_paths(Path(file.text.label).parent for file in self.files)
        keys = (Key.read(path) for path in places if path.exists())
        key = next((each for each in keys if each.id == self.files[0].header.key_id), None)
        if key is None:
            problem = "is another key" if places[0].exists() else "does not exist"
            raise InputError(
                "a ledger's key is needed to match it with a salt, a prompt or other evidence, and "
                f"{places[0]} {problem}. Set {KEY_VARIABLE} to the file that it was written with"
            )
        return key

    @cached_property
    def _trials(self) -> dict[tuple[str, Scope], str | None]:
        return {
            (label, self._resolved[scope]): digest
            for file in self.files
            for scope, digests in file.trials.items()
            for label, digest in zip(
                file.header.schemes + file.header.also_tried, digests, strict=False
            )
        }

    def _count(self, tally: Tally) -> None:
        tally.add(Tally({f.text.label: FileTally(f.requests, has_scope=True) for f in self.files}))

    def _records(self) -> Iterator[_Read]:
        lines = (line for file in self.files for batch in file.records() for line in batch)
        return ((line, line.record()) for line in lines)

    def _batches(self, title: str) -> Iterator[tuple[list[_Read], list[Request]]]:
        stage = Stage(title, "bytes", sum(file.text.size or 0 for file in self.files))
        batches = (batch for file in self.files for batch in file.records())
        for lines in tracked(batches, stage, lambda lines: sum(len(each.data) for each in lines)):
            yield self._split([(line, line.record()) for line in lines])

    def _split(self, records: list[_Read]) -> tuple[list[_Read], list[Request]]:
        """The records whose listed keys count, and the requests that are hashed as in a log."""
        listed, requests = [], []
        for line, record in records:
            if line.file.header.tokens and (request := self._with_tokens(line, record)):
                requests.append(request)
            else:
                listed.append((line, record))
        return listed, requests

    def _sample(self, records: list[_Read], logged: Sample) -> Sample:
        listed, requests = self._split(records)
        sampled = [(line, record, self._scope(line, record)) for line, record in listed]
        return _LedgerSample(sampled, [RequestSample(requests), logged])

    def _scope(self, line: Line, record: Record) -> Scope:
        return self._resolved[line.file.scopes[bytes(record.scope)]]

    def _request(
        self, line: Line, record: Record, tokens: Any = _NO_TOKENS, **more: Any
    ) -> Request:
        return Request(
            tokens,
            self._scope(line, record),
            location=line.location,
            producer=record.producer,
            serving=Serving(record.tenant, record.request_id, record.cached_tokens, record.time),
            **more,
        )

    def _with_tokens(self, line: Line, record: Record) -> Request | None:
        if record.unconfirmed:  # The engine hashed more than the tokens, such as embeddings.
            return None
        try:
            logged = parse_record(line.data, line.location, {})[0]
        except NoTokens:
            return None
        except PARSE_ERRORS as error:
            raise bad_input(line.location, error) from None
        return self._request(
            line, record, logged.tokens, media=logged.media, output_length=logged.output_length
        )

    def _links(self, hasher: Hasher, records: list[_Read], variants: list[int]) -> Links:
        """`variants` says for each record which of its lists of keys to take."""
        chains = [
            [line.chain(record, scheme, variant) for scheme in hasher.schemes]
            for (line, record), variant in zip(records, variants, strict=True)
        ]
        refusals: Refusals = {}
        for line, record in (each for each in records if each[1].refused):
            for scheme in hasher.schemes:
                column = line.file.columns.get(in_full(scheme).key_label, -1)
                if column in record.refused:
                    missing, reason = record.refused[column]
                    refusals.setdefault(
                        (scheme, missing), Refusal(line.location, reason)
                    ).count += 1

        def content(counts: Ids) -> Words:
            ends = zip(records, (counts * CONTENT_BYTES).tolist(), strict=True)
            return np.frombuffer(b"".join(each.content[:end] for (_, each), end in ends), "<u8")

        links = hasher.linked([self._request(*each) for each in records], chains, refusals, content)
        return replace(
            links,
            prompt_lengths=np.array([record.prompt_tokens for _, record in records], np.int32),
            unconfirmed=np.array([record.unconfirmed for _, record in records], np.bool_),
        )


@dataclass(frozen=True, repr=False)
class _LedgerSample:
    records: Sequence[tuple[Line, Record, Scope]]
    others: Sequence[Sample]
    is_stripped: bool = False

    def keys(self, schemes: Sequence[Scheme], block_size: int, depth: int) -> list[SampledKeys]:
        others = [each.keys(schemes, block_size, depth) for each in self.others]
        return [
            SampledKeys(
                set(self._keys(scheme, block_size, depth)).union(*(each.keys for each in theirs)),
                sum(each.refused_tokens for each in theirs),
            )
            for scheme, *theirs in zip(schemes, *others, strict=True)
        ]

    def _keys(self, scheme: Scheme, block_size: int, depth: int) -> Iterator[tuple[bytes, str]]:
        size = scheme.key_size
        for line, record, _ in self.records:
            variants = range(1, len(record.keys)) if self.is_stripped else [0]
            for variant in variants if line.file.header.block_size == block_size else ():
                keys = line.chain(record, scheme, variant)[
                    : None if scheme.last_only else size * depth
                ]
                yield from ((keys[at : at + size], "") for at in range(0, len(keys), size))

    def stripped(self) -> Sample:
        return _LedgerSample(self.records, [s.stripped() for s in self.others], is_stripped=True)

    def salted(self) -> Sample:
        records = [each for each in self.records if each[2].get("salt") is not None]
        return _LedgerSample(records, [each.salted() for each in self.others])
