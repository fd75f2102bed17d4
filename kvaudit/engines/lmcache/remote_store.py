"""The names that LMCache's in-process connectors give their objects in Redis, S3 and Mooncake."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from kvaudit.core.columns import Mask
from kvaudit.core.entries import Entries, Form
from kvaudit.core.scheme import Scheme
from kvaudit.engines.lmcache import names
from kvaudit.engines.lmcache.keys import Tagged
from kvaudit.engines.lmcache.mp_store import compressed
from kvaudit.engines.lmcache.store import HEADER_BYTES, Header, InProcessLayout, parse_header
from kvaudit.stores.layout import Sizes, Store, whole_sizes
from kvaudit.stores.remote.target import RemoteBackend
from kvaudit.stores.target import Destination, Upgrade

_HEADER, _BODY = "metadata", "kv_bytes"
"""How the two names of a pair end. LMCache looks up the header, and writes it last."""
_RANKS = re.compile(r"@[1-9][0-9]{0,3}@[0-9]{1,4}")
_VALKEY_CHANGES = (
    "From 0.4.3, LMCache's valkey:// connector keeps a chunk under one key, and does not read "
    "these pairs."
)


@dataclass(frozen=True, repr=False, kw_only=True)
class Key(names.Chunk):
    joint: str = ""
    """Before `half`: nothing, Valkey's `:`, or `}:` where the name starts with `{`."""
    half: str = ""

    def name(self, key: bytes) -> str:
        text = super().name(key).removesuffix(f".{names.REMOTE}")
        return f"{'{' * (self.joint == '}:')}{text}{self.joint}{self.half}"


@lru_cache(maxsize=4096)
def _form(chunk: names.Chunk, joint: str, half: str) -> Key | None:
    return Key(**vars(chunk), joint=joint, half=half) if _RANKS.fullmatch(chunk.ranks) else None


class RemoteLayout(InProcessLayout):
    title = "LMCache's in-process remote store"
    hash_pattern = ""
    shares_server = True

    def sample_form(self, scheme: Scheme, suffix: str) -> None:
        return None

    def parse_as(self, name: str, untyped: names.Spelling) -> tuple[Form, bytes] | None:
        joint = half = ""
        if name.endswith((_HEADER, _BODY)):
            name, half = name[: -len(_HEADER)], name[-len(_HEADER) :]
            if name.startswith("{") and name.endswith("}:"):
                name, joint = name[1:-2], "}:"
            elif name.endswith(":"):
                name, joint = name[:-1], ":"
        parsed = names.parse_file("", f"{name}.{names.REMOTE}", untyped)
        form = parsed and _form(parsed[0], joint, half)
        return (form, parsed[1]) if parsed and form else None

    def settle(self, entries: Entries) -> Entries:
        """A tag may end in `metadata`, or in `:`. The other names show if that is so."""
        entries = super().settle(entries)
        keys = _keys(entries.forms)
        halves = [key for key in keys if key.half]
        has_pairs = len({key.half for key in halves}) > 1 or not all(k.suffix for k in halves)
        has_no_joints = any(not key.joint for key in halves)

        def settled(key: Key) -> Key:
            if key.joint == "}:" or not key.suffix:
                return key
            if not has_pairs:
                return replace(key, suffix=key.suffix + key.joint + key.half, joint="", half="")
            return replace(key, suffix=key.suffix + key.joint, joint="") if has_no_joints else key

        return replace(entries, forms=list(map(settled, keys)))

    def unfinished(self, name: str) -> None:
        return None

    def leftover(self, name: str) -> None:
        return None

    def other_halves(self, forms: Sequence[Form]) -> Sequence[Form]:
        other = {_HEADER: _BODY, _BODY: _HEADER, "": ""}
        return [replace(key, half=other[key.half]) for key in _keys(forms)]

    def body_of(self, name: str) -> str | None:
        return name.removesuffix(_HEADER) + _BODY if name.endswith(_HEADER) else None

    def view(self, store: Store, scheme: Scheme) -> Scheme:
        """In a bucket, tags that differ only in `/` and `_` share an object."""
        if not (isinstance(scheme, Tagged) and _is_flat(store)):
            return scheme
        viewed = copy(scheme)
        viewed.respell = names.flatten
        return viewed

    def damaged(self, store: Store, sizes: Sizes) -> Mask:
        wrong, headers = sizes <= 0, _rows_of(store, _HEADER)
        bodies = self.partners(store.entries)
        for row, head in zip(headers.tolist(), _read_heads(store, headers), strict=True):
            if head is not None and bodies is not None and bodies[row] >= 0:
                # End to end, a pair is what the fs connector writes to one file.
                wrong[row] |= self.header_size(head, sizes[row] + sizes[bodies[row]]) != sizes[row]
        return wrong

    def short(self, store: Store, sizes: Sizes) -> Mask:
        """A pair's header has shown whether it is whole."""
        classes = self.classes(store)
        odd: Mask = (sizes != whole_sizes(classes, sizes)) & ~compressed(classes, store, sizes)
        odd[_rows_of(store, _HEADER)] = odd[_rows_of(store, _BODY)] = False
        return odd

    def headers(self, store: Store, rows: np.ndarray) -> Iterator[tuple[int, Header | None]]:
        for row, head in zip(rows.tolist(), _read_heads(store, rows), strict=True):
            if head is not None:
                yield row, parse_header(head)

    def destination(self, store: Store, upgrade: Upgrade) -> Destination:
        plain = super().destination(store, upgrade)
        respell = names.flatten if _is_flat(store) else str
        is_late = (upgrade.new.release or (0, 4, 3)) >= (0, 4, 3)
        is_unread = is_late and any(key.joint for key in _keys(store.forms))
        return replace(
            plain,
            reform=lambda form, suffix: plain.reform(form, respell(suffix)),
            warnings=(*plain.warnings, *[_VALKEY_CHANGES] * is_unread),
        )


def _keys(forms: Sequence[Form]) -> list[Key]:
    return [form for form in forms if isinstance(form, Key)]


def _rows_of(store: Store, half: str) -> np.ndarray:
    fits = np.array([key.half == half for key in _keys(store.forms)], np.bool_)
    return np.flatnonzero(fits[store.entries.form])


def _read_heads(store: Store, rows: np.ndarray) -> Sequence[bytes | None]:
    """For either half of a pair, its header."""
    if not isinstance(store.backend, RemoteBackend):
        return [None] * len(rows)
    spelled = map(store.entries.name, rows.tolist())
    wanted = [name[: -len(_BODY)] + _HEADER if name.endswith(_BODY) else name for name in spelled]
    return store.backend.server.read(wanted, 0, HEADER_BYTES)


def _is_flat(store: Store) -> bool:
    """Whether `/` is spelled `_`. A listing shows only if it is not."""
    if isinstance(store.backend, RemoteBackend):
        return store.backend.server.is_bucket
    return not any(key.half or "/" in key.model + key.suffix for key in _keys(store.forms))
