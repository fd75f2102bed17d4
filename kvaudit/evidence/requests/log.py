"""One or more files and folders, read as one log."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from random import Random
from types import MappingProxyType
from typing import NamedTuple, TypeVar

from kvaudit.core.errors import InputError
from kvaudit.core.request import Request
from kvaudit.evidence.requests.lines import Reading
from kvaudit.evidence.requests.record import FieldMap
from kvaudit.evidence.requests.tally import FileTally, Tally
from kvaudit.evidence.requests.text.key_order import KeyOrder, key_order
from kvaudit.evidence.requests.text.parser import parser_for
from kvaudit.evidence.requests.text.renderer import Tokenizer
from kvaudit.files.errors import CutShort
from kvaudit.files.records import record_pieces
from kvaudit.files.source import files_in
from kvaudit.files.text import Piece, TextInput

T = TypeVar("T")

_BATCH_BYTES = 1 << 20


class Parsed(NamedTuple):
    requests: list[Request]
    tally: Tally


@dataclass(frozen=True, repr=False)
class Batch:
    """A few megabytes of a log, not yet parsed, that can be sent to another process."""

    piece: Piece
    reading: Reading
    cut: str | None = None
    """In place of lines: how the file stops short, if bad lines are skipped."""

    @property
    def size(self) -> int:
        return len(self.piece.data)

    def parse(self) -> Parsed:
        if self.cut:
            lost = FileTally(skipped=1, first_skipped=self.cut, has_object=True)
            return Parsed([], Tally({self.piece.file: lost}))
        parser = parser_for(self.piece.file, self.reading)
        return Parsed(list(parser.requests(self.piece.lines())), parser.tally)


class RequestLog:
    """Can be read as often as needed, and keeps nothing from one reading to the next.

    `adapter_paths` gives a `lora_path`, by `lora_name`, to the lines that have none. `fields`
    gives the paths of fields that the log spells in its own way. With `tokenizer`, a line may be
    an OpenAI request body.
    """

    def __init__(
        self,
        paths: Sequence[str | Path],
        *,
        adapter_paths: Mapping[str, str] = MappingProxyType({}),
        fields: Mapping[str, str] = MappingProxyType({}),
        skip_bad_lines: bool = False,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        self.fields = FieldMap.of(fields)
        self._reading = Reading(dict(adapter_paths), self.fields, skip_bad_lines, tokenizer)
        self._inputs = [TextInput(path) for path in files_in(paths)]

    @property
    def size(self) -> int | None:
        """Bytes of text in all. A pipe's or a compressed file's is known after one reading."""
        sizes = [text.size for text in self._inputs if text.size is not None]
        return sum(sizes) if len(sizes) == len(self._inputs) else None

    def batches(self) -> Iterator[Batch]:
        """Add up the tallies of their results, in order, and pass the sum to `require_logs`."""
        for text in self._inputs:
            try:
                yield from (
                    Batch(piece, self._reading) for piece in record_pieces(text, _BATCH_BYTES)
                )
            except CutShort as error:
                if not self._reading.skip_bad_lines:
                    raise
                yield Batch(Piece(text.label, 1, b""), self._reading, str(error))

    def parsed(self, tally: Tally) -> Iterator[list[Request]]:
        """Each batch's requests, parsed in this process and counted into `tally`."""
        for batch in self.batches():
            requests, own = batch.parse()
            tally.add(own)
            yield requests
        tally.require_logs()

    def requests(self, tally: Tally | None = None) -> Iterator[Request]:
        for requests in self.parsed(tally or Tally()):
            yield from requests

    def key_order(self, tally: Tally) -> KeyOrder:
        """`tally` is that of a whole reading. It says which lines to read again, if any."""
        return key_order((batch.piece for batch in self.batches()), self._reading, tally.text)

    def sample(self, count: int) -> list[Request]:
        """Up to `count` requests from all over the log, in its order; the same ones every time."""
        try:
            return [
                request
                for file, line in _spread(self._lines(), count)
                for request in parser_for(file, self._reading).requests([line])
            ]
        except InputError:
            for _ in self.parsed(Tally()):  # The fault to report is the first one.
                pass
            raise

    def _lines(self) -> Iterator[tuple[str, tuple[int, bytes]]]:
        """Parses the first of each file, so that a huge one that is no log is refused at once."""
        file = None
        for piece in (batch.piece for batch in self.batches()):
            for line in piece.lines():
                if piece.file != file:
                    file = piece.file
                    list(parser_for(file, self._reading).requests([line]))
                yield piece.file, line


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
