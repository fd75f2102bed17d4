"""vLLM's filesystem tier: `<model>_<digest>_r<rank>/<hhh>/<hh>_g<group>/<hash>.bin`."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from kvaudit.core.entries import Form
from kvaudit.core.errors import InputError
from kvaudit.core.scheme import Scheme
from kvaudit.engines.vllm.example_store import Layer
from kvaudit.files.errors import PARSE_ERRORS, bad_document, refused
from kvaudit.files.limits import MAX_BLOCK_SIZE
from kvaudit.files.objects import refuse_deep, refuse_huge
from kvaudit.files.text import TextInput
from kvaudit.stores.layout import Layout, Rank, Site
from kvaudit.stores.target import Destination, Upgrade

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


# Older llm-d backends have no group, and name a file by the last 8 bytes of its hash.
_NAME = re.compile(
    r"(.*/|)([0-9a-f]{3})/([0-9a-f]{2})(_g\d+|)/(\2\3(?:[0-9a-f]{59}|[0-9a-f]{27}|[0-9a-f]{11}))"
    r"\.bin",
    re.DOTALL,
)
_RANK_FOLDER = re.compile(r"(?P<above>.*/|)(?P<store>[^/]+_[0-9a-f]{12})(?P<rank>_r\d+/)")
_LLM_D_FOLDER = re.compile(r"(?P<model>.+)/block_size_\d+_blocks_per_file_\d+/")
_UNFINISHED = re.compile(r"(.*\.bin)(?:_[^/]*)?\.tmp", re.DOTALL)


@dataclass(frozen=True, repr=False)
class FannedOut(Form):
    folder: str = ""
    group: str = ""

    def name(self, key: bytes) -> str:
        digits = key.hex()
        return f"{self.folder}{digits[:3]}/{digits[3:5]}{self.group}/{digits}.bin"

    def allows(self, scheme: Scheme) -> bool:
        return super().allows(scheme) and scheme.name != Layer.scheme

    def under(self, scheme: Scheme, suffix: str) -> FannedOut:
        return replace(self, key_size=scheme.key_size)


_form = lru_cache(maxsize=4096)(FannedOut)


class VllmLayout(Layout):
    title = "vLLM's filesystem store"
    engines = ("vllm",)
    spells_keys_in_hex = True

    def parse(self, name: str) -> tuple[Form, bytes] | None:
        match = _NAME.fullmatch(name)
        if match is None:
            return None
        folder, _, _, group, digits = match.groups()
        return _form(len(digits) // 2, "", folder, group), bytes.fromhex(digits)

    def is_metadata(self, name: str) -> bool:
        return name.rpartition("/")[2] == CONFIG

    def unfinished(self, name: str) -> str | None:
        match = _UNFINISHED.fullmatch(name)
        return match[1] if match else None

    def model(self, form: Form) -> str | None:
        assert isinstance(form, FannedOut)
        if match := _RANK_FOLDER.fullmatch(form.folder):
            return match["store"].rpartition("_")[0]
        match = _LLM_D_FOLDER.match(form.folder)
        return match["model"].replace("/", "_") if match else None

    def rank(self, site: Site, form: Form) -> Rank | None:
        assert isinstance(form, FannedOut)
        match, config = _RANK_FOLDER.fullmatch(form.folder), _config_of(site.root, form.folder)
        return Rank(int(match["rank"][2:-1]), config.ranks) if match and config else None

    def size_class(self, form: Form) -> object:
        return replace(form, key_size=0)

    def has_short_keys(self, site: Site) -> bool:
        return all(form.key_size == 8 for form in site.forms)

    def block_size(self, site: Site) -> int | None:
        sizes = {config.block_size for config in configs_of(site).values() if config}
        if len(sizes) > 1:
            raise InputError(
                f"{site.root} holds stores with block sizes {sorted(sizes)}: "
                "choose one store's folder name with --only"
            )
        return sizes.pop() if sizes else None

    def destination(self, site: Site, upgrade: Upgrade) -> Destination:
        if upgrade.new.name == Layer.scheme:
            raise InputError(f"--to {Layer.scheme} is the example connector's, not this store's")
        configs = configs_of(site)
        if upgrade.like is None:
            moves = any(not config or config.may_move(upgrade.new) for config in configs.values())
            warnings = (_MAY_NEED_LIKE,) if moves and upgrade.old != upgrade.new else ()
            return replace(super().destination(site, upgrade), warnings=warnings)

        like = StoreConfig.read(upgrade.like)
        folders, files, cautions = {}, {}, []
        for folder, config in configs.items():
            match = _RANK_FOLDER.fullmatch(folder)
            if config is None or match is None:
                raise InputError(f"--like: no {CONFIG} says how the pages in {folder} are laid out")
            cautions += config.check_same_pages(like)
            folders[folder] = match["above"] + like.folder + match["rank"]
            files[f"{match['above']}{like.folder}/{CONFIG}"] = like.text

        def reform(form: Form, suffix: str) -> Form:
            assert isinstance(form, FannedOut)
            return replace(form.under(upgrade.new, suffix), folder=folders[form.folder])

        return Destination(reform, tuple(dict.fromkeys(cautions)), files=files)


_MAY_NEED_LIKE = (
    "vLLM names a store's folder after its configuration, and the new release may choose another "
    f"name and miss these pages. Start it once on an empty folder and pass its {CONFIG} as --like."
)


def configs_of(site: Site) -> dict[str, StoreConfig | None]:
    """By rank folder, the configuration that vLLM wrote beside it."""
    folders = {form.folder for form in site.forms if isinstance(form, FannedOut)}
    return {folder: _config_of(site.root, folder) for folder in folders}


def _config_of(root: Path | None, folder: str) -> StoreConfig | None:
    if root and (match := _RANK_FOLDER.fullmatch(folder)):
        path = root / match["above"] / match["store"] / CONFIG
        if path.is_file() and not (path.is_symlink() or path.parent.is_symlink()):
            return StoreConfig.read(path)
    return None
