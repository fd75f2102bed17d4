"""TensorRT-LLM's ZeroMQ events. They show the adapter's id in most builds, and never the salt."""

from __future__ import annotations

from typing import cast

from kvaudit.core.scope import ADAPTER_FIELDS, Scope
from kvaudit.evidence.events.ledger import Block, event_scope
from kvaudit.evidence.events.published import Announced, Reader
from kvaudit.evidence.events.spelling import Dialect
from kvaudit.evidence.events.trtllm import split_digests

_SALT = frozenset({"salt"})
_ALL_BUT_THE_ID = _SALT | {"lora_name", "lora_path"}
_EVERYTHING = _SALT.union(ADAPTER_FIELDS)


class TrtllmZmqReader(Reader):
    is_tree = True
    dialect = Dialect(
        releases={},
        never=frozenset(
            {"array", "above 2^63", "bytes", "bigrams", "adapter name", "map without lora_name"}
        ),
        foreign=frozenset(
            {"extra_keys", "lookahead_token_ids", "session_id", "ownership"}
            | {"cache_salt", "request_cache_salt", "mm_routing_spans"}
        ),
    )

    def _may_not_line_up(self, store: Announced) -> bool:
        """A recurrent state's checkpoint has its block's hash and no tokens."""
        return store.event.kv_cache_spec_kind == "mamba" and not store.event.token_ids

    def _blocks(self, store: Announced) -> list[Block]:
        parent, size, scope = store.parent, store.event.block_size, self._scope(store)
        slots = cast("list[int | str]", store.event.token_ids)
        blocks = []
        for index, key in enumerate(store.keys):
            tokens, digests = split_digests(slots[index * size : (index + 1) * size])
            blocks.append(Block(key, parent, tokens, scope, (), digests))
            parent = key
        return blocks

    def _scope(self, store: Announced) -> Scope:
        if store.event.lora_id is not None:
            return event_scope(_ALL_BUT_THE_ID, lora_id=store.event.lora_id)
        # An early build sends no id at all, so nil means the base model only beside an id.
        return event_scope(_SALT if self._survey.shows(store.era, "adapter id") else _EVERYTHING)
