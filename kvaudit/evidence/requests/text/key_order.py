"""Measures cache misses from JSON key order, by rendering a request in another request's order."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from kvaudit.core.request import Location, common_length
from kvaudit.core.scope import Scope
from kvaudit.evidence.requests.lines import ReadOptions
from kvaudit.evidence.requests.tally import TextTally
from kvaudit.evidence.requests.text import endpoints, protocol
from kvaudit.evidence.requests.text.parser import BodyParser, line_digest
from kvaudit.evidence.requests.text.protocol import ChatRequest, Unrenderable
from kvaudit.evidence.requests.text.renderer import Chat, Renderer
from kvaudit.files.text import Piece

JsonPath = tuple[str | int, ...]

MOST_PAIRS = 256
_PATHS_TRIED = 32
_ROW = np.dtype([("content", "<u8"), ("order", "<u8"), ("line", "<u8")])
_SCHEMA_KEY = re.compile(r"[A-Za-z_$][\w$-]{0,63}", re.ASCII)
_SCHEMA_DATA = ("const", "default", "enum", "example", "examples")
_MESSAGE_KEYS = ("content", "tool_calls", "function", "arguments")


class LoggedChat(NamedTuple):
    request: ChatRequest
    scope: Scope
    location: Location


class Reordering(NamedTuple):
    scope: Scope
    locations: tuple[Location, Location]
    paths: tuple[str, ...]
    """Paths of the objects whose key order changed the tokens. Safe to print."""
    recomputed: int
    """Tokens that the later request would have shared with the earlier one, in the same order."""


class Pairs(NamedTuple):
    lines: list[tuple[int, int]]
    """The `line_digest`s of an earlier and a later request that differ only in key order."""
    over_limit: int
    """How many pairs of key orders were over the limit."""


class KeyOrder(NamedTuple):
    found: tuple[Reordering, ...] = ()
    notes: tuple[str, ...] = ()


def key_order(pieces: Iterable[Piece], options: ReadOptions, tally: TextTally) -> KeyOrder:
    if options.tokenizer is None or not tally.order_digests:
        return KeyOrder()
    lines, over_limit = pairs(tally.order_digests, MOST_PAIRS)
    wanted = {digest for pair in lines for digest in pair}
    read: dict[int, LoggedChat] = {}
    for piece in pieces if wanted else ():
        parser = BodyParser(piece.file, options)
        for number, line in piece.lines():
            if (digest := line_digest(line)) in wanted:
                wanted.remove(digest)
                location = Location(piece.file, number)
                found = parser.body(line, location)
                if found and isinstance(request := endpoints.parse(found[0]), protocol.ChatRequest):
                    read[digest] = LoggedChat(request, found[1].scope, location)
        if not wanted:
            break
    renderer = Renderer(options.tokenizer)
    compared = (compare(renderer, read[a], read[b]) for a, b in lines if a in read and b in read)
    note = (
        f"Requests differ in JSON key order in {MOST_PAIRS + over_limit:,} ways. Only the first "
        f"{MOST_PAIRS} were examined."
    )
    return KeyOrder(tuple(filter(None, compared)), (note,) if over_limit else ())


def pairs(rows: bytes | bytearray, most: int) -> Pairs:
    """Picks up to `most` pairs of lines, one for each pair of key orders before any repeats."""
    table = np.frombuffer(rows, _ROW)
    _, firsts, group = np.unique(table["content"], return_index=True, return_inverse=True)
    others = np.flatnonzero(table["order"] != table["order"][firsts][group])
    _, new = np.unique(table[["content", "order"]][others], return_index=True)
    later = np.sort(others[new])
    earlier = firsts[group[later]]

    turns: Counter[tuple[int, int]] = Counter()
    turn = np.empty(len(later), np.int64)
    for number, kind in enumerate(zip(*table["order"][[earlier, later]], strict=True)):
        turn[number] = turns[kind]
        turns[kind] += 1
    chosen = np.sort(np.argsort(turn, kind="stable")[:most])
    lines = zip(*table["line"][[earlier[chosen], later[chosen]]].tolist(), strict=True)
    return Pairs(list(dict.fromkeys(lines)), max(len(turns) - most, 0))


def compare(renderer: Renderer, earlier: LoggedChat, later: LoggedChat) -> Reordering | None:
    """Returns None unless key order alone shortened the shared prefix."""
    if earlier.scope.namespace != later.scope.namespace:
        return None
    rules = renderer.rules[0]
    reference, chat = renderer.chat(earlier.request, rules), renderer.chat(later.request, rules)

    def text(unchanged: JsonPath | None = None) -> str:
        return renderer.text(Chat(*_in_order_of(reference, chat, (), unchanged)))

    try:
        as_sent, aligned = renderer.text(chat), text()
        if as_sent == aligned:
            return None
        first = renderer.tokens(renderer.text(reference), earlier.request, rules)
        before, after = (
            common_length(first, renderer.tokens(t, later.request, rules))
            for t in (as_sent, aligned)
        )
        if after <= before:
            return None
        tried = list(islice(_reordered(reference, chat, ()), _PATHS_TRIED))
        paths = [path for path in tried if text(path) != aligned] or tried[:1]
    except Unrenderable:
        return None
    shown = tuple(dict.fromkeys(map(_shown, paths)))
    return Reordering(later.scope, (earlier.location, later.location), shown, after - before)


def _common_steps(reference: Any, value: Any) -> list[Any]:
    """The keys or indexes that both have, in the reference's order."""
    if isinstance(reference, dict) and isinstance(value, dict) and reference.keys() == value.keys():
        return list(reference)
    if isinstance(reference, list | Chat) and isinstance(value, list | Chat):
        return list(range(min(len(reference), len(value))))
    return []


def _reordered(reference: Any, value: Any, path: JsonPath) -> Iterator[JsonPath]:
    steps = _common_steps(reference, value)
    if steps and isinstance(value, dict) and steps != list(value):
        yield path
    for step in steps:
        yield from _reordered(reference[step], value[step], (*path, step))


def _in_order_of(reference: Any, value: Any, path: JsonPath, unchanged: JsonPath | None) -> Any:
    steps = _common_steps(reference, value)
    if not steps:
        return value
    made = {
        step: _in_order_of(reference[step], value[step], (*path, step), unchanged) for step in steps
    }
    if not isinstance(value, dict):
        return [*made.values(), *value[len(made) :]]
    return {key: made[key] for key in value} if path == unchanged else made


def _shown(path: JsonPath) -> str:
    """Formats a path in a `Chat` with the body's names. Stops where keys are the client's data."""
    part, *steps = path
    if Chat._fields[int(part)] == "messages":
        ends = [n for n, step in enumerate(steps) if isinstance(step, str)]
        ends = [n for n in ends if steps[n] not in _MESSAGE_KEYS or "arguments" in steps[:n]]
        steps = ["messages", *steps[: min(ends, default=len(steps))]]
    elif steps[0] == "documents":
        steps = steps[:2]
    elif steps[0] == "tools":
        ends = [
            n for n, s in enumerate(steps) if s in _SCHEMA_DATA and steps[n - 1] != "properties"
        ]
        steps = steps[: min(ends, default=len(steps)) + 1]
    else:
        steps = ["chat_template_kwargs", steps[0]]  # a variable that the template names
    return "".join(
        f"[{step}]" if isinstance(step, int) else f".{step if _SCHEMA_KEY.fullmatch(step) else '*'}"
        for step in steps
    )[1:]
