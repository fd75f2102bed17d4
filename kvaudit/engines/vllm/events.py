"""vLLM's events. Its `extra_keys` are untagged, so each item is known by its place."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, cast

from msgspec import UNSET

from kvaudit.core.records import EventStream, Releases
from kvaudit.core.request import Media
from kvaudit.core.scope import Scope
from kvaudit.evidence.events.history import Block, BlockHistory, event_scope
from kvaudit.evidence.events.reader import BatchReader, StoreEvent
from kvaudit.evidence.events.senders import Dialect, Survey, starts_from
from kvaudit.evidence.events.wire import Batch, Stored, in_own_pool

_IN_EVERY_ARRAY = {
    "medium": "0.10.2",
    "lora_name": "0.14",
    "extra_keys": "0.17",
    "group_idx": "0.20",
    "kv_cache_spec_kind": "0.22",
}
_WHEN_SET = {
    "locality": "0.26",
    "ownership": "0.29",
    "session_id": "0.30",
    "lookahead_token_ids": "0.33",
}
_FULL_ATTENTION = {None, "full_attention", "mla_attention", "sink_full_attention"}
_MEDIA_DIGEST = re.compile(r"(?:.+:)?[0-9a-f]{64}")
_SALT = frozenset({"salt"})


class _Salt(NamedTuple):
    value: Any = None
    known: bool = True


class VllmReader(BatchReader):
    engine = "vllm"
    is_tree = False
    dialect = Dialect(
        releases={
            "array": Releases(before="0.24"),
            "map": Releases("0.24"),
            "negative": Releases(before="0.10.2"),
            "bytes": Releases("0.10.2"),
            **{field: Releases(since) for field, since in _IN_EVERY_ARRAY.items()},
            **{f"array without {f}": Releases(before=v) for f, v in _IN_EVERY_ARRAY.items()},
            **{f"map with {field}": Releases(since) for field, since in _WHEN_SET.items()},
        },
        never=frozenset({"bigrams", "digests", "array with cache_salt"}),
        foreign=frozenset(
            {"cache_salt", "request_cache_salt", "mm_routing_spans"}
            | {"mm_keys", "map with an unnamed adapter"}
        ),
    )

    def __init__(
        self, history: BlockHistory, survey: Survey, adapter_paths: Mapping[str, str]
    ) -> None:
        super().__init__(history, survey, adapter_paths)
        self._has_full_attention = bool(survey.kinds & _FULL_ATTENTION)
        self._bare_media = {
            era for era in survey.eras if not starts_from(survey.window(self.dialect, era), "0.19")
        }
        # Up to 0.23 a large block's hash is its small blocks' hashes joined. Keep the last one.
        bytes_per_token = {width / size for width, size in survey.shapes}
        self._joins = len(bytes_per_token) == 1 < len(survey.shapes) and self._width in (16, 32)

    def read(self, batches: Iterable[Batch], senders: Mapping[str, Releases]) -> EventStream:
        stream = super().read(batches, senders)
        short_keys = stream.live.shape[1] == 8 and senders["vllm"].before != "0.10.2"
        return replace(stream, short_keys=short_keys)

    def _keys(self, hashes: Sequence[int | bytes]) -> list[bytes]:
        keys = super()._keys(hashes)
        return [key[-self._width :] for key in keys] if self._joins and self._width else keys

    def _is_preferred(self, event: Stored) -> bool:
        kind = event.kv_cache_spec_kind or None
        return kind in _FULL_ATTENTION or not self._has_full_attention

    def _must_agree(self, store: StoreEvent, block: Block) -> bool:
        """Lookahead shifts a record's tokens, and an offload tier may leave it out."""
        if in_own_pool(store.event) or store.event.lookahead_token_ids:
            return True
        return "lookahead_token_ids" not in self._survey.traits

    def _allows_token_mismatch(self, store: StoreEvent) -> bool:
        """Sliding-window and Mamba groups leave out the hashes of the blocks that they skip."""
        event = store.event
        if event.kv_cache_spec_kind:
            return event.kv_cache_spec_kind not in _FULL_ATTENTION
        # Blocks are skipped from 0.14, which added `lora_name`. Kinds came only with 0.22.
        blocks, rest = divmod(len(event.token_ids), event.block_size or 1)
        return event.lora_name is not UNSET and not rest and blocks > len(event.block_hashes)

    def _blocks(self, store: StoreEvent) -> Iterator[Block]:
        event, parent, size = store.event, store.parent, store.event.block_size
        adapter = self._adapter(event)
        extra_keys = event.extra_keys or []
        extras = [_without_adapter(items, event) for items in extra_keys[:2]]
        if parent is None:
            salt = _take_salt(extras, store.era in self._bare_media)
        else:
            salt = _inherited_salt(self._history.scope(store.pool, parent), adapter)
        scope = _with_salt(adapter, salt)

        for index, key in enumerate(store.keys):
            if 2 <= index < len(extra_keys):
                extras.append(_without_adapter(extra_keys[index], event))
            tokens = cast("list[int]", event.token_ids[index * size : (index + 1) * size])
            ahead = event.lookahead_token_ids[index] if event.lookahead_token_ids else []
            # A record holds the tokens that its key adds to its parent's, lookahead included.
            held_above = 0 if parent is None else len(ahead)
            if ahead:
                tokens = (tokens + ahead)[held_above:]
            items = extras[index] if extras else ()
            media = _media(items, size, held_above) if items else ()
            hides_more = len(media) < len(items)
            yield Block(key, parent, tokens, scope, media, None, hides_more, size)
            parent = key

    def _only_tokens_follow(self, event: Stored) -> bool:
        rest, usual = (event.extra_keys or [])[1:], [event.lora_name] if event.lora_name else None
        return rest.count(usual) == len(rest) and not event.lookahead_token_ids

    def _adapter(self, event: Stored) -> Scope:
        name = event.lora_name if isinstance(event.lora_name, str) else None
        if name is None and event.lora_id is None:
            return event_scope(frozenset())
        path = self._adapter_paths.get(name or "")
        shown = {"lora_name": name, "lora_path": path, "lora_id": event.lora_id}
        unknown = frozenset(field for field, value in shown.items() if value is None)
        return event_scope(unknown, name, path, event.lora_id)


def salt_and_media(event: Stored) -> tuple[str | None, list[tuple[Media, ...]]]:
    """The salt, if the event starts a chain, and each block's media. For 0.19 on, no lookahead."""
    extras = [_without_adapter(items, event) for items in event.extra_keys or ()]
    salt = _take_salt(extras, False).value if event.parent_block_hash is None else None
    media = [_media(items, event.block_size, 0) for items in extras]
    return salt, media or [()] * len(event.block_hashes)


@lru_cache(maxsize=1 << 16)
def _with_salt(adapter: Scope, salt: _Salt) -> Scope:
    unknown = adapter.unknown if salt.known else adapter.unknown | _SALT
    return event_scope(unknown, salt=salt.value, **adapter.as_record())


def _without_adapter(items: list[Any] | None, event: Stored) -> list[Any]:
    """Items are known only by position, so all are unknown if the adapter is not first."""
    if not (items and event.lora_name):
        return list(items or ())
    return items[1:] if items[0] == event.lora_name else [None]


def _is_media(item: object) -> bool:
    match item:
        case [str(), int()]:
            return True
    return False


def _media(items: Sequence[Any], size: int, shift: int) -> tuple[Media, ...]:
    """No event says how long an input is. Each block that it reaches names it again."""
    return tuple(
        Media(name, offset - shift, max(size - offset, 1))
        for name, offset in filter(_is_media, items)
    )


def _take_salt(extras: list[list[Any]], bare_media: bool) -> _Salt:
    """Takes the salt out of a first block's items. Up to 0.18, media are bare strings as well."""
    if not extras:
        return _Salt(known=False)
    first = extras[0]
    strings = [item for item in first if isinstance(item, str)]
    if any(not isinstance(item, str | bytes) and not _is_media(item) for item in first):
        return _Salt(known=False)
    if not strings:
        return _Salt()
    last = strings[-1]
    if bare_media and len(extras) > 1 and last in extras[1] and strings.count(last) == 1:
        return _Salt()
    first.remove(last)
    return _Salt(last, known=not (bare_media and _MEDIA_DIGEST.fullmatch(last)))


def _inherited_salt(parent: Scope | None, adapter: Scope) -> _Salt:
    """The parent's salt, unless the parent is another adapter's block: then the two collided."""
    if parent is None or parent.namespace.adapter != adapter.namespace.adapter:
        return _Salt(known=False)
    return _Salt(parent.spelled("salt"), "salt" not in parent.unknown)
