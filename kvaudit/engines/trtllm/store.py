"""The names that TensorRT-LLM's Mooncake connector and its example connector store."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from kvaudit.core.entries import Form
from kvaudit.core.errors import InputError
from kvaudit.core.scheme import Scheme
from kvaudit.files.limits import MAX_BLOCK_SIZE
from kvaudit.stores.layout import (
    Layout,
    Rank,
    SingleSchemeForm,
    SingleSchemeLayout,
    Store,
    archive_is_whole,
)
from kvaudit.stores.target import Destination, Upgrade

_SCHEMES = ("trtllm-mooncake-0", "trtllm-mooncake")
_NAME = re.compile(r"(.+/)([0-9a-f]{32})", re.DOTALL)
_BLOCK = re.compile(r"(.*/|)(0|[1-9][0-9]{0,18})\.pt", re.DOTALL)
_FOLDER = re.compile(r"(.*)/w(\d{1,6})r(\d{1,6})/lg\d+/t(\d{1,9})b\d+/", re.DOTALL | re.ASCII)


@dataclass(frozen=True, repr=False, kw_only=True)
class Page(Form):
    folder: str
    model: str
    """With the prefix. Both may hold `/`, so they are not taken apart."""
    rank: Rank
    block_size: int

    def name(self, key: bytes) -> str:
        return f"{self.folder}{key.hex()}"

    def allows(self, scheme: Scheme) -> bool:
        return scheme.name in _SCHEMES

    def under(self, scheme: Scheme, suffix: str) -> Page:
        return self


@lru_cache(maxsize=4096)
def _page(folder: str) -> Page | None:
    match = _FOLDER.fullmatch(folder)
    if match is None or not 0 < int(match[4]) <= MAX_BLOCK_SIZE:
        return None
    rank = Rank(number=int(match[3]), ranks=int(match[2]))
    return Page(16, folder=folder, model=match[1], rank=rank, block_size=int(match[4]))


class MooncakeLayout(Layout):
    """`<prefix>/<model>/w<world size>r<rank>/lg<layer group>/t<block size>b<page bytes>/<hash>`."""

    title = "TensorRT-LLM's Mooncake store"
    engines = ("trtllm",)
    spells_keys_in_hex = True
    shares_server = True
    hash_pattern = r"/t[0-9]+b[0-9]+/H{32}\Z"

    def parse(self, name: str) -> tuple[Form, bytes] | None:
        if (match := _NAME.fullmatch(name)) and (page := _page(match[1])):
            return page, bytes.fromhex(match[2])
        return None

    def model(self, form: Form) -> str | None:
        return form.model if isinstance(form, Page) else None

    def rank(self, store: Store, form: Form) -> Rank | None:
        return form.rank if isinstance(form, Page) else None

    def block_size(self, store: Store) -> int | None:
        sizes = _block_sizes(store)
        return sizes[0] if len(sizes) == 1 else None

    def notes(self, store: Store) -> Iterator[str]:
        if len(sizes := _block_sizes(store)) > 1:
            yield (
                f"The names have {len(sizes)} block sizes, and kvaudit audits one at a time. Run "
                f"once for each, for example with --only /t{sizes[0]}b."
            )

    def destination(self, store: Store, upgrade: Upgrade) -> Destination:
        if upgrade.new.name not in _SCHEMES:
            raise InputError(
                f"--to {upgrade.new.name}: {self.title} does not use that scheme. Pass --to "
                f"{_SCHEMES[-1]}"
            )
        return super().destination(store, upgrade)


def _block_sizes(store: Store) -> list[int]:
    return sorted({form.block_size for form in store.forms if isinstance(form, Page)})


@dataclass(frozen=True, repr=False)
class Block(SingleSchemeForm):
    def name(self, key: bytes) -> str:
        return f"{self.folder}{int.from_bytes(key, 'big')}.pt"


class TrtllmConnectorLayout(SingleSchemeLayout):
    """`<hash of a block, in decimal>.pt`. The hash leaves out adapter and salt."""

    title = "TensorRT-LLM's example connector"
    engines = ("trtllm",)
    scheme = "trtllm-connector-pyhash"

    def parse(self, name: str) -> tuple[Form, bytes] | None:
        match = _BLOCK.fullmatch(name)
        return match and (Block(8, "", self.scheme, match[1]), int(match[2]).to_bytes(8, "big"))

    def is_whole(self, store: Store, row: int, size: int) -> bool | None:
        return archive_is_whole(store, row, size)
