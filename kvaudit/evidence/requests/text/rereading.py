"""Reads again the few requests that may differ in key order, since no tokens were kept."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from kvaudit.core.request import Location
from kvaudit.evidence.requests.lines import Reading
from kvaudit.evidence.requests.text import protocol
from kvaudit.evidence.requests.text.order import Reordering, Spelled, compare
from kvaudit.evidence.requests.text.parser import BodyParser
from kvaudit.evidence.requests.text.renderer import Renderer
from kvaudit.evidence.requests.text.spellings import line_digest, pairs
from kvaudit.evidence.requests.text.tally import TextTally
from kvaudit.files.text import Piece

MOST_PAIRS = 256


class KeyOrder(NamedTuple):
    found: tuple[Reordering, ...] = ()
    notes: tuple[str, ...] = ()


def key_order(pieces: Iterable[Piece], reading: Reading, tally: TextTally) -> KeyOrder:
    if reading.tokenizer is None or not tally.spellings:
        return KeyOrder()
    lines, kinds_left = pairs(tally.spellings, MOST_PAIRS)
    wanted = {digest for pair in lines for digest in pair}
    read: dict[int, Spelled] = {}
    for piece in pieces if wanted else ():
        parser = BodyParser(piece.file, reading, reading.tokenizer)
        for number, line in piece.lines():
            if (digest := line_digest(line)) in wanted:
                wanted.remove(digest)
                location = Location(piece.file, number)
                found = parser.body(line, location)
                if found and isinstance(request := protocol.parse(found[0]), protocol.ChatRequest):
                    read[digest] = Spelled(request, found[1].scope, location)
        if not wanted:
            break
    renderer = Renderer(reading.tokenizer)
    compared = (compare(renderer, read[a], read[b]) for a, b in lines if a in read and b in read)
    note = (
        f"Only the first {MOST_PAIRS} ways in which requests differ in JSON key order were "
        f"examined, of {MOST_PAIRS + kinds_left:,}."
    )
    return KeyOrder(tuple(filter(None, compared)), (note,) if kinds_left else ())
