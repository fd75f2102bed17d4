"""The lines of a ledger, version 1, and how a request becomes one."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, Any

import msgspec
import numpy as np

from kvaudit.core.columns import Table
from kvaudit.core.request import NO_PRODUCER, Producer, Request
from kvaudit.core.scheme import MissingField, Scheme
from kvaudit.core.scope import ADAPTER_FIELDS, Scope
from kvaudit.evidence.ledger.key import Key, with_secrets
from kvaudit.files.fields import ScopeFields
from kvaudit.files.limits import MAX_BLOCK_SIZE, MAX_TOKENS

FORMAT = "kvaudit-ledger"
VERSION = 1
COUNT_WIDTH = 20
"""The header pads its counts to this width, so that the tap can raise them in place."""
CONTENT_BYTES = 8

_Count = Annotated[int, msgspec.Meta(ge=0)]
_Length = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
_Seconds = Annotated[float, msgspec.Meta(ge=-62_135_596_800, lt=253_402_300_800)]
"""The years 1 to 9999."""
_Number = Annotated[int, msgspec.Meta(ge=1)]


class Header(msgspec.Struct, frozen=True):
    schemes: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)]
    """Each is a `Scheme.key_label`. The oldest comes first."""
    block_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_BLOCK_SIZE)]
    key_id: str
    requests: _Count
    dropped: _Count = 0
    """Records that the tap could not write."""
    tokens: bool = False
    """Whether any scheme's keys can be computed from the records' tokens, as for a log."""
    also_tried: tuple[str, ...] = ()
    """Schemes that the records have trials of, but no keys."""

    def line(self) -> bytes:
        fields = {"format": FORMAT, "version": VERSION, **msgspec.structs.asdict(self)}
        counts = (
            f', "{name}": {fields.pop(name):{COUNT_WIDTH}}' for name in ("requests", "dropped")
        )
        end = "".join(counts)
        return f"{json.dumps(fields)[:-1]}{end}}}\n".encode()


class DigestedScope(msgspec.Struct):
    fields: ScopeFields
    """In the request's order, with a digest in place of each secret."""
    names: list[tuple[int | str, int | str]]
    """Pairs of a digest and the adapter or model that it stands for. A salt may equal one."""
    trials: list[str | None]
    """A `Key.trial` for each of the header's `schemes`, and then for each of `also_tried`."""


class Head(msgspec.Struct, gc=False):
    """What every line after the header has. The tap's line at admission has nothing else."""

    n: _Number
    scope: msgspec.Raw
    """A `DigestedScope`."""
    salt: str | None = None
    tokens: msgspec.Raw = msgspec.Raw()
    """Only with KVAUDIT_TAP_TOKENS=1. So is `salt`."""
    media: bool = False
    """At admission: whether the request has media or embeddings."""
    prompt_tokens: _Length | None = None
    """Every record has it."""
    streamed: bool = False
    """Whether the input came in parts. The engine may have cached tokens that it later cut off."""
    unconfirmed: bool = False
    """Whether the engine's keys differ from those that kvaudit computes."""


class Record(Head, gc=False):
    time: _Seconds | None = None
    request_id: str | None = None
    tenant: str | None = None
    cached_tokens: Annotated[int, msgspec.Meta(ge=0, lt=2**31)] | None = None
    producer: Producer = NO_PRODUCER
    content: bytes = b""
    """A keyed digest of each block's prefix."""
    chains: list[bytes] = []
    """Each distinct chain of block keys, concatenated."""
    keys: list[list[_Count]] = []
    """For each scheme, its index into `chains`.

    The first list is for the request as it was sent. Any others are for `Scope.stripped`.
    """
    refused: dict[int, tuple[str | None, str]] = {}
    """By a scheme's index, the field that it missed, if any, and why it gave no keys."""


class Encoder:
    """Turns requests into a ledger's lines. `numbered` then adds each line's `n`."""

    def __init__(
        self,
        key: Key,
        schemes: Sequence[Scheme],
        block_size: int,
        also_tried: Sequence[Scheme] = (),
    ) -> None:
        self.key, self.schemes, self.block_size = key, schemes, block_size
        self._tried = *schemes, *also_tried
        self._contents = key.contents(block_size)

    def admission(self, scope: Scope, **more: Any) -> bytes:
        """It has no trials, because the engine waits for it. In vLLM a salt can only collide with
        an adapter's name, which `names` shows."""
        return _unnumbered(self._scope_fields(scope, None, with_trials=False) | more)

    def converted(self, request: Request) -> bytes:
        """A gateway may have dropped a field, so this also lists the keys with fields left out."""
        refused: dict[int, tuple[str | None, str]] = {}
        keys = [self._keys(request, refused)]
        for scope in request.scope.stripped.values():
            keys.append(self._keys(replace(request, scope=scope), {}))
        return self._record(request, keys, {"refused": refused or None})

    def served(self, request: Request, own: bytes, **more: Any) -> bytes:
        """`own` are the engine's keys. If the first scheme gives others, only those are listed."""
        keys = self._keys(request, {})
        if keys[0] != own:
            keys = [own, *[b""] * (len(keys) - 1)]
            more["unconfirmed"] = True
        return self._record(request, [keys], more)

    def _keys(self, request: Request, refused: dict[int, tuple[str | None, str]]) -> list[bytes]:
        keys = [b""] * len(self.schemes)
        for column, scheme in enumerate(self.schemes):
            try:
                keys[column] = scheme.key_matrix(request, self.block_size).tobytes()
            except ValueError as error:
                missing = error.field if isinstance(error, MissingField) else None
                refused[column] = missing, str(error)
        return keys

    def _record(self, request: Request, keys: list[list[bytes]], more: dict[str, Any]) -> bytes:
        blocks = max(
            len(chain) // scheme.key_size
            for each in keys
            for chain, scheme in zip(each, self.schemes, strict=True)
        )
        chains: Table[bytes] = Table()
        fields = {
            **request.serving._asdict(),
            **self._scope_fields(request.scope, request.producer.model),
            "producer": None if request.producer == NO_PRODUCER else request.producer,
            "prompt_tokens": request.prompt_length,
            **more,
            "keys": [list(map(chains.id, each)) for each in keys],
            "chains": chains.values,
            "content": self._contents([request], np.array([blocks], np.int32)).tobytes(),
        }
        return _unnumbered(fields)

    @lru_cache(maxsize=1 << 12)  # noqa: B019 - a process has few encoders, and they are small
    def _scope_fields(
        self, scope: Scope, model: str | None, with_trials: bool = True
    ) -> dict[str, Any]:
        names = scope.get("lora_name"), scope.get("lora_id"), model
        digested = {
            "fields": with_secrets(scope, self.key.value).as_record(),
            "names": [(self.key.value(n), n) for n in names if isinstance(n, int | str)],
            "trials": [self.key.trial(scheme, scope) for scheme in self._tried if with_trials],
        }
        adapter = {name: scope.get(name) for name in ADAPTER_FIELDS}
        return adapter | {"scope": msgspec.Raw(msgspec.json.encode(digested))}


def numbered(n: int, line: bytes) -> bytes:
    """`n` comes first, so that a torn line still shows it."""
    return b'{"n":%d,%b\n' % (n, line)


def _unnumbered(fields: dict[str, Any]) -> bytes:
    given = {name: v for name, v in fields.items() if v is not None and v is not False}
    return msgspec.json.encode(given)[1:]
