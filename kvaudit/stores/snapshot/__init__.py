"""The snapshot format, version 1: a manifest, an index and shards of pages. See docs/formats.md."""

from kvaudit.stores.snapshot.index import IndexLine
from kvaudit.stores.snapshot.reader import Snapshot, is_snapshot
from kvaudit.stores.snapshot.writer import write_snapshot

__all__ = ["IndexLine", "Snapshot", "is_snapshot", "write_snapshot"]
