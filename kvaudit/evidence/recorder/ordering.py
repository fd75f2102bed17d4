"""Merges one publisher's live and replayed batches into its own order, each batch once.

Numbers start again when the engine does. A payload holds its time, so a number that is met
twice is a duplicate if the payloads are equal, and otherwise belongs to another run.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping

from xxhash import xxh3_128_intdigest as digest

from kvaudit.evidence.recorder.source import Tally, Write

Fetch = Callable[[int], Mapping[int, bytes]]
"""The payloads that the engine still keeps, from a sequence number on."""

_REMEMBERED = 1 << 16


class Ordering:
    def __init__(self, write: Write, fetch: Fetch, tally: Tally) -> None:
        self._write, self._fetch, self._tally = write, fetch, tally
        self._last = -1
        self._last_live = 0
        self._digests: OrderedDict[int, int] = OrderedDict()
        self.reconnected = False
        """Set by the caller: the next number may belong to a new run, even if it fits."""
        self.contradicted = False
        """Whether a replayed batch has differed from the live one with its number."""

    def take(self, sequence: int, payload: bytes) -> None:
        """Writes a live batch, after whatever can be had of those before it."""
        starts_over = sequence == 0 < self._last_live
        self._last_live = sequence
        if self._digests.get(sequence) == digest(payload) and not starts_over:
            return
        if sequence <= self._last:
            self._restart()
        if sequence > self._last + 1 or (self.reconnected and self._last >= 0):
            self._fill_up_to(sequence, payload)
        self.reconnected = False
        self._keep(sequence, payload)

    def catch_up(self, still_wanted: Callable[[], bool] = lambda: True) -> None:
        """Writes what the engine has published since the last batch, with no live one to go by."""
        if self.contradicted:
            return
        kept = self._fetch(max(self._last, 0))
        if self.reconnected and self._last >= 0 and not self._continues(kept):
            kept = self._fetch(0)
        if not kept or not still_wanted():
            return
        if min(kept) <= self._last and not self._continues(kept):
            if not self.reconnected:
                return  # Another rank's, or those of a run that we have yet to hear of.
            self._restart()
            self._last_live = 0
        self._keep_replayed(kept, max(kept) + 1)

    def _fill_up_to(self, sequence: int, payload: bytes) -> None:
        # Both batches at the edges of the gap are fetched too: they show whose run fills it.
        kept = self._fetch(max(self._last, 0))
        if sequence not in kept and not self._continues(kept):
            return
        if kept.get(sequence, payload) != payload:
            self.contradicted = True
            return
        if self._last in kept and not self._continues(kept):
            self._restart()
            kept = {**self._fetch(0), **kept}
        self._keep_replayed(kept, sequence)

    def _continues(self, kept: Mapping[int, bytes]) -> bool:
        return self._last in kept and digest(kept[self._last]) == self._digests[self._last]

    def _restart(self) -> None:
        self._tally.restarts += 1
        self._last = -1
        self._digests.clear()

    def _keep_replayed(self, kept: Mapping[int, bytes], end: int) -> None:
        for sequence in sorted(kept):
            if self._last < sequence < end:
                self._keep(sequence, kept[sequence])
                self._tally.replayed += 1

    def _keep(self, sequence: int, payload: bytes) -> None:
        self._write(sequence, payload)
        self._tally.batches += 1
        self._tally.missing += sequence - self._last - 1
        self._last = sequence
        self._digests[sequence] = digest(payload)
        if len(self._digests) > _REMEMBERED:
            self._digests.popitem(last=False)
