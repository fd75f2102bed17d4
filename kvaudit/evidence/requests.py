"""Request logs: JSON Lines, one request a line, streamed. See docs/formats.md."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from random import Random
from types import MappingProxyType
from typing import Literal, TypeVar, cast

import msgspec

from kvaudit.core.request import Location, Request, Tokens, token_array
from kvaudit.files.errors import PARSE_ERRORS, Malformed, bad_input
from kvaudit.files.fields import (
    MediaItem,
    ScopeFields,
    Slots,
    conflict,
    media_of,
    refuse_repeats,
    scope_of,
    split_digests,
)
from kvaudit.files.text import Piece, TextInput

T = TypeVar("T")

_PromptField = Literal["tokens", "prompt_token_ids", "token_ids", "input_ids"]
_PROMPT_FIELDS: tuple[_PromptField, ...] = ("tokens", "prompt_token_ids", "token_ids", "input_ids")


class _Record(ScopeFields, total=False):
    tokens: Slots | None
    prompt_token_ids: Slots | None
    token_ids: Slots | None
    input_ids: Slots | None
    output_tokens: Slots | None
    mm: list[MediaItem] | None


_DECODER = msgspec.json.Decoder(_Record)


@dataclass(frozen=True, repr=False)
class Batch:
    """A few megabytes of a log, not yet parsed, that can be sent to another process."""

    piece: Piece
    adapter_paths: dict[str, str]

    @property
    def size(self) -> int:
        return len(self.piece.data)

    def requests(self) -> Iterator[Request]:
        for number, line in self.piece.lines():
            yield _parse(line, Location(self.piece.file, number), self.adapter_paths)


class RequestLog:
    """One or more log files, read as one, as often as needed.

    `adapter_paths` gives a `lora_path`, by `lora_name`, to the lines that have none.
    """

    def __init__(
        self,
        paths: Sequence[str | Path],
        *,
        adapter_paths: Mapping[str, str] = MappingProxyType({}),
    ) -> None:
        self._inputs = [TextInput(path) for path in dict.fromkeys(map(str, paths))]
        self._adapter_paths = dict(adapter_paths)

    @property
    def size(self) -> int | None:
        """Bytes of text in all. A pipe's or a compressed file's is known after one reading."""
        sizes = [text.size for text in self._inputs if text.size is not None]
        return sum(sizes) if len(sizes) == len(self._inputs) else None

    def batches(self) -> Iterator[Batch]:
        return (Batch(piece, self._adapter_paths) for piece in self._pieces())

    def requests(self) -> Iterator[Request]:
        for batch in self.batches():
            yield from batch.requests()

    def sample(self, count: int) -> list[Request]:
        """Up to `count` requests from all over the log, in its order; the same ones every time."""
        lines = (
            (line, piece.file, number) for piece in self._pieces() for number, line in piece.lines()
        )
        return [
            _parse(line, Location(file, number), self._adapter_paths)
            for line, file, number in _spread(lines, count)
        ]

    def _pieces(self) -> Iterator[Piece]:
        for text in self._inputs:
            yield from text.pieces()


def _parse(line: bytes, location: Location, adapter_paths: Mapping[str, str]) -> Request:
    try:
        record = _DECODER.decode(line)
        refuse_repeats(line, record)
        prompt, output = _prompt(record), record.get("output_tokens") or []
        tokens, digests = _tokens(prompt + output if output else prompt)
        media = media_of(record.get("mm") or (), len(tokens), whole=True)
        scope = scope_of(record, adapter_paths)
    except PARSE_ERRORS as error:
        raise bad_input(location, error) from None
    return Request(tokens, scope, media, digests, len(output), location)


def _prompt(record: _Record) -> Slots:
    given = {name: slots for name in _PROMPT_FIELDS if (slots := record.get(name)) is not None}
    if not given:
        raise Malformed(f"no token ids: one of {', '.join(_PROMPT_FIELDS)} is required")
    prompt, *others = given.values()
    if any(other != prompt for other in others):
        raise conflict(given)
    return prompt


def _tokens(slots: Slots) -> tuple[Tokens, dict[int, bytes]]:
    try:
        return token_array(cast("list[int]", slots)), {}
    except (TypeError, OverflowError):
        ids, digests = split_digests(slots)
        return token_array(ids), digests


def _spread(items: Iterable[T], count: int) -> list[T]:
    """One item from each of `count` stretches, in one pass over a stream of unknown length.

    The place within a stretch is drawn, or a log whose tenants take turns would show only one.
    """
    if count <= 0:
        return []
    random = Random(0)
    kept: list[T] = []
    stretch, due = 1, 0
    for position, item in enumerate(items):
        if position == due:
            kept.append(item)
            if len(kept) == 2 * count:
                kept = [random.choice(kept[i : i + 2]) for i in range(0, len(kept), 2)]
                stretch *= 2
            due = len(kept) * stretch + random.randrange(stretch)
    edges = [i * len(kept) // count for i in range(count + 1)]
    return [random.choice(kept[start:end]) for start, end in pairwise(edges) if start < end]
