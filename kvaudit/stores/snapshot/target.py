"""A snapshot as a target: its index lines are the entries."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kvaudit.core.changes import Changes
from kvaudit.core.columns import Mask
from kvaudit.core.entries import Entries, Form, SchemeHints
from kvaudit.core.findings import Notice
from kvaudit.stores.snapshot import Snapshot
from kvaudit.stores.target import Depth, Destination, Renaming, Target


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class SnapshotTarget(Target):
    snapshot: Snapshot

    def changes(self, renaming: Renaming, destination: Destination) -> Changes:
        assert self.index is not None
        if renaming.scheme is None:
            return self.snapshot.rewrite(
                renaming.carried, self.index.keys, None, self.snapshot.scheme
            )
        parents = renaming.keys[self.index.parent.clip(0)]
        return self.snapshot.rewrite(
            renaming.carried, renaming.keys, parents, str(renaming.scheme), renaming.new_scope
        )

    def with_pages_read(self, depth: Depth) -> Target:
        if depth is Depth.NAMES:
            return self
        damaged, zeros = self.snapshot.damaged(read_pages=True), self.snapshot.zero_pages()
        target = self._with_damage(damaged, zeros, depth, has_data=not zeros.all())
        unverified = self.snapshot.unverified() if depth is Depth.BYTES else ()
        return target.noting(*(Notice("unverified", text) for text in unverified))

    def missing(self) -> Mask:
        return self.snapshot.damaged(read_pages=False)


def read_snapshot(path: Path) -> SnapshotTarget:
    snapshot = Snapshot.open(path)
    index = snapshot.records()
    entries = Entries(
        keys=index.keys,
        form=np.zeros(len(index), np.int32),
        forms=[Form(index.keys.shape[1])],
        damaged=snapshot.damaged(read_pages=False),
    )
    return SnapshotTarget(
        path=path,
        kind="snapshot",
        entries=entries,
        hints=SchemeHints(scheme=snapshot.scheme, block_size=snapshot.block_size),
        index=index,
        snapshot=snapshot,
    )
