"""SGLang's HiCache files: `<key>[.<pool>]<suffix>.bin`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from kvaudit.core.columns import Mask
from kvaudit.core.entries import Form
from kvaudit.core.scheme import Scheme
from kvaudit.stores.contents import Sizes, archive_is_whole, peek
from kvaudit.stores.layout import TEMPORARY, Layout, Site, leaving_behind
from kvaudit.stores.target import Destination, Upgrade

Release = tuple[int, ...]

RAW_PAGES: Release = (0, 5, 1)
MODEL_IN_NAME: Release = (0, 5, 2)
PAGE_FIRST: Release = (0, 5, 14)
DTYPE_IN_NAME: Release = (1, 0, 1)

_SPANS: dict[str, tuple[Release, Release]] = {"sglang-0.4.10": ((0, 4, 10), (0, 5, 19))}
_NEWEST_SPAN: tuple[Release, Release] = ((0, 5, 20), DTYPE_IN_NAME)

_FILE = re.compile(r"([0-9a-f]{64})([._].*|)\.bin", re.DOTALL)
_VLLM_FAN_OUT = re.compile(r"(?:^|/)[0-9a-f]{3}/[0-9a-f]{2}(?:_g\d+)?/$")
_TEMPORARY = re.compile(r"\.bin\.tmp\.[^/]*$|\.tmp$")
_NO_MODEL = re.compile(r"(?:_\d+_\d+)?")
_NAMES_DTYPE = re.compile(r"-dtype_|^_u[a-z0-9]*v\d+-[0-9a-f]{16}")


@dataclass(frozen=True, repr=False)
class Page(Form):
    folder: str = ""
    tail: str = ""
    """Pool, model and ranks. Each may hold `_`, so they are not taken apart."""

    @property
    def names_model(self) -> bool:
        return _NO_MODEL.fullmatch(self.tail) is None

    def name(self, key: bytes) -> str:
        return f"{self.folder}{key.hex()}{self.tail}.bin"

    def allows(self, scheme: Scheme) -> bool:
        return super().allows(scheme) and (self.names_model or _span(scheme)[0] < MODEL_IN_NAME)

    def under(self, scheme: Scheme, suffix: str) -> Page:
        return self


_form = lru_cache(maxsize=4096)(Page)


class SglangLayout(Layout):
    title = "SGLang's HiCache file store"
    engines = ("sglang",)
    spells_keys_in_hex = True

    def parse(self, name: str) -> tuple[Form, bytes] | None:
        folder, slash, file = name.rpartition("/")
        match = _FILE.fullmatch(file)
        if match is None or (not match[2] and _VLLM_FAN_OUT.search(folder + slash)):
            return None
        return _form(32, "", folder + slash, match[2]), bytes.fromhex(match[1])

    def leftover(self, name: str) -> str | None:
        return TEMPORARY if _TEMPORARY.search(name) else None

    def damaged(self, site: Site, sizes: Sizes) -> Mask:
        pages, entries = _pages(site), site.entries
        archives: dict[int, bool] = {}
        is_early = np.array([not page.names_model for page in pages], np.bool_)[entries.form]
        for row in np.flatnonzero(is_early & (sizes > 0)).tolist():
            if (whole := peek(site.root, entries.name(row), archive_is_whole)) is not None:
                archives[row] = not whole
        raw_sizes = sizes.copy()
        raw_sizes[list(archives)] = 0
        wrong = super().damaged(site, raw_sizes)
        wrong[list(archives)] = list(archives.values())
        # DeepSeek V4 keeps all of a page in side pools, and an empty file marks it.
        is_v4 = any(page.tail.startswith(".deepseek_v4") for page in pages)
        marks = [p.tail.endswith("_marker") or (is_v4 and p.tail[:1] == "_") for p in pages]
        may_be_empty = np.array(marks, np.bool_)
        may_be_empty[entries.form[sizes > 0]] = False
        wrong[may_be_empty[entries.form] & (sizes == 0)] = False
        return wrong

    def destination(self, site: Site, upgrade: Upgrade) -> Destination:
        plain, new = super().destination(site, upgrade), _span(upgrade.new, as_given=True)
        # A detected scheme that equals the new one is that very object, and has its release.
        old = _span(upgrade.old, as_given=upgrade.old is not upgrade.new)
        pages = _pages(site)
        obstacles: dict[Form, str] = {
            page: _NAMES_DIFFER
            for page in pages
            if (new[1] < MODEL_IN_NAME if page.names_model else new[0] >= MODEL_IN_NAME)
        }
        warnings, refusals = [], []
        for change, text in _page_changes(pages, upgrade):
            if old[1] < change <= new[0] or new[1] < change <= old[0]:
                refusals.append(text.format("This upgrade crosses"))
            elif old[0] < change <= new[1] or new[0] < change <= old[1]:
                warnings.append(text.format("This upgrade may cross"))
        if new[1] >= DTYPE_IN_NAME and not all(_NAMES_DTYPE.search(p.tail) for p in pages):
            warnings.append(_DTYPE_JOINS)
        cautious = replace(plain, warnings=tuple(warnings), refusals=tuple(refusals))
        return leaving_behind(obstacles, site, cautious)


def _pages(site: Site) -> list[Page]:
    return [form for form in site.forms if isinstance(form, Page)]


def _span(scheme: Scheme, *, as_given: bool = False) -> tuple[Release, Release]:
    """The first and the last release that the scheme can stand for."""
    if as_given and scheme.release:
        return scheme.release, scheme.release
    return _SPANS.get(scheme.name, _NEWEST_SPAN)


def _page_changes(pages: list[Page], upgrade: Upgrade) -> Iterator[tuple[Release, str]]:
    """The releases from which a file of the same name is read in another way."""
    if not all(page.names_model for page in pages):
        yield RAW_PAGES, _ARCHIVES_END
    if not upgrade.same_layout:
        yield PAGE_FIRST, _LAYOUT_CHANGES


_NAMES_DIFFER = (
    "SGLang's file names hold the model from 0.5.2 on, and not before, so pages cannot be renamed "
    "across that release."
)
_ARCHIVES_END = (
    "{} SGLang 0.5.1, where files changed from torch archives to raw bytes. Neither side can read "
    "the other's."
)
_LAYOUT_CHANGES = (
    "{} SGLang 0.5.14, where the default page layout changed from layer_first to page_first. "
    "Names and sizes stay the same, so pages from the other side would be read in the wrong "
    "order. Run the new release with the old one's --hicache-mem-layout, and pass --same-layout."
)
_DTYPE_JOINS = (
    "From 1.0.1, SGLang adds the KV dtype to the model in each name (as in "
    "_MODEL-dtype_bfloat16_0_1.bin), and misses these files until they are renamed so."
)
