"""The multiprocess server's L2 files: `<model>@0x<rank>[@<group>]@<hash>[@<salt>].data`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from kvaudit.core.columns import Mask
from kvaudit.core.entries import Form
from kvaudit.core.scheme import Scheme
from kvaudit.engines.lmcache import names
from kvaudit.stores.layout import (
    Layout,
    PageKind,
    Rank,
    Sizes,
    Store,
    leaving_behind,
    rows_by_class,
)
from kvaudit.stores.target import Destination, Upgrade

_SALTLESS = "lmcache-mp-0.4.2"
_RAW_PAGE_UNIT = 64
_GROUPLESS = (_SALTLESS, "lmcache-mp-0.4.4")

# A group is short and a hash is not, which tells a salted 0.4.4 name from an unsalted 0.4.7 one.
_FILE = re.compile(
    r"([^@]+@0x[0-9a-f]{8,})(@[0-9a-f]{1,8}|)@([0-9a-f]{64}|[0-9a-f]{16})(@[^@]+|)\.data"
)

_COMPRESSED = (
    "File sizes nearly all differ, as they do when a serde compresses the chunks. So kvaudit "
    "cannot tell a file that was cut short from a whole one."
)
_ONE_GROUP = (
    "Files from before LMCache 0.4.7 are named as object group 0. That is right for a model whose "
    "layers all have one kind of KV; start a hybrid model on an empty folder."
)
_SPLIT = (
    "From 0.4.7 LMCache splits this model's chunks into several object groups, so they cannot be "
    "renamed across that release."
)


@dataclass(frozen=True, repr=False)
class Object(Form):
    worker: str = ""
    """Folder, model and rank."""
    group: str = ""

    def name(self, key: bytes) -> str:
        return f"{self.worker}{self.group}@{key.hex()}{self.suffix}.data"

    def allows(self, scheme: Scheme) -> bool:
        if self.suffix and scheme.name == _SALTLESS:
            return False
        return super().allows(scheme) and bool(self.group) != (scheme.name in _GROUPLESS)

    def under(self, scheme: Scheme, suffix: str) -> Object:
        group = "" if scheme.name in _GROUPLESS else self.group or "@0"
        return replace(self, key_size=scheme.key_size, suffix=suffix, group=group)


_form = lru_cache(maxsize=4096)(Object)


class L2Layout(Layout):
    title = "LMCache's multiprocess L2 store"
    engines = ("lmcache-mp",)
    hash_pattern = r"@0[xX]H{8,}(?:@H{1,8})?@H{16,64}(?=(?:@[^/]*)?\.data\Z)"

    def sample_form(self, scheme: Scheme, suffix: str) -> Form | None:
        return Object(0, worker="model@0x01000100").under(scheme, suffix)

    def parse(self, name: str) -> tuple[Form, bytes] | None:
        folder, slash, file = name.rpartition("/")
        match = _FILE.fullmatch(file)
        if match is None:
            return None
        worker, group, digits, salt = match.groups()
        return _form(len(digits) // 2, salt, folder + slash + worker, group), bytes.fromhex(digits)

    def size_class(self, form: Form) -> object:
        return replace(form, key_size=0, suffix="")

    def unfinished(self, name: str) -> str | None:
        return names.unfinished(name)

    def never_spelled(self, store: Store) -> tuple[str, ...]:
        """LMCache's TensorRT-LLM connector sends no salt. It came after names gained a group."""
        is_bare = all(isinstance(f, Object) and f.group and not f.suffix for f in store.forms)
        return ("salt",) if is_bare else ()

    def rules_out(self, store: Store, scheme: Scheme) -> bool:
        """If any name holds a salt, the connector sends salts."""
        return scheme.options.get("connector") == "saltless" and any(f.suffix for f in store.forms)

    def model(self, form: Form) -> str:
        return _model_and_rank(form)[0].replace(names.SEPARATOR, "/")

    def rank(self, store: Store, form: Form) -> Rank:
        ranks, rank = divmod(int(_model_and_rank(form)[1], 16) >> 16, 256)
        return Rank(rank, ranks)

    def page_kind(self, store: Store, form: Form) -> PageKind:
        rank, ranks = self.rank(store, form)
        return PageKind(_model_and_rank(form)[0], names.AXES, rank=rank, ranks=ranks)

    def damaged(self, store: Store, sizes: Sizes) -> Mask:
        wrong: Mask = super().damaged(store, sizes) & ~compressed(self.classes(store), store, sizes)
        return wrong

    def size_notes(self, store: Store, sizes: Sizes) -> Iterator[str]:
        if compressed(self.classes(store), store, sizes).any():
            yield _COMPRESSED

    def destination(self, store: Store, upgrade: Upgrade) -> Destination:
        objects = [form for form in store.forms if isinstance(form, Object)]
        split = {each.worker for each in objects if each.group not in ("", "@0")}
        grouped = upgrade.new.name not in _GROUPLESS
        crossing = [each for each in objects if bool(each.group) != grouped]
        obstacles: dict[Form, str] = {each: _SPLIT for each in crossing if each.worker in split}
        warnings = (_ONE_GROUP,) if grouped and len(crossing) > len(obstacles) else ()
        plain = super().destination(store, upgrade)
        return leaving_behind(obstacles, store, replace(plain, warnings=warnings))


def compressed(classes: np.ndarray, store: Store, sizes: Sizes) -> Mask:
    """The files of each class whose sizes nearly all differ, which shows compression."""
    differ = np.zeros(len(sizes), np.bool_)
    hashes = store.entries.keys.view(np.uint64)[:, 0]
    for members in rows_by_class(classes):
        rows = members[sizes[members] > 0]
        # Two tenants' copies of one chunk compress alike, so each hash counts once.
        distinct = rows[np.unique(hashes[rows], return_index=True)[1]]
        found, counts = np.unique(sizes[distinct], return_counts=True)
        if len(rows) and 4 * counts.max() <= len(distinct):
            # If several files have the same round largest size, the others were cut short.
            differ[rows] = counts[-1] == 1 or found[-1] % _RAW_PAGE_UNIT != 0
    return differ


def _model_and_rank(form: Form) -> list[str]:
    assert isinstance(form, Object)
    return form.worker.rpartition("/")[2].rsplit("@", 1)
