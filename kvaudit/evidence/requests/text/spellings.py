"""Finds requests that may differ in the order of their JSON keys, from a few digests of each.

A request has a row for each of some prefixes: its tools with its system messages, each message
with tool calls, and all of it. Rows with one meaning and two spellings make a pair.
"""

from __future__ import annotations

import json
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64, xxh3_64_digest

from kvaudit.core.scope import Namespace
from kvaudit.evidence.requests.text.renderer import Chat

_ROW = np.dtype([("meaning", "<u8"), ("spelling", "<u8"), ("line", "<u8")])
_PREAMBLE = ("system", "developer")


class Pairs(NamedTuple):
    lines: list[tuple[int, int]]
    """The `line_digest` of an earlier request, and of a later one that spells it otherwise."""
    kinds_left: int
    """Pairs of spellings that found no room."""


def line_digest(line: bytes) -> int:
    return int.from_bytes(xxh3_64_digest(line), "little")


def spellings(chat: Chat, namespace: Namespace, line: bytes) -> bytes:
    owner = repr((*namespace[:3], sorted(namespace.tags or ()))).encode(errors="replace")
    meaning, spelling = xxh3_64(owner), xxh3_64(owner)
    meaning.update(json.dumps(chat.variables, sort_keys=True).encode())
    has_order = is_due = any(isinstance(v, dict | list) for v in chat.variables.values())
    spelling.update(json.dumps(chat.variables).encode())
    prefixes = []
    for message in chat.messages:
        if is_due and message["role"] not in _PREAMBLE:
            prefixes.append(meaning.digest() + spelling.digest())
            is_due = False
        meaning.update(json.dumps(message, sort_keys=True).encode())
        if free := _free_form(message):
            spelling.update(json.dumps(free).encode())
            has_order = is_due = True
    if not has_order:
        return b""
    spelling.update(b"whole")
    prefixes.append(meaning.digest() + spelling.digest())
    digest = xxh3_64_digest(line)
    return b"".join(prefix + digest for prefix in prefixes)


def _free_form(message: dict[str, Any]) -> list[Any]:
    """The objects in it whose keys come in the client's order."""
    parts = message["content"] if isinstance(message["content"], list) else ()
    return [*message.get("tool_calls", ()), *(part for part in parts if len(part) > 2)]


def pairs(rows: bytes | bytearray, most: int) -> Pairs:
    """Each pair of spellings has a turn before any has a second."""
    table = np.frombuffer(rows, _ROW)
    _, firsts, group = np.unique(table["meaning"], return_index=True, return_inverse=True)
    others = np.flatnonzero(table["spelling"] != table["spelling"][firsts][group])
    _, new = np.unique(table[["meaning", "spelling"]][others], return_index=True)
    later = np.sort(others[new])
    earlier = firsts[group[later]]

    turns: Counter[tuple[int, int]] = Counter()
    turn = np.empty(len(later), np.int64)
    for number, kind in enumerate(zip(*table["spelling"][[earlier, later]], strict=True)):
        turn[number] = turns[kind]
        turns[kind] += 1
    chosen = np.sort(np.argsort(turn, kind="stable")[:most])
    lines = zip(*table["line"][[earlier[chosen], later[chosen]]].tolist(), strict=True)
    return Pairs(list(dict.fromkeys(lines)), max(len(turns) - most, 0))
