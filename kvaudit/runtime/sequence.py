"""One request's view of the cache."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from kvaudit.core.scope import Scope
from kvaudit.runtime.pool import CacheState
from kvaudit.runtime.tree import Block, Match, Node, Token

MAX_HELD_TO_RESUME = 0.97
"""No sequence starts while more of the pool is held, so that the running ones can grow."""


@dataclass
class _HeldPage:
    number: int
    foreign: bool = False
    """Whether it holds KV of another namespace, or KV computed from a foreign page."""


class KVCache:
    """Made by `KVCacheManager.create_kv_cache`. Always `committed <= history <= capacity`.

    `capacity` tokens have room, `history_length` have their KV written, and
    `num_committed_tokens` have been offered for reuse.
    """

    def __init__(
        self,
        manager: CacheState,
        scope: Scope,
        tokens: Sequence[Token],
        match: Match,
        priority: int,
    ) -> None:
        self.scope = scope
        self.status: Literal["new", "active", "closed"] = "new"
        self.capacity = self.history_length = match.length
        self.pool = manager.pool
        self._state = manager
        self._allocator = manager.allocator
        self._block_size = manager.block_size
        self._priority = priority
        self._committing = True
        self._tokens = list(tokens[: match.length])
        self._path = list(match.blocks[: match.length // self._block_size])
        self._pages = [self._hold(block) for block in match.blocks]

    @property
    def num_committed_tokens(self) -> int:
        return len(self._tokens)

    @property
    def page_table(self) -> list[int]:
        """The page of each block. Ask again after `resume`, `resize` and `commit`."""
        return [page.number for page in self._pages]

    def resume(self) -> bool:
        """Starts the sequence. False if the pool is too busy; try again later."""
        if self.status == "active":
            return True
        self._require("new")
        usage = self._allocator.usage
        if usage.held > MAX_HELD_TO_RESUME * sum(usage):
            return False
        if matched_slots := self.history_length % self._block_size:
            private = self._allocator.allocate(1)
            if private is None:
                return False
            shared = self._pages[-1]
            self.pool.copy(shared.number, private[0], matched_slots)
            self._replace(-1, _HeldPage(private[0], shared.foreign))
        self.status = "active"
        return True

    def resize(self, capacity: int, history_length: int | None = None) -> bool:
        """Holds the pages for `capacity` tokens. If there are too few, returns False unchanged."""
        self._require("active")
        history = self.history_length if history_length is None else history_length
        if not self.history_length <= history <= capacity:
            raise ValueError("history_length must not shrink, or exceed the capacity")
        needed = -(-capacity // self._block_size)
        added = self._allocator.allocate(max(needed - len(self._pages), 0))
        if added is None:
            return False
        self._allocator.release(self.page_table[needed:])
        self._pages = self._pages[:needed] + [_HeldPage(number) for number in added]
        self.capacity = capacity
        self._spread_foreign()
        self.history_length = history
        return True

    def write(self, layer: int, kv: torch.Tensor) -> None:
        """Stores `kv`, [tokens, 2, heads, head_dim], for the tokens that follow the history."""
        self._require("active")
        self._require_room(self.history_length + len(kv))
        self.pool.write(self.page_table, layer, self.history_length, kv)

    def read(self, layer: int, length: int) -> torch.Tensor:
        """The KV of the first `length` tokens, as [tokens, 2, heads, head_dim]."""
        self._require("active")
        self._require_room(length)
        return self.pool.read(self.page_table, layer, length)

    def commit(self, tokens: Sequence[Token]) -> None:
        """Records the next tokens, whose KV is written, and publishes each block that they fill."""
        self._require("active")
        if not tokens:
            return
        if not self._committing:
            raise RuntimeError("the sequence has stopped committing")
        self._require_room(len(self._tokens) + len(tokens))
        reusable = self._state.enable_block_reuse
        if reusable:
            self._state.keyer.chain(self.scope, tokens)  # Refuses a bad token before any change.
        self._tokens += tokens
        self.history_length = max(self.history_length, len(self._tokens))
        while reusable and len(self._path) < len(self._tokens) // self._block_size:
            block = self._publish_next()
            assert block is not None, "only a short block can be covered by a sibling"
            index = len(self._path)
            if block.page != self._pages[index].number:
                self._replace(index, self._hold(block))
            self._path.append(block)
        self._spread_foreign()

    def stop_committing(self) -> None:
        """Publishes the short last block, unless a sibling already starts with it."""
        was_committing, self._committing = self._committing, False
        if (
            was_committing
            and self.status == "active"
            and len(self._tokens) % self._block_size
            and self._state.enable_block_reuse
            and self._state.keyer.reuses_partly(self.scope)
        ):
            self._publish_next()

    def close(self) -> None:
        """Releases the pages. Those that were published stay reusable."""
        self.stop_committing()
        self._allocator.release(self.page_table)
        self._pages = []
        self.status = "closed"
        self._state.open_sequences.discard(self)

    def __enter__(self) -> KVCache:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _publish_next(self) -> Block | None:
        """Offers the sequence's next block to the tree. Returns the block that has its key."""
        tree, keyer = self._state.tree, self._state.keyer
        parent: Node = self._path[-1] if self._path else tree.root(keyer.root(self.scope))
        start = len(self._path) * self._block_size
        tokens = tuple(self._tokens[start : start + self._block_size])
        key = keyer.child(self.scope, parent, tokens)
        if not tree.covers(parent, key, tokens):
            page = self._pages[len(self._path)]
            self._allocator.publish(
                Block(key, parent, tokens, page.number, self.scope, page.foreign, self._priority)
            )
        return parent.children.get(key)

    def _spread_foreign(self) -> None:
        """Marks as foreign each page that can still be written and follows a foreign page.

        KV between history and capacity can be computed at any moment, so this runs whenever that
        range or the page table changes. KV within the history is already computed.
        """
        if self.history_length == self.capacity:
            return
        first_open = self.history_length // self._block_size
        foreign = any(page.foreign for page in self._pages[:first_open])
        for page in self._pages[first_open:]:
            foreign = page.foreign = foreign or page.foreign

    def _hold(self, block: Block) -> _HeldPage:
        self._allocator.hold([block.page])
        return _HeldPage(block.page, block.is_foreign_to(self.scope.namespace))

    def _replace(self, index: int, page: _HeldPage) -> None:
        self._allocator.release([self._pages[index].number])
        self._pages[index] = page

    def _require(self, status: str) -> None:
        if self.status != status:
            advice = "; call resume() first" if self.status == "new" else ""
            raise RuntimeError(f"the sequence is {self.status}{advice}")

    def _require_room(self, length: int) -> None:
        if length > self.capacity:
            raise ValueError(f"{length} tokens exceed the capacity of {self.capacity}")
