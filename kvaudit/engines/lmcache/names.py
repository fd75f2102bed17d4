"""In-process names: `[<fmt>@]<model>@<world>@<worker>@<hash>[@<dtype>][@<layer>][@K%V...]`."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote

from kvaudit.core.entries import Form
from kvaudit.core.scheme import Scheme

DISK, CONNECTOR = "pt", "data"
GDS = ("kvcache.safetensors", "weka1")
REMOTE = "remote"
"""Stands in for the extension that a name in a server lacks."""
DASH, SEPARATOR = "-", "-SEP-"
AXES = ("KLNHD", "LNKHD", "LNHKD")
"""The orders in which a chunk's tensor may be stored."""


class Spelling(NamedTuple):
    """How names are written from one release on."""

    since: tuple[int, ...]
    has_fmt: bool = True
    decimal: bool = False
    has_dtype: bool = False


DIGEST = Spelling((0, 3, 1))
DECIMAL = Spelling((0, 3, 3), decimal=True)
HEX = Spelling((0, 3, 6))
TYPED = Spelling((0, 3, 10), has_dtype=True)
CURRENT = Spelling((0, 3, 13), has_fmt=False, has_dtype=True)

_OLDER_GENERATIONS = {
    "lmcache-0.3.1": (DIGEST,),
    "lmcache-0.3.3": (DECIMAL,),
    "lmcache-0.3.4": (DECIMAL, HEX, TYPED, CURRENT),
}

_FILE = re.compile(
    r"(.+?)(@[0-9]+@[0-9]+)@([0-9a-f]{64}|0|-?[1-9a-f][0-9a-f]{0,77})"
    r"(@[a-z][a-z0-9_]*|)(@[0-9]+|)(@.*%.*|)\.(data|pt|kvcache\.safetensors|weka1|remote)",
    re.DOTALL,
)
_FORMATS = ("vllm", "sgl", "huggingface")


def _spellings(scheme: Scheme) -> tuple[Spelling, ...]:
    return _OLDER_GENERATIONS.get(scheme.name, (CURRENT,))


def _slash(backend: str, spelling: Spelling) -> str:
    if backend in GDS or backend == REMOTE:
        return "/"  # GDS percent-encodes the whole key
    return SEPARATOR if backend == CONNECTOR and spelling.has_dtype else DASH


def flatten(text: str) -> str:
    """As the S3 connectors spell it."""
    return text.replace("/", "_")


def read_back(text: str, slash: str) -> str:
    """The text as it is read back from a name that has `slash` for `/`. A dash stays a dash."""
    spelled = text.replace("/", slash)
    return spelled if slash == DASH else spelled.replace(slash, "/")


@dataclass(frozen=True, repr=False, kw_only=True)
class Chunk(Form):
    spelling: Spelling
    number: str
    """What the hash is: `signed`, `unsigned` or `bytes`."""
    folder: str
    fmt: str
    model: str
    ranks: str
    dtype: str
    layer: str
    backend: str

    @property
    def slash(self) -> str:
        return _slash(self.backend, self.spelling)

    def name(self, key: bytes) -> str:
        value = int.from_bytes(key, "big", signed=self.number == "signed")
        digits = format(value, "d" if self.spelling.decimal else "x")
        digits = key.hex() if self.number == "bytes" else digits
        text = f"{self.fmt}{self.model}{self.ranks}@{digits}{self.dtype}{self.layer}{self.suffix}"
        if self.backend in GDS:
            # The folders come from the hash as Python prints it, which is decimal for an integer.
            shown = str(key if self.number == "bytes" else value)
            text = f"{shown[:2]}/{shown[2:4]}/{quote(text, safe='', errors='surrogateescape')}"
        return f"{self.folder}{text.replace('/', self.slash)}.{self.backend}"

    def allows(self, scheme: Scheme) -> bool:
        return super().allows(scheme) and self.spelling in _spellings(scheme)

    def spelling_under(self, scheme: Scheme) -> Spelling:
        known = _spellings(scheme)
        if release := scheme.release:
            return max((each for each in known if each.since <= release), default=known[0])
        return self.spelling if self.spelling in known else known[-1]

    def under(self, scheme: Scheme, suffix: str) -> Chunk:
        """The caller supplies the parts that the new spelling has and the old one lacks."""
        spelling = self.spelling_under(scheme)
        slash = _slash(self.backend, spelling)
        # A digest that is cut to an integer is unsigned; Python's own hash is signed.
        integer = "unsigned" if "algo" in scheme.options else "signed"
        return replace(
            self,
            key_size=scheme.key_size,
            suffix=read_back(suffix, slash),
            spelling=spelling,
            number=integer if scheme.key_size == 8 else "bytes",
            fmt=self.fmt if spelling.has_fmt else "",
            model=read_back(self.model, slash),
            dtype=self.dtype if spelling.has_dtype else "",
        )


def parse_chunk(name: str, untyped: Spelling = DECIMAL) -> tuple[Chunk, bytes] | None:
    folder, slash, file = name.rpartition("/")
    return parse_file(folder + slash, file, untyped) if file.endswith((".data", ".pt")) else None


def parse_file(folder: str, file: str, untyped: Spelling = DECIMAL) -> tuple[Chunk, bytes] | None:
    """`untyped` is the spelling of a name without a dtype whose hash can be decimal or hex."""
    match = _FILE.fullmatch(file)
    if match is None:
        return None
    head, ranks, digits, dtype, layer, tags, backend = match.groups()
    first, has_more, _ = head.partition("@")
    if dtype:
        spelling = TYPED if has_more and first in _FORMATS else CURRENT
    elif not has_more:
        return None
    elif len(digits) == 64 and digits[0] != "-":
        spelling = DIGEST
    elif digits.lstrip("-").isdigit():
        spelling = DECIMAL if len(digits.lstrip("-")) > 16 else untyped
    else:
        spelling = HEX
    try:
        number, key = _hash(digits, spelling)
    except OverflowError:
        return None
    parts = folder, head, ranks, dtype, layer, tags, backend
    return _form(len(key), spelling, number, parts), key


def _hash(digits: str, spelling: Spelling) -> tuple[str, bytes]:
    if len(digits) == 64 and digits[0] != "-" and not spelling.decimal:
        return "bytes", bytes.fromhex(digits)
    value = int(digits, 10 if spelling.decimal else 16)
    if value < 2**63:
        return "signed", value.to_bytes(8, "big", signed=True)
    # vLLM's earliest algorithms gave 256-bit integers. No scheme explains those entries.
    return "unsigned", value.to_bytes(8 if value < 2**64 else 32, "big")


@lru_cache(maxsize=4096)
def _form(key_size: int, spelling: Spelling, number: str, parts: tuple[str, ...]) -> Chunk:
    folder, head, ranks, dtype, layer, tags, backend = parts
    slash = _slash(backend, spelling)
    fmt = head[: head.index("@") + 1] if spelling.has_fmt else ""
    return Chunk(
        key_size,
        read_back(tags, slash),
        spelling=spelling,
        number=number,
        folder=folder,
        fmt=fmt,
        model=read_back(head.removeprefix(fmt), slash),
        ranks=ranks,
        dtype=dtype,
        layer=layer,
        backend=backend,
    )


def unfinished(name: str) -> str | None:
    """LMCache writes a file under its name with `.tmp` after the ending, or in place of it."""
    stem = name.removesuffix(".tmp")
    if stem == name:
        return None
    return stem if stem.endswith((".data", ".pt")) else f"{stem}.data"
