"""All of a snapshot's pages, numbered across its shards."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from itertools import accumulate
from operator import itemgetter

import numpy as np

from kvaudit.core.columns import Mask
from kvaudit.core.progress import Stage, tracked
from kvaudit.files.threads import in_threads
from kvaudit.stores.snapshot.folder import Folder
from kvaudit.stores.snapshot.index import DIGEST_BYTES, Digests
from kvaudit.stores.snapshot.manifest import Manifest
from kvaudit.stores.snapshot.shard import PageFormat, Pages, Shard, page_digests


class PageSet:
    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        opened = [Shard.open(folder, entry.file, entry.pages) for entry in manifest.shards]
        # The manifest names no dtype or shape, so the snapshot's are those of most of its pages.
        votes: Counter[PageFormat] = Counter()
        for entry, shard in zip(manifest.shards, opened, strict=True):
            if shard and manifest.fits(shard.page.shape):
                votes[shard.page] += entry.pages
        self.format = max(votes, key=votes.__getitem__, default=None)
        self.shards = [shard if shard and shard.page == self.format else None for shard in opened]
        """In the manifest's order; None for one that cannot be vouched for."""
        self._starts = list(accumulate((entry.pages for entry in manifest.shards), initial=0))
        self.count = self._starts[-1]

    def missing(self, pages: Pages) -> Mask:
        """Which of these page numbers lead to no bytes, or to bytes that another also leads to."""
        _, place, uses = np.unique(pages, return_inverse=True, return_counts=True)
        is_lost = np.array([True, *(shard is None for shard in self.shards), True])
        missing: Mask = is_lost[np.searchsorted(self._starts, pages, "right")] | (uses[place] > 1)
        return missing

    def by_shard(self, pages: Pages) -> Iterator[tuple[Shard | None, Pages]]:
        """Every shard, with its share of these ascending page numbers, counted from its start."""
        edges = np.searchsorted(pages, self._starts)
        for number, shard in enumerate(self.shards):
            yield shard, pages[edges[number] : edges[number + 1]] - self._starts[number]

    def digests(self, pages: Pages) -> Digests:
        """Reads pages that are not `missing`, in the order of the files, and hashes each."""
        order = np.argsort(pages)
        shares = [(shard, own) for shard, own in self.by_shard(pages[order]) if shard]
        stage = Stage(
            "Reading pages", "bytes", len(pages) * (self.format.size if self.format else 0)
        )
        # Reading and hashing both release the interpreter's lock.
        with closing(in_threads(_digests_of, shares)) as results:
            sized = zip(results, (len(own) * shard.page.size for shard, own in shares), strict=True)
            found = b"".join(digests for digests, _ in tracked(sized, stage, itemgetter(1)))
        digests = np.empty((len(pages), DIGEST_BYTES), np.uint8)
        digests[order] = np.frombuffer(found, np.uint8).reshape(-1, DIGEST_BYTES)
        return digests

    def read(self, page: int | None) -> bytes | None:
        """None if the snapshot does not have it."""
        if page is None or not 0 <= page < self.count:
            return None
        number = bisect_right(self._starts, page) - 1
        shard = self.shards[number]
        return b"".join(shard.chunks(np.array([page - self._starts[number]]))) if shard else None


def _digests_of(share: tuple[Shard, Pages]) -> bytes:
    shard, pages = share
    return b"".join(page_digests(shard.chunks(pages), shard.page.size))
