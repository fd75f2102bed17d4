"""The two calls that a user makes: watch an engine, and write its snapshot."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import Any

from kvaudit.core.errors import InputError, NotEnoughEvidence
from kvaudit.integrations.vllm.engine import Engine, known_internals, refusal
from kvaudit.integrations.vllm.history import History, LeftOut
from kvaudit.integrations.vllm.index import choose_lines, index_line
from kvaudit.integrations.vllm.pages import LAYOUT, Pages
from kvaudit.integrations.vllm.replay import replay
from kvaudit.integrations.vllm.tap import Tap, tap_of
from kvaudit.stores.snapshot import write_snapshot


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
        engine = Engine(llm)
        engine.require_idle()
        Pages(engine)
        if tap_of(engine) is None:
            Tap(engine)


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
        engine = Engine(llm)
        engine.require_idle()
        pages, live = Pages(engine), engine.live()
        history = _history(engine, events, adapter_paths or {})
    if not history.complete:
        raise NotEnoughEvidence(
            f"{events or 'vLLM'}: events are missing since the pool was last empty, so any block "
            "may be another namespace's. Call llm.reset_prefix_cache() and serve again"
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
    engine: Engine, events: str | Path | None, adapter_paths: Mapping[str | int, str]
) -> History:
    if not engine.pool.enable_kv_cache_events:
        raise refusal("its KV events are off. Call watch(llm) before the first request")
    if events is not None:
        return replay(events, engine, adapter_paths)
    if adapter_paths:
        raise InputError("adapter_paths goes with events: a watched engine shows its own paths")
    if tap := tap_of(engine):
        return tap.history()
    raise refusal(
        "nothing kept its KV events. Call watch(llm) before the first request, or pass a "
        "`kvaudit record` file as events"
    )
