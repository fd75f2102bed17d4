"""An event stream as a target: its entries are the hashes that are live at its end."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kvaudit.core.columns import NONE
from kvaudit.core.entries import Entries, Form, SchemeHints
from kvaudit.core.records import EventStream
from kvaudit.core.scheme import Scheme
from kvaudit.schemes.table import SchemeTable
from kvaudit.stores.target import Target


@dataclass(frozen=True, repr=False)
class EventHash(Form):
    generations: frozenset[str] = frozenset()
    """The generations of the releases that can have sent the stream."""

    def allows(self, scheme: Scheme) -> bool:
        return super().allows(scheme) and scheme.name in self.generations


def event_target(path: Path, stream: EventStream, sender: SchemeTable) -> Target:
    """`sender` is the engine that is taken to have sent the stream."""
    releases = stream.senders[sender.name]
    stream = replace(stream, senders={sender.name: releases})
    generations = frozenset(sender.generations_in(stream.key_kind, releases))
    count, width = stream.live.shape
    entries = Entries(
        keys=stream.live,
        form=np.zeros(count, np.int32),
        forms=[EventHash(width, generations=generations)],
        damaged=np.zeros(count, np.bool_),
    )
    hints = SchemeHints(
        engines=tuple(stream.senders),
        key_kind=stream.key_kind,
        short_keys=stream.short_keys,
        block_size=stream.block_size if len(stream.block_sizes) == 1 else None,
        usual_block_size=stream.block_size,
        one_writer=releases,
        evicted_keys=stream.records.keys,
        has_merged_blocks=bool((stream.restated != NONE).any()),
    )
    return Target(path, "events", entries, hints, stream=stream)
