"""Names as listings have them: repeated, or put in upper case by a database or a spreadsheet."""

from __future__ import annotations

import re
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from kvaudit.core.entries import Entries, Form
from kvaudit.core.numbering import Numbering
from kvaudit.stores.layout import Layout, Site
from kvaudit.stores.named import Sorter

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


class _Spellings:
    """The names of some rows, with no object for each."""

    def __init__(self) -> None:
        self._rows, self._bounds, self._text = array("q"), array("q", [0]), bytearray()

    def add(self, row: int, name: str) -> None:
        self._rows.append(row)
        self._text += name.encode(errors="surrogateescape")
        self._bounds.append(len(self._text))

    def get(self, row: int) -> str | None:
        at = bisect_left(self._rows, row)
        if at == len(self._rows) or self._rows[at] != row:
            return None
        return self._text[self._bounds[at] : self._bounds[at + 1]].decode(errors="surrogateescape")


@dataclass(repr=False, eq=False)
class _Listed(Entries):
    spellings: _Spellings = field(default_factory=_Spellings)
    rows: np.ndarray | None = None
    """Where each entry was among the names, if some were repeats."""

    def name_as_given(self, entry: int) -> str:
        row = entry if self.rows is None else int(self.rows[entry])
        return self.spellings.get(row) or self.name(entry)


class AnyCaseSorter(Sorter):
    def __init__(self, layout: Layout, known: Sequence[Layout], only: str | None) -> None:
        super().__init__(layout, known, only)
        self._spellings = _Spellings()

    def _parse(self, name: str) -> tuple[Form, bytes] | None:
        if parsed := super()._parse(name):
            return parsed
        if parsed := super()._parse(lowered(name)):
            self._spellings.add(len(self._form), name)
        return parsed

    def site(self, root: Path | None) -> Site:
        entries = super().site(root).entries
        rows = _first_mentions(entries)
        kept = slice(None) if rows is None else rows
        columns = entries.keys[kept], entries.form[kept], entries.forms, entries.damaged[kept]
        return Site(_Listed(*columns, self._spellings, rows), root)


def _first_mentions(entries: Entries) -> np.ndarray | None:
    """None if no name repeats, which a sort of one word a name nearly always shows."""
    words = entries.keys.view(np.uint64)
    brief = np.sort(words[:, 0] + entries.form.astype(np.uint64))
    if (brief[1:] != brief[:-1]).all():
        return None
    names = Numbering(words=words.shape[1] + 1)
    numbers = names.number(np.column_stack((words, entries.form.astype(np.uint64))))
    return np.asarray(np.unique(numbers, return_index=True)[1])
