"""Takes names out of a listing's lines: many at once, or from among sizes, dates and owners."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kvaudit.core.columns import KeyBytes, Mask
from kvaudit.core.entries import Form
from kvaudit.core.request import Location
from kvaudit.files.errors import refused
from kvaudit.files.text import Piece
from kvaudit.stores.layouts import LAYOUTS

# Only where a layout has its hash: a model, a salt or a tag may be upper-case hex too.
_HASHES = (
    r"(?<![^/])H{3}/H{2}(?:_g[0-9]+)?/H{16,64}(?=\.bin\Z)",  # vLLM
    r"(?<![^/])H{32}(?=/[^/]+\.safetensors\Z)",  # its example connector
    r"(?<![^/])H{64}(?=(?:[._][^/]*)?\.bin\Z)",  # SGLang
    r"@0[xX]H{8,}(?:@H{1,8})?@H{16,64}(?=(?:@[^/]*)?\.data\Z)",  # LMCache's L2
    r"@[0-9]+@[0-9]+@-?H+(?=(?:@[^/]*)?\.(?:data|pt)\Z)",  # LMCache in process
    r"/t[0-9]+b[0-9]+/H{32}\Z",  # TensorRT-LLM's Mooncake connector
)
_HASH = re.compile("|".join(_HASHES).replace("H", "[0-9a-fA-F]"))


def lowered(name: str) -> str:
    """The name as its engine wrote it."""
    return _HASH.sub(lambda match: match[0].lower(), name, count=1)


_NOT_HEX = 0xFF
_NIBBLES = bytes(b"0123456789abcdef".find(byte) & _NOT_HEX for byte in range(256))


class Lines:
    """Text, and where each of its lines is."""

    def __init__(self, data: bytes) -> None:
        self.data = data if data.endswith(b"\n") else data + b"\n"
        self._bytes = np.frombuffer(self.data, np.uint8)
        self.ends = np.flatnonzero(self._bytes == ord("\n"))
        self.starts = np.append(0, self.ends[:-1] + 1)

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, row: int) -> bytes:
        return self.data[self.starts[row] : self.ends[row]]

    def matrix(self, rows: np.ndarray, width: int) -> np.ndarray:
        return np.asarray(sliding_window_view(self._bytes, width)[self.starts[rows]])


@dataclass(frozen=True, repr=False, eq=False)
class Template:
    form: Form
    text: np.ndarray
    digit: np.ndarray
    """By column: which hex digit of the key it holds, or -1. The last ones spell the whole key."""

    @classmethod
    def of(cls, form: Form, lead: str) -> Template:
        """For a form that spells its key in hex, at full width."""

        def spell(digits: np.ndarray) -> np.ndarray:
            key = (digits[::2] << 4 | digits[1::2]).astype(np.uint8).tobytes()
            return np.frombuffer((lead + form.name(key)).encode(errors="surrogateescape"), np.uint8)

        places = np.arange(2 * form.key_size)
        text, nibble = spell(places * 0), np.frombuffer(_NIBBLES, np.uint8).astype(np.int64)
        digit = nibble[spell(places >> 4)] << 4 | nibble[spell(places & 15)]
        return cls(form, text, np.where(text != spell(places * 0 + 1), digit, -1))

    @property
    def fixed_parts(self) -> list[bytes]:
        return np.where(self.digit < 0, self.text, ord("\n")).tobytes().split(b"\n")

    def read(self, lines: Lines, among: Mask) -> tuple[np.ndarray, KeyBytes]:
        """The rows that are names of this form, and their keys."""
        width = len(self.text)
        rows = np.flatnonzero(among & (lines.ends - lines.starts == width))
        if not len(rows):
            return rows, np.empty((0, self.form.key_size), np.uint8)
        names, varying = lines.matrix(rows, width), np.flatnonzero(self.digit >= 0)
        repeats, whole = np.split(varying, [-2 * self.form.key_size])
        digits = names[:, whole[0] : whole[-1] + 1].tobytes().translate(_NIBBLES)
        nibbles = np.frombuffer(digits, np.uint8).reshape(len(rows), -1)

        wrong = (names ^ self.text) * (self.digit < 0)
        wrong[:, repeats] = names[:, repeats] ^ names[:, whole[self.digit[repeats]]]
        pairs = nibbles.view("<u2")
        keys = (pairs << 4 | pairs >> 8).astype(np.uint8)
        if _NOT_HEX not in digits and not wrong.any():
            return rows, keys
        fits = ~(wrong.any(axis=1) | (nibbles == _NOT_HEX).any(axis=1))
        return rows[fits], keys[fits]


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

_SIGNS = b" \t,;|\x1b\xa0"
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
"""Before the first slash, this is more likely a column than a folder's name."""
_NUMBERED_FOLDER = re.compile(rb"(\d{1,9}) [^/]+")
_FOLDERS_KEPT = 1000
_SHAPE = bytes.maketrans(b"123456789abcdef", b"0" * 15)


def name_lines(pieces: Iterable[Piece]) -> Iterator[bytes]:
    """Each piece as `find` would print it. Refuses columns that no pattern reads."""
    reader, is_plain = _Reader(), True
    for piece in pieces:
        if is_plain := is_plain and reader.is_plain(piece.data):
            yield piece.data
            continue
        names = []
        lines = piece.data.removesuffix(b"\n").split(b"\n")
        for number, line in enumerate(lines, piece.first_line):
            if (name := reader.name(line)) is None:
                raise refused(Location(piece.file, number), HAS_COLUMNS)
            names.append(name)
        yield b"\n".join(names) + b"\n"


def has_a_name_in_a_column(line: bytes) -> bool:
    return any(map(_is_entry, _CELL.findall(line)[:_CUTS_TRIED]))


class _Reader:
    def __init__(self) -> None:
        self._heading = b""
        """The folder of the names that follow, in the output of `ls -R`."""
        self._follows_gap = True
        self._numbered_folders: set[bytes] = set()

    def is_plain(self, data: bytes) -> bool:
        """Looks at one of all the lines that differ only in hex digits, and mostly at none."""
        if b":" in data:  # as in every line of `s3://` names
            text = np.frombuffer(data, np.uint8)
            if (
                data.endswith(b":")
                or (text[np.flatnonzero(text[:-1] == ord(":")) + 1] == _NEWLINE).any()
            ):
                return False
        if not any(sign in data for sign in _SIGNS):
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
        # A line such as `7 days` is a folder's own, unless its number could be a folder's size.
        match = _NUMBERED_FOLDER.fullmatch(line)
        if match and int(match[1]) % 512 and len(self._numbered_folders) < _FOLDERS_KEPT:
            self._numbered_folders.add(line)
        return None if self._has_columns(line.strip(b" \t")) else line

    def _has_columns(self, line: bytes) -> bool:
        """Whether the line would pass for a name, though a stored name is only its last part."""
        line = line.replace(_NO_BREAK_SPACE, b" ")
        if not (_SEPARATOR.search(line) and _is_entry(line)):
            return False
        cuts = list(_SEPARATOR.finditer(line))
        if not any(_is_entry(line[cut.end() :]) for cut in cuts[-_CUTS_TRIED:]):
            return False  # they are all in a salt or a tag
        first, slash, _ = line.partition(b"/")
        return bool(
            not slash
            or _COLUMN_AHEAD.search(line)
            or (_COLUMN_FIRST.match(line) and first not in self._numbered_folders)
            or any(_is_entry(line[: cut.start()]) for cut in cuts[:_CUTS_TRIED])
        )


def _unescaped(escape: re.Match[bytes]) -> bytes:
    return escape[2] or bytes([int(escape[1], 8)])


def _is_entry(text: bytes) -> bool:
    name = text.decode(errors="surrogateescape")
    return any(layout.parse(each) for each in (name, lowered(name)) for layout in LAYOUTS)
