"""Takes the names out of the lines that `ls`, `find`, `du` and `aws s3 ls` print."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from kvaudit.core.request import Location
from kvaudit.files.errors import refused
from kvaudit.files.text import Piece

IsEntry = Callable[[bytes], bool]
"""Whether some engine stores a page under this name."""

HAS_COLUMNS = (
    "has other columns or quotes beside a stored name, as in CSV, and kvaudit cannot tell where "
    "the name starts and ends. List one name a line, as `find . -type f` does. If all of the line "
    "is the name, start it with ./"
)

_SIZE = rb"\d+(?:[.,]\d+)?[kKMGT]?"
_MODE = rb"[-rwxsStT]{9}[.+@]?"
_DAY = rb"\d{4}-\d\d-\d\d"
_MONTH = rb"[^\d\s]\S*"
_DATE = (
    rb"(?:%b \d\d:\d\d(?::[\d.]+(?: [-+]\d{4})?)?" % _DAY  # long-iso and full-iso
    + rb"|(?:%b +\d\d?|\d\d?\.? %b) +(?:\d\d:\d\d|\d{4}))" % (_MONTH, _MONTH)
)
_OWNERS_TO_DATE = rb"%b +\d+ .{1,200}? %b +%b " % (_MODE, _SIZE, _DATE)
_LONG = rb"(?:l%b(?P<link>.+?) -> .*|[-dbcps]%b(?P<name>.+))" % (_OWNERS_TO_DATE, _OWNERS_TO_DATE)
_ROOT = rb"(?:\.{0,2}/|\w+://)"

# Each pattern, and whether the tool writes a space in a name as `\ `.
_LINES = tuple(
    (re.compile(pattern), escapes)
    for pattern, escapes in (
        (rb"(?: *%b )?%b" % (_SIZE, _LONG), False),  # ls -l, also with -i or -s
        (rb" *\d+ +%b %b" % (_SIZE, _LONG), True),  # find -ls
        (rb"%b [\d:]{8} +[\d.]+(?: Bytes?| [KMGT]iB)? (?P<name>.+)" % _DAY, False),  # aws s3 ls
        (rb" *%b\t(?P<name>[^\t]+)" % _SIZE, False),  # du
        # find -printf '%s %p\n', where the number cannot be the start of a folder's name
        (rb" *%b +(?P<name>%b.*|[^/ ]*\.[a-z]*)" % (_SIZE, _ROOT), False),
        (rb"(?:total %b|Total Objects: \d+| *Total Size: [^/]*)(?P<name>)" % _SIZE, False),
    )
)

_COLUMN_BYTES = b" \t,;|\x1b\xa0"
"""Text without any of these bytes has no columns."""
_ESCAPE = re.compile(rb'\\(?:([0-3][0-7]{2})|([\\ "]))')
_COLOUR = re.compile(rb"\x1b\[[\d;]*[mK]")
_NO_BREAK_SPACE = "\xa0".encode()
_SEPARATOR = re.compile(rb"[ \t,;|]+")
_CELL = re.compile(rb"""[^\s\xa0,;|"']+""")
_CUTS_TRIED = 16
_NEWLINE = ord("\n")
_COLUMN_AHEAD = re.compile(rb"\t|[ ,;|]%b" % _ROOT)
"""No path has this: a tab, or the start of another path."""
_COLUMN_FIRST = re.compile(
    rb"""
    \d+/\d+/\d+[ ,]                     # a date with slashes
    | [^/]*(?:[,;|]|\ \ )               # cells, or padding
    | (?:[^/]*\ )?                      # a word that is a number but no year, a mode or a digest
      (?:(?!20[0-3]\d\ )\[?\d[^/ ]* | .%b | [0-9a-f]{32,})\x20
    """
    % _MODE,
    re.VERBOSE,
)
"""Text before the first slash that is more likely a column than a folder's name."""
_NUMBERED_FOLDER = re.compile(rb"(\d{1,9}) [^/]+")
_FOLDERS_KEPT = 1000
_SHAPE = bytes.maketrans(b"123456789abcdef", b"0" * 15)


def name_lines(pieces: Iterable[Piece], is_entry: IsEntry) -> Iterator[bytes]:
    """Each piece as `find` would print it. Refuses columns that no pattern reads."""
    remover, is_plain = _ColumnRemover(is_entry), True
    for piece in pieces:
        if is_plain := is_plain and remover.is_plain(piece.data):
            yield piece.data
            continue
        names = []
        lines = piece.data.removesuffix(b"\n").split(b"\n")
        for number, line in enumerate(lines, piece.first_line):
            if (name := remover.name(line)) is None:
                raise refused(Location(piece.file, number), HAS_COLUMNS)
            names.append(name)
        yield b"\n".join(names) + b"\n"


def has_a_name_in_a_column(line: bytes, is_entry: IsEntry) -> bool:
    return any(map(is_entry, _CELL.findall(line)[:_CUTS_TRIED]))


class _ColumnRemover:
    def __init__(self, is_entry: IsEntry) -> None:
        self._is_entry = is_entry
        self._heading = b""
        """The folder of the names that follow, in the output of `ls -R`."""
        self._follows_gap = True
        self._numbered_folders: set[bytes] = set()

    def is_plain(self, data: bytes) -> bool:
        """Whether each line is a bare name. Of lines that differ only in hex, one is checked."""
        if b":" in data:  # as in every line of `s3://` names
            text = np.frombuffer(data, np.uint8)
            if (
                data.endswith(b":")
                or (text[np.flatnonzero(text[:-1] == ord(":")) + 1] == _NEWLINE).any()
            ):
                return False
        if not any(byte in data for byte in _COLUMN_BYTES):
            return True
        alike = dict(zip(data.translate(_SHAPE).split(b"\n"), data.split(b"\n"), strict=True))
        return all(
            self._without_columns(line) == line and not line.rstrip().endswith(b":")
            for line in alike.values()
        )

    def name(self, line: bytes) -> bytes | None:
        """Empty for a line that names no file. None for one with unknown columns."""
        follows_gap, self._follows_gap = self._follows_gap, not line.strip()
        name = self._without_columns(line)
        if name == line and line.rstrip().endswith(b":") and (follows_gap or b"/" in line):
            self._heading = line.strip()[:-1].removesuffix(b"/") + b"/"
            return b""
        if self._heading and name and b"/" not in (last := name.strip().removeprefix(b"./")):
            return b"" if last in (b"", b".", b"..") else self._heading + last
        return name

    def _without_columns(self, line: bytes) -> bytes | None:
        line = _COLOUR.sub(b"", line) if b"\x1b" in line else line
        trimmed = line.rstrip()
        for pattern, escapes in _LINES:
            if match := pattern.fullmatch(trimmed):
                name = match[match.lastgroup or 0]
                name = _ESCAPE.sub(_unescaped, name) if escapes else name
                # With `./`, a space at the start of the name stays in it.
                name = b"./" + name.removeprefix(b"./")
                return None if self._has_columns(name) else name
        # A line such as `7 days` names a folder, unless its number could be a folder's size.
        match = _NUMBERED_FOLDER.fullmatch(line)
        if match and int(match[1]) % 512 and len(self._numbered_folders) < _FOLDERS_KEPT:
            self._numbered_folders.add(line)
        return None if self._has_columns(line.strip(b" \t")) else line

    def _has_columns(self, line: bytes) -> bool:
        """Whether the line parses as a name although only its last part is the stored name."""
        line = line.replace(_NO_BREAK_SPACE, b" ")
        if not (_SEPARATOR.search(line) and self._is_entry(line)):
            return False
        cuts = list(_SEPARATOR.finditer(line))
        if not any(self._is_entry(line[cut.end() :]) for cut in cuts[-_CUTS_TRIED:]):
            return False  # the separators are all inside a salt or a tag
        first, slash, _ = line.partition(b"/")
        return bool(
            not slash
            or _COLUMN_AHEAD.search(line)
            or (_COLUMN_FIRST.match(line) and first not in self._numbered_folders)
            or any(self._is_entry(line[: cut.start()]) for cut in cuts[:_CUTS_TRIED])
        )


def _unescaped(escape: re.Match[bytes]) -> bytes:
    return escape[2] or bytes([int(escape[1], 8)])
