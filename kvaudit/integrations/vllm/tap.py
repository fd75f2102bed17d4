"""Follows the events of a block pool from inside its process. The publisher still gets them all."""

from __future__ import annotations

from typing import Any

import msgspec

from kvaudit.evidence.events.wire import Event, read_event
from kvaudit.integrations.vllm.engine import Engine
from kvaudit.integrations.vllm.history import History, LeftOut

_ATTRIBUTE = "_kvaudit_tap"
_encode = msgspec.msgpack.Encoder(enc_hook=int).encode  # A caller may pass NumPy's integers.


def tap_of(engine: Engine) -> Tap | None:
    return getattr(engine.pool, _ATTRIBUTE, None)


def as_published(event: Any) -> Event | None:
    """One of vLLM's event objects as a subscriber reads it, or None if it cannot."""
    try:
        return read_event(_encode(event))
    except (OverflowError, TypeError, ValueError):
        return None


class Tap:
    def __init__(self, engine: Engine) -> None:
        pool = engine.pool
        self._take, self._build = pool.take_events, pool._build_block_stored_event
        self._history = History(engine.scheme, engine.block_size)
        self._paths: dict[int, str] = {}
        """By the identity of each queued event that has an adapter."""
        self._unpublished: list[Any] = self._take()
        for key, rows in engine.live().items():
            for _ in rows:
                self._history.add(key, LeftOut.NO_EVENT)
        pool.take_events, pool._build_block_stored_event = self._take_events, self._build_event
        # Where the user left events off, the scheduler hands them to a publisher that drops them.
        pool.enable_kv_cache_events = True
        setattr(pool, _ATTRIBUTE, self)

    def history(self) -> History:
        """Up to now. The scheduler collects events only when it steps, so some may be waiting."""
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
