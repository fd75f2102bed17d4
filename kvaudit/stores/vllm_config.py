"""The `config.json` of a vLLM store: what its pages are, and what its folder is called."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvaudit.core.errors import InputError
from kvaudit.core.scheme import Scheme
from kvaudit.files.errors import PARSE_ERRORS, bad_document, refused
from kvaudit.files.limits import MAX_BLOCK_SIZE
from kvaudit.files.nesting import refuse_deep
from kvaudit.files.objects import refuse_huge
from kvaudit.files.text import TextInput

CONFIG = "config.json"

_RENAMED = {
    "hash_block_size": "tokens_per_hash",
    "gpu_blocks_per_file": "blocks_per_file",
    "block_size": "tokens_per_block",
}
"""Keys as they were spelled up to 0.25."""

_REQUIRED: dict[str, Callable[[object], bool]] = {
    "model_name": lambda name: isinstance(name, str) and name != "" and name.isprintable(),
    "tokens_per_hash": lambda size: type(size) is int and 1 <= size <= MAX_BLOCK_SIZE,
}

_PAGE_DEFINING = {
    "model_name": "model",
    "dtype": "dtype",
    "tokens_per_hash": "block size",
    "blocks_per_file": "number of blocks in a file",
    "tp_size": "tensor parallelism",
    "pp_size": "pipeline parallelism",
    "pcp_size": "prefill context parallelism",
    "dcp_size": "decode context parallelism",
    "kv_cache_groups": "KV cache groups",
    "canonical_format": "page format",
    "replicated_layout": "replication of pages",
}


@dataclass(frozen=True)
class StoreConfig:
    path: Path
    text: bytes
    """As plain UTF-8, which is what vLLM reads."""
    spelled: dict[str, Any]
    values: dict[str, Any]
    """With every key as current releases spell it."""

    @classmethod
    def read(cls, path: Path) -> StoreConfig:
        text = TextInput(path).whole()
        try:
            refuse_huge(text)
            refuse_deep(text)
            # Not msgspec: the folder's name is a hash of what this parser makes of the file.
            spelled = json.loads(text.decode())
            values = json.loads(text.decode(), object_hook=_respell)
        except PARSE_ERRORS as error:
            raise bad_document(path, text, error) from None
        for key, is_valid in _REQUIRED.items():
            if not (isinstance(values, dict) and is_valid(values.get(key))):
                raise refused(path, f"not the {CONFIG} of a vLLM store: no valid {key}")
        return cls(path, text, spelled, values)

    @property
    def block_size(self) -> int:
        return int(self.values["tokens_per_hash"])

    @property
    def ranks(self) -> int:
        """How many ranks write files. Only the first does if all of them hold the same pages."""
        sizes = (self.values.get(f"{kind}_size") for kind in ("tp", "pp", "pcp"))
        ranks = math.prod(size for size in sizes if type(size) is int)
        return 1 if self.values.get("replicated_layout") else ranks

    @property
    def folder(self) -> str:
        compact = json.dumps(self.spelled, sort_keys=True, separators=(",", ":"))
        digest = hashlib.sha256(compact.encode()).hexdigest()[:12]
        return f"{self.values['model_name'].replace('/', '_')}_{digest}"

    def may_move(self, scheme: Scheme) -> bool:
        """Whether a release that uses the scheme may write another configuration than this."""
        if "hash_block_size" in self.spelled:
            first_change = (0, 24)
        elif self.values.get("dtype") == "auto":
            first_change = (0, 27)
        elif "parallel_agnostic" in self.values or "canonical_format" in self.values:
            return False
        else:
            first_change = (0, 34)
        return scheme.release is None or scheme.release >= first_change

    def check_same_pages(self, other: StoreConfig) -> list[str]:
        """Refuses a configuration whose pages differ. Returns what could not be compared."""
        cautions = []
        for key, what in _PAGE_DEFINING.items():
            ours, theirs = self.values.get(key), other.values.get(key)
            if ours == theirs:
                continue
            if key == "dtype" and "auto" in (ours, theirs):
                cautions.append(
                    f"One {CONFIG} gives its dtype as auto: check that the model's own dtype is "
                    f"{theirs if ours == 'auto' else ours}."
                )
                continue
            values = "" if isinstance(ours, list) else f" ({theirs}, not {ours})"
            raise InputError(
                f"--like {other.path}: its {what} differs from {self.path}{values}, so it "
                "cannot use those pages. If the folder holds several models, pass --only"
            )
        return cautions


def _respell(mapping: dict[str, Any]) -> dict[str, Any]:
    return {_RENAMED.get(key, key): value for key, value in mapping.items()}
