"""SGLang's events. It omits fields that are not set, and older releases never send some."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import cast

from msgspec import UNSET

from kvaudit.core.records import Releases
from kvaudit.core.request import Request, token_array
from kvaudit.core.scope import Scope
from kvaudit.engines.sglang import keys
from kvaudit.evidence.events.history import Block, BlockHistory, event_scope
from kvaudit.evidence.events.reader import BatchReader, StoreEvent
from kvaudit.evidence.events.senders import Dialect, Survey, starts_from
from kvaudit.evidence.events.wire import Stored

_NEVER_SENT = frozenset({"extra_key", "lora_id"})
_SENT_FROM = {"salt": "0.5.18", "lora_name": "0.5.22", "lora_path": "0.5.22"}
"""A stream is dated 0.5.22 or later only by an adapter's name, or by a later release's field."""
_FIRST_CHAINED = tuple(
    keys.scheme("sglang-0.5.6-events", {"algo": algo}) for algo in ("sha256", "sha256-bigram")
)


class SglangReader(BatchReader):
    engine = "sglang"
    is_tree = True
    dialect = Dialect(
        releases={
            "array": Releases(before="0.5.20"),
            "map": Releases("0.5.20"),
            "array without medium": Releases(before="0.5.9"),
            "medium": Releases("0.5.9"),
            "merged": Releases("0.5.18"),
            "cache_salt": Releases("0.5.18"),
            "lora_name": Releases("0.5.22"),
            "request_cache_salt": Releases("1.0"),
            "mm_routing_spans": Releases("1.0"),
            "ownership": Releases("1.0"),
        },
        never=frozenset({"above 2^63", "bytes", "adapter id", "digests"}),
        foreign=frozenset(
            {"extra_keys", "group_idx", "kv_cache_spec_kind", "lookahead_token_ids", "mm_keys"}
        ),
        # vLLM's hashes are unsigned from 0.10.2. Only SGLang's maps leave out an unset name.
        typical=(frozenset({"negative"}), frozenset({"map without lora_name"})),
    )

    def __init__(
        self, history: BlockHistory, survey: Survey, adapter_paths: Mapping[str, str]
    ) -> None:
        super().__init__(history, survey, adapter_paths)
        windows = {era: survey.window(self.dialect, era) for era in survey.eras}
        self._hidden = {
            era: _NEVER_SENT.union(f for f, v in _SENT_FROM.items() if not starts_from(window, v))
            for era, window in windows.items()
        }
        self._chained = {era for era, window in windows.items() if starts_from(window, "0.5.6")}

    def _must_agree(self, store: StoreEvent, block: Block) -> bool:
        """Hashes are chained from 0.5.6, but events are spelled alike up to 0.5.8."""
        if store.era not in self._chained and block.parent is None:
            request, size = Request(token_array(block.tokens)), store.event.block_size
            with suppress(ValueError):
                if any(scheme.keys(request, size) == [block.key] for scheme in _FIRST_CHAINED):
                    self._chained.add(store.era)
        return store.era in self._chained

    def _blocks(self, store: StoreEvent) -> Iterator[Block]:
        event, parent, size = store.event, store.parent, store.event.block_size
        scope = self._scope(event, self._hidden[store.era])
        for index, key in enumerate(store.keys):
            page = event.token_ids[index * size : (index + 1) * size]
            if isinstance(page[0], list):
                page = [*_unpaired(cast("list[list[int]]", page), parent is None)]
            tokens = cast("list[int]", page)
            yield Block(key, parent, tokens, scope, (), None, bool(event.mm_routing_spans))
            parent = key

    def _only_tokens_follow(self, event: Stored) -> bool:
        return not (isinstance(event.token_ids[0], list) or event.mm_routing_spans)

    def _scope(self, event: Stored, unknown: frozenset[str]) -> Scope:
        name = event.lora_name if isinstance(event.lora_name, str) else None
        path, salt = self._adapter_paths.get(name or ""), event.cache_salt or None
        if name:
            unknown = (unknown - {"lora_path"} if path else unknown | {"lora_path"}) - {"lora_name"}
        if event.mm_routing_spans or event.request_cache_salt not in (UNSET, None, salt):
            unknown |= {"salt"}  # The engine derived this salt, so it is not the request's.
        elif salt:
            unknown -= {"salt"}
        return event_scope(unknown, name, path, None, salt)


def _unpaired(pairs: list[list[int]], is_first: bool) -> list[int]:
    """The tokens that a page of bigrams adds to its parent's. A first page adds one more."""
    return [pairs[0][0]] * is_first + [second for _, second in pairs]
