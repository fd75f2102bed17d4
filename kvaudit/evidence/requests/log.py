"""Reads one or more files and folders as one request log."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import chain, islice, pairwise
from pathlib import Path
from random import Random
from types import MappingProxyType
from typing import NamedTuple, TypeVar

from kvaudit.core import kernel
from kvaudit.core.errors import InputError
from kvaudit.core.request import Location, Request
from kvaudit.core.scope import Scope
from kvaudit.evidence.ledger.file import LedgerFile, is_ledger
from kvaudit.evidence.ledger.key import is_key_file
from kvaudit.evidence.requests.engine_logs import LogReader, is_engine_log, rewritten
from kvaudit.evidence.requests.lines import ReadOptions
from kvaudit.evidence.requests.record import FieldMap
from kvaudit.evidence.requests.tally import FileTally, Tally
from kvaudit.evidence.requests.text.key_order import KeyOrder, key_order
from kvaudit.evidence.requests.text.parser import BodyParser
from kvaudit.evidence.requests.text.renderer import Tokenizer
from kvaudit.files.errors import CutShort, refused
from kvaudit.files.records import record_pieces
from kvaudit.files.source import files_in
from kvaudit.files.text import Piece, TextInput

T = TypeVar("T")

_BATCH_BYTES = 1 << 20
_LONG_LINE_BYTES = 16 << 10
_NO_TOKENS = (
    "is a ledger without tokens, and they are needed here. Pass a request log, or the files of a "
    "tap that ran with KVAUDIT_TAP_TOKENS=1"
)


class Parsed(NamedTuple):
    requests: list[Request]
    tally: Tally


@dataclass(frozen=True, repr=False)
class Batch:
    """A few megabytes of a log, not yet parsed, that can be sent to another process."""

    piece: Piece
    options: ReadOptions
    cut: str | None = None
    """With --skip-bad-lines, the error of a truncated file. Such a batch has no lines."""
    unknown: Mapping[int, frozenset[str]] = field(default_factory=dict)
    """By line, the scope's fields that an engine's own log does not show."""
    gaps: Sequence[tuple[str, int]] = ()
    """All else that such a log lacks, each with its line."""

    @property
    def size(self) -> int:
        return len(self.piece.data)

    def parse(self) -> Parsed:
        if self.cut:
            lost = FileTally(skipped=1, first_skipped=self.cut, has_object=True)
            return Parsed([], Tally({self.piece.file: lost}))
        parser = BodyParser(self.piece.file, self.options)
        requests = list(parser.requests(self.piece.lines()))
        for gap, line in self.gaps:
            parser.tally.count_gap(gap, Location(self.piece.file, line))
        return Parsed(list(map(self._marked, requests)) if self.unknown else requests, parser.tally)

    def _marked(self, request: Request) -> Request:
        unknown = request.location and self.unknown.get(request.location.line)
        return replace(request, scope=Scope(request.scope.fields, unknown)) if unknown else request


class RequestLog:
    """A log that can be read any number of times, and caches nothing between reads.

    `adapter_paths` maps a `lora_name` to the `lora_path` for lines that have none. `fields` gives
    the paths of fields that the log names differently. With `tokenizer`, a line may be an OpenAI
    request body. `readers` read the engines' own logs.
    """

    def __init__(
        self,
        paths: Sequence[str | Path],
        *,
        adapter_paths: Mapping[str, str] = MappingProxyType({}),
        fields: Mapping[str, str] = MappingProxyType({}),
        skip_bad_lines: bool = False,
        tokenizer: Tokenizer | None = None,
        readers: Sequence[type[LogReader]] = (),
    ) -> None:
        self._readers = readers
        self.fields = FieldMap.of(fields)
        self._options = ReadOptions(dict(adapter_paths), self.fields, skip_bad_lines, tokenizer)
        self._inputs = [TextInput(path) for path in files_in(paths) if not is_key_file(path)]

    def split_ledgers(self) -> tuple[RequestLog, list[LedgerFile]]:
        """The log without the files that are ledgers, and those ledgers."""
        ledgers, log = list(filter(is_ledger, self._inputs)), copy(self)
        log._inputs = [text for text in self._inputs if text not in ledgers]
        return log, list(map(LedgerFile, ledgers))

    @property
    def size(self) -> int | None:
        """Total bytes of text. None until every pipe and compressed file has been read once."""
        sizes = [text.size for text in self._inputs if text.size is not None]
        return sum(sizes) if len(sizes) == len(self._inputs) else None

    def has_long_prompts(self) -> bool:
        """Whether the log begins with lines that the C extension does most of the work on."""
        if not (kernel.IN_USE and self.size) or self._options.tokenizer:
            return False
        head = next(self._inputs[0].chunks(), b"")
        return len(head) > _LONG_LINE_BYTES * head.count(b"\n")

    def batches(self) -> Iterator[Batch]:
        """The caller must add up the parsed batches' tallies in order, and call `require_logs`."""
        for text in self._inputs:
            try:
                yield from self._batches_of(text)
            except CutShort as error:
                if not self._options.skip_bad_lines:
                    raise
                yield Batch(Piece(text.label, 1, b""), self._options, str(error))

    def _batches_of(self, text: TextInput) -> Iterator[Batch]:
        if is_ledger(text):
            return self._ledger_batches(LedgerFile(text))
        rest = record_pieces(text, _BATCH_BYTES)
        first = list(islice(rest, 1))
        pieces = chain(first, rest)
        if not (first and is_engine_log(first[0], self._readers)):
            return (Batch(piece, self._options) for piece in pieces)
        parts = rewritten(pieces, self._readers, self.fields, text.label)
        return (Batch(piece, self._options, None, unknown, gaps) for piece, unknown, gaps in parts)

    def _ledger_batches(self, file: LedgerFile) -> Iterator[Batch]:
        """The records of a tap that wrote tokens are also those of a log."""
        label = file.text.label
        for line in file.survey():
            if not file.has_tokens:
                raise refused(label, _NO_TOKENS)
            if not line.record().unconfirmed:
                yield Batch(Piece(label, line.number, line.data), self._options)
        if lacking := file.gaps + len(file.unfinished) + file.unconfirmed:
            gap = f"Ledgers that lack the tokens of {lacking:,} of their requests"
            yield Batch(Piece(label, 1, b""), self._options, gaps=[(gap, 1)])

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
        """`tally` must come from a full read. It says which lines to read again, if any."""
        return key_order((batch.piece for batch in self.batches()), self._options, tally.text)

    def sample(self, count: int) -> list[Request]:
        """Up to `count` requests from all over the log, in its order; the same ones every time."""
        try:
            return [
                request
                for file, line in sample_evenly(self._lines(), count)
                for request in BodyParser(file, self._options).requests([line])
            ]
        except InputError:
            for _ in self.parsed(Tally()):  # Raises the log's first error, not the sample's.
                pass
            raise

    def _lines(self) -> Iterator[tuple[str, tuple[int, bytes]]]:
        """Parses each file's first line, so that a huge file that is not a log fails at once."""
        file = None
        for piece in (batch.piece for batch in self.batches()):
            for line in piece.lines():
                if piece.file != file:
                    file = piece.file
                    list(BodyParser(file, self._options).requests([line]))
                yield piece.file, line


def sample_evenly(items: Iterable[T], count: int) -> list[T]:
    """Picks one item from each of `count` equal ranges, in one pass over a stream of any length.

    The position in each range is random. With a fixed step, a log whose tenants take turns could
    show only one of them.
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
