"""The keys of TensorRT-LLM's Mooncake store connector.

`<prefix>/<model>/w<world size>r<rank>/lg<layer group>/t<block size>b<page bytes>/<hash>`
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import BinaryIO

from kvaudit.core.entries import Form
from kvaudit.core.errors import InputError
from kvaudit.core.scheme import Scheme
from kvaudit.files.limits import MAX_BLOCK_SIZE
from kvaudit.stores.examples import ExampleForm, ExampleLayout
from kvaudit.stores.layout import Layout, Rank, Site, archive_is_whole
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
    title = "TensorRT-LLM's Mooncake store"
    engines = ("trtllm",)
    spells_keys_in_hex = True

    def parse(self, name: str) -> tuple[Form, bytes] | None:
        if (match := _NAME.fullmatch(name)) and (page := _page(match[1])):
            return page, bytes.fromhex(match[2])
        return None

    def model(self, form: Form) -> str | None:
        return form.model if isinstance(form, Page) else None

    def rank(self, site: Site, form: Form) -> Rank | None:
        return form.rank if isinstance(form, Page) else None

    def block_size(self, site: Site) -> int | None:
        sizes = _block_sizes(site)
        return sizes[0] if len(sizes) == 1 else None

    def notes(self, site: Site) -> Iterator[str]:
        if len(sizes := _block_sizes(site)) > 1:
            yield (
                f"The names show {len(sizes)} block sizes, and one run explains only one. "
                f"Run once for each, as with --only /t{sizes[0]}b."
            )

    def destination(self, site: Site, upgrade: Upgrade) -> Destination:
        if upgrade.new.name not in _SCHEMES:
            raise InputError(
                f"--to {upgrade.new.name}: {self.title} has keys of its own. "
                f"Pass --to {_SCHEMES[-1]}"
            )
        return super().destination(site, upgrade)


def _block_sizes(site: Site) -> list[int]:
    return sorted({form.block_size for form in site.forms if isinstance(form, Page)})


@dataclass(frozen=True, repr=False)
class Block(ExampleForm):
    scheme = "trtllm-connector-pyhash"

    def name(self, key: bytes) -> str:
        return f"{self.folder}{int.from_bytes(key, 'big')}.pt"


class TrtllmConnectorLayout(ExampleLayout):
    """`<hash of a block, in decimal>.pt`."""

    title = "TensorRT-LLM's example connector"
    engines = ("trtllm",)
    scheme = Block.scheme

    def parse(self, name: str) -> tuple[Form, bytes] | None:
        match = _BLOCK.fullmatch(name)
        if match is None:
            return None
        return Block(8, "", match[1]), int(match[2]).to_bytes(8, "big")

    def is_whole(self, file: BinaryIO) -> bool | None:
        return archive_is_whole(file)
