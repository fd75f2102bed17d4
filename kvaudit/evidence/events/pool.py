"""What one rank of an engine has in its own memory, as far as its events tell."""

from __future__ import annotations

from collections import defaultdict


class Pool:
    """A hash can be here twice, so stores and removals are counted."""

    def __init__(self) -> None:
        self.groups: defaultdict[object, dict[bytes, int]] = defaultdict(dict)
        self.latest: dict[bytes, int] = {}
        """The row of each hash's latest store. It outlives the block: later events may name it."""
        self._since_loss: set[bytes] | None = None

    def store(self, group: object, key: bytes) -> bool:
        """Says whether this is for certain one more block under a hash that is here already.

        It is not if the group only catches up with another one.
        """
        counts = self.groups[group]
        before = counts.get(key, 0)
        is_another = before > 0 and all(g.get(key, 0) <= before for g in self.groups.values())
        counts[key] = before + 1
        if self._since_loss is not None:
            is_another &= key in self._since_loss
            self._since_loss.add(key)
        return is_another

    def remove(self, group: object, key: bytes) -> bool:
        """Says whether the hash was here."""
        counts = self.groups[group]
        before = counts.pop(key, 0)
        if before > 1:
            counts[key] = before - 1
        if self._since_loss is not None:
            self._since_loss.discard(key)
        return before > 0

    def lose_track(self) -> None:
        """Events were lost, and they may have removed any block."""
        self._since_loss = set()

    def clear(self) -> None:
        self.groups.clear()
        self._since_loss = None
