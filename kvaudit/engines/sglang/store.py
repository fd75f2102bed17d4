"""SGLang's HiCache files: `<key>[.<pool>]<suffix>.bin`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from kvaudit.core.columns import Mask
from kvaudit.core.entries import Entries, Form
from kvaudit.core.errors import InputError
from kvaudit.core.scheme import Scheme
from kvaudit.engines.sglang import keys
from kvaudit.stores.layout import (
    PARTIAL_PAGES,
    TEMPORARY,
    Layout,
    PageKind,
    Rank,
    Sizes,
    Store,
    archive_is_whole,
    leaving_behind,
)
from kvaudit.stores.target import Destination, Upgrade

Release = tuple[int, ...]

RAW_PAGES: Release = (0, 5, 1)
MODEL_IN_NAME: Release = (0, 5, 2)
PAGE_FIRST: Release = (0, 5, 14)
DTYPE_IN_NAME: Release = (1, 0, 1)

_SPANS: dict[str, tuple[Release, Release]] = {
    "sglang-0.4.10": ((0, 4, 10), (0, 5, 19)),
    "sglang-0.5.20": ((0, 5, 20), (0, 5, 23)),
}
_NEWEST_SPAN: tuple[Release, Release] = (DTYPE_IN_NAME, DTYPE_IN_NAME)

_FILE = re.compile(r"([0-9a-f]{64})([._].*|)\.bin", re.DOTALL)
_VLLM_FAN_OUT = re.compile(r"(?:^|/)[0-9a-f]{3}/[0-9a-f]{2}(?:_g\d+)?/$")
_TEMPORARY = re.compile(r"\.bin\.tmp\.[^/]*$|\.tmp$")
_UNFINISHED = re.compile(r"(.*\.bin)\.tmp(?:\.[^/]*)?", re.DOTALL)
_NO_MODEL = re.compile(r"(?:_\d+_\d+)?")
_UNIFIED = re.compile(r"_u[a-z0-9]*v\d+-[0-9a-f]{16}")
_POOL = re.compile(
    r"\.(?:deepseek_v4_c\d+|ernie55_mla|auxiliary_swa|draft_swa|[^_]*)"
    r"(?:_indexer)?(?:_scale|_rope|_state)?(?=_)"
)
_FORMAT = re.compile(r"-(?:unified-token-major|hnd|declared-[0-9a-f]{24})$")
_CONTEXT_RANKS = re.compile(r"(?:_cp\d+_\d+)?(?:_tp\d+_dcp\d+_\d+_page\d+)?$")
_PAIR = re.compile(r"_(\d{1,4})_(\d{1,4})$")
_DTYPE_MARK = "-dtype_"
_AXES = ("KNLHD", "KLNHD", "KHNLD")
"""page_first; layer_first and page_first_direct; page_head."""

_NAMES_DIFFER = (
    "SGLang's file names hold the model from 0.5.2 on, and not before, so pages cannot be renamed "
    "across that release."
)
_ARCHIVES_END = (
    "{} SGLang 0.5.1, where files changed from torch archives to raw bytes. Older and newer "
    "releases cannot read each other's files."
)
_LAYOUT_CHANGES = (
    "{} SGLang 0.5.14, where the default page layout changed from layer_first to page_first. Names "
    "and sizes stay the same, so the new release would load these pages with their values in the "
    "wrong order. Run the new release with the old one's --hicache-mem-layout, and pass "
    "--same-layout."
)
_DTYPE_NEEDED = (
    "SGLang 1.0.1 looks up only names that hold the KV dtype, and some sound pages have none in "
    "their name. Add the dtype that the old release ran with, using torch's name for it: for "
    "example --to sglang@1.0.1:dtype=bfloat16."
)
_DTYPE_UNREAD = "These names hold a KV dtype, so only SGLang 1.0.1 and later can find them."
_OTHER_DTYPE = "Names that already hold {} keep it. An engine that runs with {} will not find them."


@dataclass(frozen=True, repr=False)
class Page(Form):
    folder: str = ""
    pool: str = ""
    """A side pool, as in `.mamba`."""
    served: str = ""
    """`_` and the served model, with its page format. In a unified name, all after the key."""
    dtype: str = ""
    ranks: str = ""

    @property
    def tail(self) -> str:
        return f"{self.pool}{self.served}{self.dtype and _DTYPE_MARK}{self.dtype}{self.ranks}"

    @property
    def names_model(self) -> bool:
        return bool(self.pool or self.served)

    @property
    def is_unified(self) -> bool:
        return _UNIFIED.match(self.served) is not None

    @property
    def names_dtype(self) -> bool:
        """A unified name holds the dtype in its digest."""
        return bool(self.dtype) or self.is_unified

    @property
    def model(self) -> str | None:
        """A unified name shows none: its digest differs between the pools of one model."""
        return None if self.is_unified else _FORMAT.sub("", self.served)[1:] or None

    @property
    def rank(self) -> Rank | None:
        """The tensor-parallel rank. An MLA model's ranks share one file, which names none."""
        numbers = re.match(r"_(\d{1,4})_(\d{1,4})", self.ranks)
        rank = Rank(*map(int, numbers.groups())) if numbers else None
        return rank if rank and rank.number < rank.ranks else None

    def name(self, key: bytes) -> str:
        return f"{self.folder}{key.hex()}{self.tail}.bin"

    def allows(self, scheme: Scheme) -> bool:
        first, _ = _span(scheme)
        return (
            super().allows(scheme)
            and (self.names_model or first < MODEL_IN_NAME)
            and self.names_dtype == (first >= DTYPE_IN_NAME)
        )

    def under(self, scheme: Scheme, suffix: str) -> Page:
        if self.names_dtype or "dtype" not in scheme.options:
            return self
        return replace(self, dtype=scheme.options["dtype"])


@lru_cache(maxsize=4096)
def _form(folder: str, tail: str) -> Page:
    """Pool, model and ranks may all hold `_`, so this is a guess that `settle` corrects."""
    if _NO_MODEL.fullmatch(tail):
        return Page(32, "", folder, ranks=tail)
    if _UNIFIED.match(tail):
        return Page(32, "", folder, served=tail)
    pool = match[0] if (match := _POOL.match(tail)) else ""
    head = _without_ranks(tail[len(pool) :])
    served, mark, dtype = head.rpartition(_DTYPE_MARK)
    served, dtype = (served, dtype) if mark and dtype else (head, "")
    return Page(32, "", folder, pool, served, dtype, tail[len(pool) + len(head) :])


def _without_ranks(text: str) -> str:
    """The pipeline pair is `_size_rank`. The tensor-parallel pair before it is `_rank_size`."""
    text = _CONTEXT_RANKS.sub("", text)
    if (pair := _PAIR.search(text, 1)) and int(pair[1]) > max(int(pair[2]), 1):
        text = text[: pair.start()]
    if (pair := _PAIR.search(text, 1)) and int(pair[1]) < int(pair[2]):
        text = text[: pair.start()]
    return text


def _with_model(page: Page, models: Iterable[str]) -> Page:
    """The name parsed again, with the first of `models` that fits it."""
    if page.is_unified or not page.names_model:
        return page
    dtype = page.dtype and _DTYPE_MARK + page.dtype
    for served in models:
        pool, found, ranks = page.tail.rpartition(served + dtype)
        if found and bool(pool) == bool(page.pool) and _without_ranks("_" + ranks) == "_":
            return replace(page, pool=pool, served=served, ranks=ranks)
    return page


class SglangLayout(Layout):
    title = "SGLang's HiCache file store"
    engines = ("sglang",)
    spells_keys_in_hex = True
    hash_pattern = r"(?<![^/])H{64}(?=(?:[._][^/]*)?\.bin\Z)"

    def sample_form(self, scheme: Scheme, suffix: str) -> Form:
        _, release = _span(scheme, as_given=True)
        served = "_model" if release >= MODEL_IN_NAME else ""
        has_dtype = _span(scheme)[0] >= DTYPE_IN_NAME
        dtype = scheme.options.get("dtype", "bfloat16") if has_dtype else ""
        return Page(scheme.key_size, served=served, dtype=dtype, ranks="_0_2")

    def parse(self, name: str) -> tuple[Form, bytes] | None:
        folder, slash, file = name.rpartition("/")
        match = _FILE.fullmatch(file)
        if match is None or (not match[2] and _VLLM_FAN_OUT.search(folder + slash)):
            return None
        return _form(folder + slash, match[2]), bytes.fromhex(match[1])

    def settle(self, entries: Entries) -> Entries:
        """A dtype shows where a model's name ends. A name without a pool shows where it starts."""
        pages = _pages(entries)
        found = {page.served for page in pages if page.model and not page.pool}
        models = sorted(found, key=len, reverse=True)
        return replace(entries, forms=[_with_model(page, models) for page in pages])

    def leftover(self, name: str) -> str | None:
        return TEMPORARY if _TEMPORARY.search(name) else None

    def unfinished(self, name: str) -> str | None:
        return match[1] if (match := _UNFINISHED.fullmatch(name)) else None

    def is_nameless_temporary(self, name: str) -> bool:
        """From 0.5.20 a temporary file has a random name."""
        return re.search(r"(?:^|/)\.[0-9a-f]{32}\.tmp$", name) is not None

    def model(self, form: Form) -> str | None:
        return form.model if isinstance(form, Page) else None

    def rank(self, store: Store, form: Form) -> Rank | None:
        return form.rank if isinstance(form, Page) else None

    def page_kind(self, store: Store, form: Form) -> PageKind | str:
        assert isinstance(form, Page)
        if not form.tail:
            return PageKind("", _AXES)
        rank = form.rank
        if form.pool or rank is None or form.ranks != f"_{rank.number}_{rank.ranks}":
            return PARTIAL_PAGES
        return PageKind(form.model or "", _AXES, form.dtype or None, rank.number, rank.ranks)

    def new_scheme(self, store: Store, scheme: Scheme, *, is_default: bool) -> Scheme:
        have_dtype = [page.names_dtype for page in _pages(store)]
        applies = any(have_dtype) and (is_default or all(have_dtype))
        if not applies or scheme.name not in _SPANS:
            return scheme
        # Scripts pass sglang-0.5.20 for a 1.0.1 store, whose ordinary keys are the same.
        if scheme.name == "sglang-0.5.20" and not scheme.release:
            return keys.scheme("sglang-1.0.1", scheme.options)
        raise InputError(f"--to {scheme}: {_DTYPE_UNREAD} Pass --to sglang@1.0.1")

    def damaged(self, store: Store, sizes: Sizes) -> Mask:
        pages, entries = _pages(store), store.entries
        archives: dict[int, bool] = {}
        is_early = np.array([not page.names_model for page in pages], np.bool_)[entries.form]
        for row in np.flatnonzero(is_early & (sizes > 0)).tolist():
            if (whole := archive_is_whole(store, row, int(sizes[row]))) is not None:
                archives[row] = not whole
        raw_sizes = sizes.copy()
        raw_sizes[list(archives)] = 0
        wrong = super().damaged(store, raw_sizes)
        wrong[list(archives)] = list(archives.values())
        # DeepSeek V4 keeps all of a page in side pools, and an empty file marks it.
        is_v4 = any(page.tail.startswith(".deepseek_v4") for page in pages)
        marks = [p.tail.endswith("_marker") or (is_v4 and p.tail[:1] == "_") for p in pages]
        may_be_empty = np.array(marks, np.bool_)
        may_be_empty[entries.form[sizes > 0]] = False
        wrong[may_be_empty[entries.form] & (sizes == 0)] = False
        return wrong

    def destination(self, store: Store, upgrade: Upgrade) -> Destination:
        plain, new = super().destination(store, upgrade), _span(upgrade.new, as_given=True)
        wants_dtype, dtype = new[0] >= DTYPE_IN_NAME, upgrade.new.options.get("dtype")
        pages = _pages(store)
        obstacles: dict[Form, str] = {
            page: _NAMES_DIFFER
            for page in pages
            if (new[1] < MODEL_IN_NAME if page.names_model else new[0] >= MODEL_IN_NAME)
        }
        if not wants_dtype:
            obstacles |= {page: _DTYPE_UNREAD for page in pages if page.names_dtype}
        warnings, refusals = layout_changes(pages, upgrade)
        if dtype and (others := sorted({page.dtype for page in pages} - {"", dtype})):
            warnings.append(_OTHER_DTYPE.format(", ".join(others), dtype))
        cautious = replace(plain, warnings=tuple(warnings), refusals=tuple(refusals))
        if wants_dtype and not dtype and any(not p.names_dtype and p.names_model for p in pages):
            cautious = replace(cautious, reform=_if_named_dtype, unnamed_refusal=_DTYPE_NEEDED)
        return leaving_behind(obstacles, store, cautious)


def _if_named_dtype(form: Form, suffix: str) -> Form | None:
    return form if isinstance(form, Page) and form.names_dtype else None


def _pages(source: Store | Entries) -> list[Page]:
    return [form for form in source.forms if isinstance(form, Page)]


def _span(scheme: Scheme, *, as_given: bool = False) -> tuple[Release, Release]:
    """The first and the last release that the scheme can stand for."""
    if as_given and scheme.release:
        return scheme.release, scheme.release
    return _SPANS.get(scheme.name, _NEWEST_SPAN)


def layout_changes(pages: Sequence[Page], upgrade: Upgrade) -> tuple[list[str], list[str]]:
    """Warnings if the upgrade may cross a change in a page's bytes, and refusals if it does."""
    # A detected scheme that equals the new one is the same object: its release is not known.
    old = _span(upgrade.old, as_given=upgrade.old is not upgrade.new)
    new, warnings, refusals = _span(upgrade.new, as_given=True), [], []
    for change, text in _page_changes(pages, upgrade):
        if old[1] < change <= new[0] or new[1] < change <= old[0]:
            refusals.append(text.format("This upgrade crosses"))
        elif old[0] < change <= new[1] or new[0] < change <= old[1]:
            warnings.append(text.format("This upgrade may cross"))
    return warnings, refusals


def _page_changes(pages: Sequence[Page], upgrade: Upgrade) -> Iterator[tuple[Release, str]]:
    """The releases that changed a file's format without changing its name."""
    if not all(page.names_model for page in pages):
        yield RAW_PAGES, _ARCHIVES_END
    if not upgrade.same_layout:
        yield PAGE_FIRST, _LAYOUT_CHANGES
