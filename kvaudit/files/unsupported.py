"""Recognises the formats that kvaudit does not read, so that an error can name them."""

from __future__ import annotations

import re
from contextlib import suppress
from itertools import islice

from kvaudit.files.errors import PARSE_ERRORS
from kvaudit.files.objects import members, standardised

_UNPACK = "Unpack it first"
_EXPORT = "Export a log from it as JSON Lines, one object a row, or a listing as one name a line"

_FILES = (
    ("an Excel workbook", rb"PK\x03\x04.*(?:\[Content_Types\]\.xml|docProps/|xl/work)", _EXPORT),
    ("a zip archive", rb"PK(?:\x03\x04|\x05\x06|\x07\x08)", _UNPACK),
    ("a tar archive", rb".{257}ustar(?:\0|  \0)", _UNPACK),
    ("a 7z archive", rb"7z\xbc\xaf\x27\x1c", _UNPACK),
    ("a RAR archive", rb"Rar!\x1a\x07", _UNPACK),
    ("LZ4 data", rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18", _UNPACK),
    ("LZMA data", rb"\x5d\0\0", _UNPACK),
    ("lzip data", rb"LZIP\x01", _UNPACK),
    ("Snappy data", rb"\xff\x06\0\0sNaPpY", _UNPACK),
    ("Unix compress data", rb"\x1f\x9d", _UNPACK),
    ("a Parquet file", rb"PAR1\x15", _EXPORT),
    ("an Arrow file", rb"ARROW1\0|\xff{4}..\0\0.\0\0\0", _EXPORT),  # the second is a stream
    ("an Avro file", rb"Obj\x01", _EXPORT),
    ("an SQLite database", rb"SQLite format 3\0", _EXPORT),
)

_LINE_HEAD_BYTES = 4 << 10
_RECORD_STARTS_TRIED = 4
_RECORD_START = re.compile(rb'\{\s*"')
_LEDGER_LINE = re.compile(
    rb'\s*\{\s*(?:"format":\s*"kvaudit-ledger"|"n":.*"scope":\s*\{\s*"fields":)'
)
_TIME = re.compile(rb"\d\d:\d\d:\d\d|\b1\d{9}")
_TABLE_LINE = re.compile(
    rb"""
    sep=.$                                                   # Excel's first line
    | "?[a-z_][\w. -]*"? (?:[,;\t]\ ?"?[a-z_][\w.\ -]*"?)+ $ # column names
    | "?(?:\w*_)?(?:tokens|ids|prompt|body)"? $              # the name of the only column
    | (?:[^{[]*[,;\t])? "(?:\[\ ?\d|\{"")                    # a quoted list or object
    | (?:[^{[]*\t\[\ ?\d | \[[\d,\ ]+\]\t)                   # a list beside a tab
    """,
    re.VERBOSE | re.IGNORECASE,
)


def file_format(head: bytes) -> str | None:
    """Why a file that starts with `head` is refused, or None if it is not."""
    for kind, magic, advice in _FILES:
        if re.match(magic, head[:_LINE_HEAD_BYTES], re.DOTALL):
            return unread(kind, advice)
    return None


def unread(kind: str, advice: str = _UNPACK) -> str:
    return f"is {kind}, which kvaudit does not read. {advice}"


def line_format(line: bytes) -> str | None:
    """Why a line is not a JSON record, if the log's format is the cause. It quotes nothing."""
    line = line.strip(b" \r\n")
    head = line[:_LINE_HEAD_BYTES]
    if _LEDGER_LINE.match(head):
        return (
            "this is part of a ledger, and a ledger's header must be the first line of its file, "
            "with each record on one line. Use the file as it was written"
        )
    if _RECORD_START.match(head.lstrip()):
        return None
    for start in islice(_RECORD_START.finditer(head), _RECORD_STARTS_TRIED):
        with suppress(*PARSE_ERRORS):
            members(standardised(line[start.start() :]))
            prefix = "a timestamp" if _TIME.search(head, 0, start.start()) else "other text"
            return (
                f"the line has {prefix} before its JSON record. If that prefix holds no tenant or "
                "adapter, remove it from each line, as with sed 's/^[^{]*//'"
            )
    if _TABLE_LINE.match(head):
        return (
            f"this looks like {'TSV' if 9 in head else 'CSV'}, which kvaudit does not read. Export "
            "the rows as JSON Lines: one object a row, with the tokens as a list of numbers"
        )
    return None
