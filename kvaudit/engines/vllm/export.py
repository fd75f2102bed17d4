"""Watches an in-process vLLM's events, and writes a snapshot of its cache."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import Any

import msgspec

from kvaudit.core.errors import InputError, NotEnoughEvidence
from kvaudit.engines.vllm.history import History, LeftOut, choose_lines, index_line, short
from kvaudit.engines.vllm.live_pool import LAYOUT, LiveEngine, Pages, known_internals, refusal
from kvaudit.evidence.events.framing import EventFile, ReadingNotes
from kvaudit.evidence.events.wire import Cleared, Event, Stored, batches, in_own_pool, read_event
from kvaudit.files.text import TextInput
from kvaudit.stores.snapshot import write_snapshot

_ATTRIBUTE = "_kvaudit_watcher"
_encode = msgspec.msgpack.Encoder(enc_hook=int).encode  # A caller may pass NumPy's integers.


def watcher_of(engine: LiveEngine) -> EventWatcher | None:
    return getattr(engine.pool, _ATTRIBUTE, None)


def as_published(event: Any) -> Event | None:
    """One of vLLM's event objects as a subscriber reads it, or None if it cannot."""
    try:
        return read_event(_encode(event))
    except (OverflowError, TypeError, ValueError):
        return None


class EventWatcher:
    def __init__(self, engine: LiveEngine) -> None:
        pool = engine.pool
        self._take, self._build = pool.take_events, pool._build_block_stored_event
        self._history = History(engine.scheme, engine.block_size)
        self._paths: dict[int, str] = {}
        """Adapter paths, by the `id` of each queued event."""
        self._unpublished: list[Any] = self._take()
        for key, rows in engine.live().items():
            for _ in rows:
                self._history.add(key, LeftOut.NO_EVENT)
        pool.take_events, pool._build_block_stored_event = self._take_events, self._build_event
        # Where the user left events off, the scheduler hands them to a publisher that drops them.
        pool.enable_kv_cache_events = True
        setattr(pool, _ATTRIBUTE, self)

    def history(self) -> History:
        """The history up to now, with the events that the scheduler has not collected yet."""
        for event in self._take():
            self._unpublished.append(event)
            self._history.apply(as_published(event), self._paths.pop(id(event), None))
        return self._history

    def _take_events(self) -> list[Any]:
        self.history()
        events, self._unpublished = self._unpublished, []
        return events

    def _build_event(self, request: Any, *arguments: Any, **options: Any) -> Any:
        event = self._build(request, *arguments, **options)
        if request.lora_request is not None:
            self._paths[id(event)] = request.lora_request.lora_path
        return event


def replay(path: str | Path, engine: LiveEngine, adapter_paths: Mapping[str | int, str]) -> History:
    events = EventFile(TextInput(path))
    file = events.label
    if events.encoding != "msgpack":
        raise InputError(
            f"{file}: not a recording of vLLM's events, or a file of vLLM's msgpack batches"
        )
    history, paths = History(engine.scheme, engine.block_size), _AdapterPaths(file, adapter_paths)
    remarks, senders = ReadingNotes(file), set()
    for batch in batches(events, remarks):
        if batch.line == 1 and remarks.gaps:  # The stream was joined late.
            history.apply(None)
        if batch.restarted:
            history.apply(Cleared())
        if any(batch.events):
            senders.add((batch.source, batch.rank or 0))
        if len(senders) > 1:
            raise InputError(
                f"{file}:{batch.line}: holds several engines' events. Record only this engine"
            )
        for event in batch.events:
            history.apply(event, paths.of(event))
    for event in map(as_published, engine.pool.kv_event_queue):
        history.apply(event, paths.of(event))

    # Where a removal is missing, another namespace may have stored the same hash since.
    if stale := len(history.live.keys() - set(map(short, engine.live()))):
        raise NotEnoughEvidence(
            f"{file}: its events leave {stale:,} hashes live that the engine's pool does not have. "
            "So the file lacks events, or is from another engine. If the recorder is behind, wait "
            "and try again"
        )
    return history


class _AdapterPaths:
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
                "in adapter_paths, exactly as the requests gave it"
            )
        if self._ids.setdefault(name, number) != number:
            raise InputError(
                f"{self._file}: adapter {name!r} has ids {self._ids[name]} and {number}, which may "
                "be two adapters. Give adapter_paths by id"
            )
        return str(self._given[name])


@dataclass(frozen=True)
class Export:
    path: Path
    scheme: str
    pages: int
    left_out: Mapping[LeftOut, int]
    """Live blocks that are not in the snapshot. A scan of it says nothing about them."""

    def __str__(self) -> str:
        total = self.pages + sum(self.left_out.values())
        head = f"{self.path}: {self.pages:,} of {total:,} live blocks, under {self.scheme}."
        reasons = (f"Left out because {why.value}: {n:,}." for why, n in self.left_out.items())
        return " ".join([head, *reasons])


def watch(llm: Any) -> None:
    """Follows the engine's KV events from now on, turning them on if they are off.

    Call it before the first request. It refuses at once an engine that `snapshot` would refuse.
    """
    with known_internals():
        engine = LiveEngine(llm)
        engine.require_idle()
        Pages(engine)
        if watcher_of(engine) is None:
            EventWatcher(engine)


def snapshot(
    llm: Any,
    path: str | Path,
    *,
    events: str | Path | None = None,
    adapter_paths: Mapping[str | int, str] | None = None,
) -> Export:
    """Writes the cached pages of an idle engine as the new snapshot folder `path`.

    The engine must have been watched, unless `events` is a recording of its events. That needs
    `adapter_paths`, by each adapter's name or id. Warns if a live block is left out.
    """
    with known_internals():
        engine = LiveEngine(llm)
        engine.require_idle()
        pages, live = Pages(engine), engine.live()
        history = _history(engine, events, adapter_paths or {})
    if not history.complete:
        raise NotEnoughEvidence(
            f"{events or 'vLLM'}: events are missing since the pool was last empty, so kvaudit "
            "cannot tell which namespace wrote each block. Call llm.reset_prefix_cache() and serve "
            "again"
        )
    lines, left_out = choose_lines(live, history)
    result = Export(Path(path), str(history.scheme), len(lines), dict(left_out))
    if left_out and not lines:
        raise NotEnoughEvidence(f"nothing to write to {result}")
    pages.expect({row: block.key for row, block in lines.items()})
    index = starmap(index_line, lines.items())
    write_snapshot(
        path, pages, index, scheme=history.scheme, block_size=engine.block_size, layout=LAYOUT
    )
    if left_out:
        warnings.warn(str(result), stacklevel=2)
    return result


def _history(
    engine: LiveEngine, events: str | Path | None, adapter_paths: Mapping[str | int, str]
) -> History:
    if not engine.pool.enable_kv_cache_events:
        raise refusal("its KV events are off. Call watch(llm) before the first request")
    if events is not None:
        return replay(events, engine, adapter_paths)
    if adapter_paths:
        raise InputError(
            "adapter_paths goes with events only. After watch(llm), the engine supplies the paths "
            "itself"
        )
    if watcher := watcher_of(engine):
        return watcher.history()
    raise refusal(
        "nothing kept its KV events. Call watch(llm) before the first request, or pass a "
        "`kvaudit record` file as events"
    )
