"""vLLM's example connector: `<MD5 of a prefix>/<layer>.safetensors`. No adapter or salt."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

from kvaudit.core.entries import Form
from kvaudit.stores.layout import PageKind, SingleSchemeForm, SingleSchemeLayout, Store

EXAMPLE_SCHEME = "vllm-example"

_NAME = re.compile(r"(.*/|)([0-9a-f]{32})/([^/]+\.safetensors)", re.DOTALL)
_MD5_OF_NOTHING = "d41d8cd98f00b204e9800998ecf8427e"
_LAYER_NUMBER = re.compile(r"(?:^|\.)(\d{1,4})(?:\.|$)")
_AXES = ("BNHKD", "BNKHD", "KBNHD", "BHKND")
_MAX_HEADER_BYTES = 1 << 20


@dataclass(frozen=True, repr=False)
class Layer(SingleSchemeForm):
    file: str = ""

    def name(self, key: bytes) -> str:
        return f"{self.folder}{key.hex()}/{self.file}"


class VllmConnectorLayout(SingleSchemeLayout):
    title = "vLLM's example connector"
    engines = ("vllm",)
    scheme = EXAMPLE_SCHEME
    hash_pattern = r"(?<![^/])H{32}(?=/[^/]+\.safetensors\Z)"

    def parse(self, name: str) -> tuple[Form, bytes] | None:
        match = _NAME.fullmatch(name)
        if match is None or match[2] == _MD5_OF_NOTHING:
            return None
        return Layer(16, "", self.scheme, match[1], match[3]), bytes.fromhex(match[2])

    def leftover(self, name: str) -> str | None:
        if _NAME.fullmatch(name):
            return "Files of prompts of one block or less, which hold no token"
        return super().leftover(name)

    def header_size(self, head: bytes, size: int) -> int:
        return 8 + int.from_bytes(head[:8], "little")

    def is_whole(self, store: Store, row: int, size: int) -> bool | None:
        start = self.header_size(store.read(row, 0, 8) or b"", size)
        header = store.read(row, 8, min(start - 8, _MAX_HEADER_BYTES))
        if header is None:
            return None
        try:
            return bool(start + json.loads(header)["kv_cache"]["data_offsets"][1] == size)
        except (ValueError, LookupError, TypeError, RecursionError):
            return False

    def page_kind(self, store: Store, form: Form) -> PageKind | str:
        if isinstance(form, Layer) and (layers := layer_numbers([form.file])):
            return PageKind("", _AXES, layers=layers, blocks=None)
        return super().page_kind(store, form)


def layer_numbers(layer_names: list[str]) -> tuple[int, ...] | None:
    """None unless each name has a number, as `model.layers.3.attn` does."""
    numbers = [int(match[1]) for name in layer_names if (match := _LAYER_NUMBER.search(name))]
    return tuple(numbers) if len(numbers) == len(layer_names) else None
