"""Turns a parser's or the system's failure into one line that quotes nothing from the input."""

from __future__ import annotations

import errno
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from kvaudit.core.errors import InputError, KvauditError, OperationFailed


class Malformed(ValueError):
    """What is wrong with a record, in words that are safe to print. The reader adds the place."""


class CutShort(InputError):
    """A file ends early, as when its writer was killed. Everything before the end was read."""


PARSE_ERRORS = (ValueError, msgspec.DecodeError, RecursionError)
"""What parsing a record can raise. Pass these to `bad_input`, and raise it `from None`."""

_WRONG_PATH = {errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.ELOOP}

# These messages of msgspec name only types and declared fields. Others may quote the input.
_MISMATCH = re.compile(
    r"(?P<cause>Expected `.*?|Object missing required field `\w+`|\w+(?: value)? out of range)"
    r"(?: - at `\$\.?(?P<path>[\w.\[\]]*)`)?"
)
_POSITION = re.compile(r"\(byte (\d+)\)$")


def refused(place: object, cause: str, kind: type[InputError] = InputError) -> InputError:
    """`place` is a file or a `Location`."""
    return kind(f"{place}: {cause}")


def bad_input(place: object, error: BaseException) -> InputError:
    return refused(place, cause_of(error))


def bad_document(file: object, text: bytes, error: BaseException) -> InputError:
    """For JSON of many lines. A syntax error is reported with its line, not its byte."""
    if isinstance(error, json.JSONDecodeError):
        return refused(f"{file}:{error.lineno}", "not valid JSON")
    if position := _POSITION.search(str(error)):
        line = text.count(b"\n", 0, int(position[1])) + 1
        return refused(f"{file}:{line}", "not valid JSON")
    return bad_input(file, error)


def unreadable(file: object, error: OSError) -> KvauditError:
    kind = InputError if error.errno in _WRONG_PATH else OperationFailed
    return kind(f"{file}: cannot be read: {error.strerror or 'input/output error'}")


def system_cause(error: OSError) -> str:
    """Not the error's own text: that names a file, and a file's name can hold a salt."""
    return os.strerror(error.errno) if error.errno else type(error).__name__


@contextmanager
def reporting_disk_errors(place: object, advice: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OperationFailed(f"{place}: {system_cause(error)}. {advice}") from None


def cause_of(error: BaseException) -> str:
    if isinstance(error, Malformed):
        return str(error)
    if isinstance(error, UnicodeError) or "utf-8" in str(error).lower():
        return "not valid UTF-8"
    if isinstance(error, RecursionError):
        return "nested too deeply"
    if isinstance(error, msgspec.ValidationError):
        match = _MISMATCH.fullmatch(str(error))
        if match is None:
            return "a field has a value that is not allowed"
        cause = match["cause"][0].lower() + match["cause"][1:]
        return f"{match['path']}: {cause}" if match["path"] else cause
    if "truncated" in str(error):
        return "not valid JSON: it is cut short"
    position = _POSITION.search(str(error))
    return f"not valid JSON near byte {position[1]}" if position else "not valid JSON"
