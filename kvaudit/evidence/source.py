"""What the audit asks of evidence. It asks for keys, so evidence need not hold tokens."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, Protocol

from kvaudit.core.hasher import Hasher, RequestSample
from kvaudit.core.links import Links, Sample
from kvaudit.core.progress import Stage, tracked
from kvaudit.core.request import Location, Request
from kvaudit.core.scope import Scope
from kvaudit.evidence.requests.log import Batch, RequestLog
from kvaudit.evidence.requests.tally import Tally
from kvaudit.evidence.requests.text.key_order import KeyOrder


class Evidence(Protocol):
    """A record of requests. It can be read any number of times."""

    def links(self, hasher: Hasher, tally: Tally) -> Iterator[Links]:
        """Every request's blocks, with keys under the hasher's schemes. Counts into `tally`."""

    def stripped_links(self, hasher: Hasher) -> Iterator[Links]:
        """The same, with each choice of a scope's parts left out."""

    def scopes(self, tally: Tally) -> Iterator[tuple[Scope, Location | None]]:
        """Every request's scope, for when no scheme fits. Counts into `tally`."""

    def sample(self, count: int) -> Sample:
        """Requests from all over the evidence, the same ones every time."""

    def sample_of_scopes(self, length: int) -> Sample:
        """The first tokens of one request of each scope."""

    def key_order(self, tally: Tally) -> KeyOrder:
        """The requests that missed the cache because of the order of their JSON keys."""

    def requests(self) -> Iterator[Request]:
        """Every request with its tokens. Only `--model` needs these."""


class WorkerPool(Protocol):
    def map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]: ...

    def release(self) -> None: ...


@dataclass(frozen=True, repr=False)
class LogEvidence:
    """A request log, which is hashed on `workers` as it is read."""

    log: RequestLog
    workers: WorkerPool

    def links(self, hasher: Hasher, tally: Tally) -> Iterator[Links]:
        for links, counted in self._map(_hash, hasher, "Hashing"):
            tally.add(counted)
            yield links
        tally.require_logs()

    def stripped_links(self, hasher: Hasher) -> Iterator[Links]:
        return self._map(_hash_stripped, hasher, "Looking for dropped fields")

    def scopes(self, tally: Tally) -> Iterator[tuple[Scope, Location | None]]:
        return ((request.scope, request.location) for request in self.log.requests(tally))

    def sample(self, count: int) -> Sample:
        return RequestSample(self.log.sample(count))

    def sample_of_scopes(self, length: int) -> Sample:
        return RequestSample.of_each_scope(self.requests(), length)

    def key_order(self, tally: Tally) -> KeyOrder:
        return self.log.key_order(tally)

    def requests(self) -> Iterator[Request]:
        return self.log.requests()

    def _map(
        self, work: Callable[[Hasher, Batch], Any], hasher: Hasher, title: str
    ) -> Iterator[Any]:
        stage = Stage(title, "bytes", self.log.size)
        batches = tracked(self.log.batches(), stage, attrgetter("size"))
        # A root that this process drew at random would be different in each worker.
        map_batches = map if any(scheme.unstable for scheme in hasher.schemes) else self.workers.map
        yield from map_batches(partial(work, hasher), batches)
        self.workers.release()


def _hash(hasher: Hasher, batch: Batch) -> tuple[Links, Tally]:
    requests, tally = batch.parse()
    return hasher(requests), tally


def _hash_stripped(hasher: Hasher, batch: Batch) -> Links:
    return hasher.stripped(batch.parse().requests)
