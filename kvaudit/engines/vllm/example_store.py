"""The files of vLLM's example connector. Its keys leave out adapter and salt."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass
from typing import BinaryIO

from kvaudit.core.entries import Form
from kvaudit.stores.examples import ExampleForm, ExampleLayout

_LAYER = re.compile(r"(.*/|)([0-9a-f]{32})/([^/]+\.safetensors)", re.DOTALL)
_MD5_OF_NOTHING = "d41d8cd98f00b204e9800998ecf8427e"


@dataclass(frozen=True, repr=False)
class Layer(ExampleForm):
    scheme = "vllm-example"
    file: str = ""

    def name(self, key: bytes) -> str:
        return f"{self.folder}{key.hex()}/{self.file}"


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
