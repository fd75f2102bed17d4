"""A pool's history from a file of its events, for an engine that was not watched."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from kvaudit.core.errors import InputError, NotEnoughEvidence
from kvaudit.evidence.events.container import Container
from kvaudit.evidence.events.remarks import Remarks
from kvaudit.evidence.events.wire import Cleared, Event, Stored, batches, in_own_pool
from kvaudit.files.text import TextInput
from kvaudit.integrations.vllm.engine import Engine
from kvaudit.integrations.vllm.history import History, short
from kvaudit.integrations.vllm.tap import as_published


def replay(path: str | Path, engine: Engine, adapter_paths: Mapping[str | int, str]) -> History:
    container = Container(TextInput(path))
    file = container.label
    if container.encoding != "msgpack":
        raise InputError(f"{file}: not a recording of vLLM's events, nor their msgpack batches")
    history, paths = History(engine.scheme, engine.block_size), _Paths(file, adapter_paths)
    remarks, senders = Remarks(file), set()
    for batch in batches(container, remarks):
        if batch.line == 1 and remarks.gaps:  # The stream was joined late.
            history.apply(None)
        if batch.restarted:
            history.apply(Cleared())
        if any(batch.events):
            senders.add((batch.source, batch.rank or 0))
        if len(senders) > 1:
            raise InputError(f"{file}:{batch.line}: holds several engines' events. Record one")
        for event in batch.events:
            history.apply(event, paths.of(event))
    for event in map(as_published, engine.pool.kv_event_queue):
        history.apply(event, paths.of(event))

    # Where a removal is missing, another namespace may have stored the same hash since.
    if stale := len(history.live.keys() - set(map(short, engine.live()))):
        raise NotEnoughEvidence(
            f"{file}: leaves {stale:,} hashes live that the pool does not have, so it lacks events "
            "or is another engine's. If the recorder is behind, wait and try again"
        )
    return history


class _Paths:
    """No event has an adapter's path. The user gives it by id, or by a name that has one id."""

    def __init__(self, file: str, given: Mapping[str | int, str]) -> None:
        self._file, self._given = file, given
        self._ids: dict[str, int | None] = {}

    def of(self, event: Event | None) -> str | None:
        if not (isinstance(event, Stored) and in_own_pool(event)):
            return None
        name, number = event.lora_name, event.lora_id
        if not isinstance(name, str):
            return None
        if number is not None and number in self._given:
            return str(self._given[number])
        if name not in self._given:
            raise InputError(
                f"{self._file}: no event shows the path of adapter {name!r} (id {number}). Give it "
                "in adapter_paths, as the requests spelled it"
            )
        if self._ids.setdefault(name, number) != number:
            raise InputError(
                f"{self._file}: adapter {name!r} has ids {self._ids[name]} and {number}, which may "
                "be two adapters. Give adapter_paths by id"
            )
        return str(self._given[name])
