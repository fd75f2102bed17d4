"""Reads a long prompt with the C extension, so that Python parses only the rest of its line."""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kvaudit.core import kernel
from kvaudit.core.request import Request
from kvaudit.files import limits
from kvaudit.files.errors import PARSE_ERRORS

_LONG_BYTES = 512
_LONG_ARRAY = re.compile(rb"\[[0-9][0-9, ]{40}")
_MARK = [secrets.randbits(32), secrets.randbits(32)]
_MARK_TEXT = b"%d,%d" % tuple(_MARK)


def parse_long(line: bytes, parse: Callable[[bytes], Request]) -> Request | None:
    """What `parse(line)` gives, sooner. None if the line must be parsed whole.

    The first long array of ids is cut out, and two random ids are put in its place. If those come
    back as the prompt, the array was the prompt, wherever in the line it lay.
    """
    if not (kernel.IN_USE and _LONG_BYTES < len(line) <= limits.MAX_TOKENS):
        return None
    if not (found := _LONG_ARRAY.search(line)):
        return None
    start, end = found.start() + 1, line.find(b"]", found.end())
    if end < 0 or not (prompt := kernel.native.parse_tokens(memoryview(line)[start:end])):
        return None
    try:
        request = parse(line[:start] + _MARK_TEXT + line[end:])
    except PARSE_ERRORS:
        return None
    if request.tokens[: request.prompt_length].tolist() != _MARK:
        return None
    tokens = np.frombuffer(prompt, np.uint32)
    if request.output_length:
        tokens = np.concatenate((tokens, request.tokens[len(_MARK) :]))
    return None if request.media or request.digests else replace(request, tokens=tokens)
