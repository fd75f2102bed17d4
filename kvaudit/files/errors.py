"""Turns a parser's or the system's failure into one line that quotes nothing from the input."""

from __future__ import annotations

import errno
import re

import msgspec

from kvaudit.core.errors import InputError, KvauditError, OperationFailed


class Malformed(ValueError):
    """What is wrong with a record, in words that are safe to print. The reader adds the place."""


PARSE_ERRORS = (ValueError, msgspec.DecodeError, RecursionError)
"""All that reading one record can raise. Pass these to `bad_input`, and raise it `from None`."""

_WRONG_PATH = {errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.ELOOP}

# msgspec names types and declared fields, except in the messages that this does not match.
_MISMATCH = re.compile(
    r"(?P<cause>Expected `.*?|Object missing required field `\w+`|\w+(?: value)? out of range)"
    r"(?: - at `\$\.?(?P<path>[\w.\[\]]*)`)?"
)


def bad_input(place: object, error: BaseException) -> InputError:
    """`place` is a file or a `Location`."""
    return InputError(f"{place}: {_cause(error)}")


def unreadable(file: object, error: OSError) -> KvauditError:
    kind = InputError if error.errno in _WRONG_PATH else OperationFailed
    return kind(f"{file}: cannot be read: {error.strerror or 'input/output error'}")


def _cause(error: BaseException) -> str:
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
    position = re.search(r"\(byte (\d+)\)$", str(error))
    return f"not valid JSON near byte {position[1]}" if position else "not valid JSON"
