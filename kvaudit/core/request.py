"""One request, reduced to what a key can depend on."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvaudit.core.scope import Scope

Tokens = NDArray[np.unsignedinteger[Any]]


class Location(NamedTuple):
    """A line of a file, counted from 1. In an event stream it is the number of a batch.

    With line 0 it is a place without lines, such as a server's route.
    """

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


class Media(NamedTuple):
    """An image or other input that fills `length` token slots from `offset`."""

    id: str
    offset: int
    length: int


class Producer(NamedTuple):
    """The inputs besides tokens and scope that decide a request's KV. Most keys leave them out.

    None means that the log does not give the value.
    """

    model: str | None = None
    """Also None if the log's model is just the name of the request's adapter."""
    weight_version: str | None = None
    prompt_embeds: str | None = None
    """A digest of the embeddings. So is `input_embeds`."""
    input_embeds: str | None = None


NO_PRODUCER = Producer()


class Serving(NamedTuple):
    """What the evidence says about how a request was served. No key or status depends on it."""

    tenant: str | None = None
    """A label to show. It is never one of its own request's secrets."""
    request_id: str | None = None
    cached_tokens: int | None = None
    """How many of the prompt's tokens the engine served from cache."""
    time: float | None = None
    """Unix seconds."""


NO_SERVING = Serving()


def token_array(ids: Sequence[int]) -> Tokens:
    """32 bits a token where they fit, else 64. Raises OverflowError outside 0..2^64-1."""
    try:
        return np.frombuffer(array("I", ids), np.uint32)
    except OverflowError:
        return np.frombuffer(array("Q", ids), np.uint64)


def common_length(first: Tokens, second: Tokens) -> int:
    """How many leading tokens the two share."""
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())


@dataclass(frozen=True, repr=False, eq=False, slots=True)
class Request:
    tokens: Tokens
    """The prompt and then the output, since decoded tokens fill blocks too."""
    scope: Scope = field(default_factory=Scope)
    media: tuple[Media, ...] = ()
    digests: Mapping[int, bytes] = field(default_factory=dict)
    """TensorRT-LLM's 32-byte media tokens, by position. Their slots in `tokens` hold 0."""
    output_length: int = 0
    """How many tokens at the end of `tokens` are output."""
    location: Location | None = None
    producer: Producer = NO_PRODUCER
    serving: Serving = NO_SERVING

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - self.output_length

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> Request:
        """The request of an already validated log record."""
        output = record.get("output_tokens") or ()
        slots = [*record["tokens"], *output]
        return cls(
            tokens=token_array([0 if isinstance(slot, Mapping) else slot for slot in slots]),
            scope=Scope.of(record),
            media=tuple(Media(m["id"], m["offset"], m["length"]) for m in record.get("mm") or ()),
            digests={
                position: bytes.fromhex(slot["digest"])
                for position, slot in enumerate(slots)
                if isinstance(slot, Mapping)
            },
            output_length=len(output),
        )

    def head(self, length: int) -> Request:
        """The request, cut to its first `length` tokens."""
        cut = len(self.tokens) - length
        if cut <= 0:
            return self
        return Request(
            self.tokens[:length],
            self.scope,
            tuple(item for item in self.media if item.offset < length),
            {position: digest for position, digest in self.digests.items() if position < length},
            max(self.output_length - cut, 0),
            self.location,
            self.producer,
            self.serving,
        )

    def __repr__(self) -> str:
        return f"Request({len(self.tokens)} tokens, {self.scope!r})"
