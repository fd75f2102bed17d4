"""The tokenizer that `--tokenizer` names. It travels by name, and each process loads it once."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from typing import Any

from xxhash import xxh3_128_hexdigest

from kvaudit.core.errors import InputError, missing_extra
from kvaudit.evidence.requests.text.vllm_releases import EVERY_RELEASE, Rules
from kvaudit.files import limits
from kvaudit.files.errors import unreadable

IN_USE = Lock()
"""Truncation is a setting of the loaded tokenizer, and a cluster's workers have threads."""
_loaded: dict[str, Any] = {}
"""By fingerprint: the last one."""


@dataclass(frozen=True)
class Tokenizer:
    name: str
    fingerprint: str
    """Shows whether another machine has the same files under that name."""
    template: str | None = field(repr=False)
    """In place of its own."""
    rules: tuple[Rules, ...]
    """Those of each vLLM release that may have served the log, oldest first."""

    @classmethod
    def of(
        cls,
        name: str | os.PathLike[str] | None,
        template: str | os.PathLike[str] | None = None,
        rules: tuple[Rules, ...] = EVERY_RELEASE,
    ) -> Tokenizer | None:
        if name is None:
            if template is not None:
                raise InputError("--chat-template needs --tokenizer")
            return None
        source = None if template is None else _read_template(Path(template))
        place = os.path.abspath(name) if os.path.isdir(name) else os.fspath(name)
        with IN_USE:
            return cls(place, _load(place), source, rules)

    def loaded(self) -> Any:
        with IN_USE:
            if self.fingerprint not in _loaded and _load(self.name) != self.fingerprint:
                raise InputError(f"--tokenizer {self.name}: a worker has another one by that name")
            return _loaded[self.fingerprint]


def _read_template(path: Path) -> str:
    try:
        with path.open(encoding="utf-8") as file:
            source = file.read(limits.MAX_HEADER_BYTES + 1)
    except OSError as error:
        raise unreadable(path, error) from None
    except UnicodeError:
        raise InputError(f"{path}: not valid UTF-8") from None
    if not 0 < len(source) <= limits.MAX_HEADER_BYTES:
        raise InputError(f"{path}: not a chat template: it is {'too long' if source else 'empty'}")
    return source


def _load(name: str) -> str:
    """Returns its fingerprint."""
    if not (find_spec("transformers") and find_spec("jinja2")):
        raise missing_extra("--tokenizer", "model")
    if not os.path.isdir(name) and (os.path.exists(name) or name.startswith((".", "/", "~"))):
        raise InputError(f"--tokenizer {name}: not a folder")
    from transformers import AutoTokenizer

    try:
        loaded: Any = AutoTokenizer.from_pretrained(
            name, trust_remote_code=False, truncation_side="left"
        )
        # From a model's config alone, transformers builds one with no vocabulary.
        is_usable = bool(loaded.encode("a", add_special_tokens=False))
    except Exception:  # of any type, from several libraries
        is_usable = False
    if not is_usable:
        raise InputError(
            f"--tokenizer {name}: cannot be loaded. Give a folder that holds tokenizer.json, or "
            "the name of a model that this machine can fetch. A model's own code is never run"
        )
    parts = loaded.get_vocab(), loaded.chat_template, loaded.special_tokens_map, loaded.encode("a")
    fingerprint = xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())
    _loaded.clear()
    _loaded[fingerprint] = loaded
    return fingerprint
