"""The example connectors of vLLM and TensorRT-LLM. Their keys leave out adapter and salt."""

from __future__ import annotations

import json
import os
import re
from abc import abstractmethod
from dataclasses import dataclass
from typing import BinaryIO, ClassVar

import numpy as np

from kvaudit.core.columns import Mask
from kvaudit.core.entries import Form
from kvaudit.core.errors import InputError
from kvaudit.core.scheme import Scheme
from kvaudit.stores.layout import Layout, Site, Sizes, archive_is_whole, peek
from kvaudit.stores.target import Destination, Upgrade

_LAYER = re.compile(r"(.*/|)([0-9a-f]{32})/([^/]+\.safetensors)", re.DOTALL)
_BLOCK = re.compile(r"(.*/|)(0|[1-9][0-9]{0,18})\.pt", re.DOTALL)
_MD5_OF_NOTHING = "d41d8cd98f00b204e9800998ecf8427e"


@dataclass(frozen=True, repr=False)
class ExampleForm(Form):
    scheme: ClassVar[str]
    folder: str = ""

    def allows(self, scheme: Scheme) -> bool:
        return scheme.name == self.scheme

    def under(self, scheme: Scheme, suffix: str) -> Form:
        return self


@dataclass(frozen=True, repr=False)
class Layer(ExampleForm):
    scheme = "vllm-example"
    file: str = ""

    def name(self, key: bytes) -> str:
        return f"{self.folder}{key.hex()}/{self.file}"


@dataclass(frozen=True, repr=False)
class Block(ExampleForm):
    scheme = "trtllm-connector-pyhash"

    def name(self, key: bytes) -> str:
        return f"{self.folder}{int.from_bytes(key, 'big')}.pt"


class ExampleLayout(Layout):
    scheme: str

    @abstractmethod
    def is_whole(self, file: BinaryIO) -> bool | None:
        """Sizes vary, so each file must show it. None if it cannot."""

    def damaged(self, site: Site, sizes: Sizes) -> Mask:
        wrong = sizes <= 0
        for row in np.flatnonzero(~wrong).tolist():
            wrong[row] = peek(site.root, site.entries.name(row), self.is_whole) is False
        return wrong

    def destination(self, site: Site, upgrade: Upgrade) -> Destination:
        refusal = (
            f"No later scheme exists for {self.title}, so there is nothing to migrate to. Remove "
            "the unsafe entries with `kvaudit invalidate`, and give each adapter and each tenant "
            "a folder of its own."
        )
        if upgrade.new.name != self.scheme:
            raise InputError(f"--to {upgrade.new.name}: {refusal}")
        return Destination(super().destination(site, upgrade).reform, refusals=(refusal,))


class VllmConnectorLayout(ExampleLayout):
    """`<MD5 of a prefix>/<layer>.safetensors`."""

    title = "vLLM's example connector"
    engines = ("vllm",)
    scheme = Layer.scheme

    def parse(self, name: str) -> tuple[Form, bytes] | None:
        match = _LAYER.fullmatch(name)
        if match is None or match[2] == _MD5_OF_NOTHING:
            return None
        return Layer(16, "", match[1], match[3]), bytes.fromhex(match[2])

    def leftover(self, name: str) -> str | None:
        if _LAYER.fullmatch(name):
            return "Files of prompts of one block or less, which hold no token"
        return super().leftover(name)

    def header_size(self, file: BinaryIO) -> int:
        return 8 + int.from_bytes(file.read(8), "little")

    def is_whole(self, file: BinaryIO) -> bool:
        size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
        try:
            tensors = json.loads(file.read(min(length, 1 << 20)))
            return bool(8 + length + tensors["kv_cache"]["data_offsets"][1] == size)
        except (ValueError, LookupError, TypeError, RecursionError):
            return False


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
