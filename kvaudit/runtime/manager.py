"""The cache's public interface: it starts sequences, and saves and restores snapshots."""

from __future__ import annotations

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from kvaudit.core.scope import Scope
from kvaudit.runtime import persistence
from kvaudit.runtime.pool import CacheState, Usage
from kvaudit.runtime.sequence import KVCache
from kvaudit.runtime.tree import DEFAULT_PRIORITY, Match, Token


class KVCacheManager(CacheState):
    """A paged KV cache with prefix reuse, for one thread."""

    open_sequences: set[KVCache]

    @property
    def usage(self) -> Usage:
        return self.allocator.usage

    def create_kv_cache(
        self,
        reuse_scope: Scope | None = None,
        tokens: Sequence[Token] = (),
        *,
        priority: int = DEFAULT_PRIORITY,
    ) -> KVCache:
        """A sequence that holds the longest cached prefix of `tokens`.

        Leave out the prompt's last token: the model has to run on it to give logits.
        """
        if not 0 <= priority <= 100:
            raise ValueError("priority must be from 0 to 100")
        scope = reuse_scope or Scope()
        sequence = KVCache(self, scope, tokens, self._match(scope, tokens), priority)
        self.open_sequences.add(sequence)
        return sequence

    def probe_reuse(self, reuse_scope: Scope | None = None, tokens: Sequence[Token] = ()) -> int:
        """How many tokens `create_kv_cache` would reuse now. Changes nothing."""
        return self._match(reuse_scope or Scope(), tokens).length

    def clear_reusable_blocks(self) -> None:
        if self.open_sequences:
            raise RuntimeError("close every sequence before clearing the cache")
        for root in list(self.tree.roots.values()):
            for block in list(root.children.values()):
                self.allocator.drop(block)
        self.records_writers = True

    def save(self, path: str | PathLike[str]) -> None:
        """Writes every reusable block to a new snapshot folder."""
        persistence.save(self, Path(path))

    def restore(self, path: str | PathLike[str]) -> int:
        """Fills an empty cache from a snapshot, and returns the number of blocks it now has.

        Raises InputError, and stays empty, if the snapshot does not fit or is damaged.
        """
        if self.open_sequences or self.tree.roots:
            raise RuntimeError("restore needs an empty cache with no open sequence")
        try:
            persistence.restore(self, Path(path))
        except BaseException:
            self.clear_reusable_blocks()
            raise
        return self.usage.cached

    def _match(self, scope: Scope, tokens: Sequence[Token]) -> Match:
        if not self.enable_block_reuse:
            return Match()
        keys = self.keyer.chain(scope, tokens)
        partial = self.enable_partial_reuse and self.keyer.reuses_partly(scope)
        return self.tree.match(self.keyer.root(scope), keys, tokens, partial=partial)
