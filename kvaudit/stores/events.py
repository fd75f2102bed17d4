"""An event stream as a target: its entries are the hashes that are live at its end."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kvaudit.core.columns import NONE
from kvaudit.core.entries import Entries, Form, SchemeHints
from kvaudit.core.records import EventStream
from kvaudit.core.scheme import Scheme
from kvaudit.engines.catalog import generations_in
from kvaudit.stores.target import Target


@dataclass(frozen=True, repr=False)
class Announced(Form):
    generations: frozenset[str] = frozenset()
    """Those of the releases that spell their events like this stream."""

    def allows(self, scheme: Scheme) -> bool:
        return super().allows(scheme) and scheme.name in self.generations

    def under(self, scheme: Scheme, suffix: str) -> Announced:
        return Announced(scheme.key_size, suffix, self.generations)


def pool_of(path: Path, stream: EventStream) -> Target:
    generations = frozenset(
        name
        for engine, releases in stream.senders.items()
        for name in generations_in(engine, stream.key_kind, releases)
    )
    count, width = stream.live.shape
    entries = Entries(
        keys=stream.live,
        form=np.zeros(count, np.int32),
        forms=[Announced(width, generations=generations)],
        damaged=np.zeros(count, np.bool_),
    )
    hints = SchemeHints(
        engines=tuple(stream.senders),
        key_kind=stream.key_kind,
        short_keys=stream.short_keys,
        block_size=stream.block_size if len(stream.block_sizes) == 1 else None,
        usual_block_size=stream.block_size,
        one_writer=next(iter(stream.senders.values())),
        evicted_keys=stream.records.keys,
        has_merged_blocks=bool((stream.restated != NONE).any()),
    )
    return Target(path, "events", entries, hints, stream=stream)
