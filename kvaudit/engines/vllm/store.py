"""vLLM's filesystem tier: `<model>_<digest>_r<rank>/<hhh>/<hh>_g<group>/<hash>.bin`."""

from __future__ import annotations

import hashlib
import json
import math
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from kvaudit.core.entries import Form
from kvaudit.core.errors import InputError
from kvaudit.core.scheme import Scheme
from kvaudit.engines.vllm.example_store import EXAMPLE_SCHEME, layer_numbers
from kvaudit.files.errors import PARSE_ERRORS, bad_document, refused
from kvaudit.files.limits import MAX_BLOCK_SIZE
from kvaudit.files.objects import refuse_deep, refuse_huge
from kvaudit.files.text import TextInput
from kvaudit.stores.layout import PARTIAL_PAGES, Layout, PageKind, Rank, Store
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

# Older llm-d backends have no group, and name a file by the last 8 bytes of its hash.
_NAME = re.compile(
    r"(.*/|)([0-9a-f]{3})/([0-9a-f]{2})(_g\d+|)/(\2\3(?:[0-9a-f]{59}|[0-9a-f]{27}|[0-9a-f]{11}))"
    r"\.bin",
    re.DOTALL,
)
_RANK_FOLDER = re.compile(r"(?P<above>.*/|)(?P<store>[^/]+_[0-9a-f]{12})(?P<rank>_r\d+/)")
_LLM_D_FOLDER = re.compile(r"(?P<model>.+)/block_size_\d+_blocks_per_file_\d+/")
_RANK = re.compile(r"_r(\d{1,4})/$")
_UNFINISHED = re.compile(r"(.*\.bin)(?:_[^/]*)?\.tmp", re.DOTALL)

_BLOCK_AXES = ("HKND", "HNKD", "NHKD", "KNHD", "KHND")
"""One layer's block: on a CPU, on a GPU with K and V side by side, and with the two apart."""
_AXES = (
    *(f"{outer}{block}" for outer in ("LB", "BL") for block in _BLOCK_AXES),
    *("LKBNHD", "LKBHND", "LHBNKD", "BHLNKD", "BHLKND"),
)

_MAY_NEED_LIKE = (
    "vLLM names a store's folder after its configuration, and the new release may choose another "
    f"name and miss these pages. Start it once on an empty folder and pass its {CONFIG} as --like."
)


@dataclass(frozen=True)
class StoreConfig:
    path: str
    """For messages."""
    text: bytes
    """As plain UTF-8, which is what vLLM reads."""
    spelled: dict[str, Any]
    values: dict[str, Any]
    """With every key as current releases spell it."""

    @classmethod
    def parse(cls, path: str, text: bytes) -> StoreConfig:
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

    def folder_may_change(self, scheme: Scheme) -> bool:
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
                f"--like {other.path}: its {what} differs from {self.path}{values}, so the new "
                "release cannot use these pages. If the folder holds several models, pass --only"
            )
        return cautions


def _respell(mapping: dict[str, Any]) -> dict[str, Any]:
    return {_RENAMED.get(key, key): value for key, value in mapping.items()}


@dataclass(frozen=True, repr=False)
class BlockFile(Form):
    folder: str = ""
    group: str = ""

    def name(self, key: bytes) -> str:
        digits = key.hex()
        return f"{self.folder}{digits[:3]}/{digits[3:5]}{self.group}/{digits}.bin"

    def allows(self, scheme: Scheme) -> bool:
        return super().allows(scheme) and scheme.name != EXAMPLE_SCHEME

    def under(self, scheme: Scheme, suffix: str) -> BlockFile:
        return replace(self, key_size=scheme.key_size)


_form = lru_cache(maxsize=4096)(BlockFile)


class VllmLayout(Layout):
    title = "vLLM's filesystem store"
    engines = ("vllm",)
    spells_keys_in_hex = True
    hash_pattern = r"(?<![^/])H{3}/H{2}(?:_g[0-9]+)?/H{16,64}(?=\.bin\Z)"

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
        assert isinstance(form, BlockFile)
        if match := _RANK_FOLDER.fullmatch(form.folder):
            return match["store"].rpartition("_")[0]
        match = _LLM_D_FOLDER.match(form.folder)
        return match["model"].replace("/", "_") if match else None

    def model_title(self, store: Store, form: Form) -> str | None:
        assert isinstance(form, BlockFile)
        if config := _config_of(store, form.folder):
            return str(config.values["model_name"])
        match = _LLM_D_FOLDER.match(form.folder)
        return match["model"] if match else self.model(form)

    def rank(self, store: Store, form: Form) -> Rank | None:
        assert isinstance(form, BlockFile)
        match, config = _RANK_FOLDER.fullmatch(form.folder), _config_of(store, form.folder)
        return Rank(int(match["rank"][2:-1]), config.ranks) if match and config else None

    def size_class(self, form: Form) -> object:
        return replace(form, key_size=0)

    def has_short_keys(self, store: Store) -> bool:
        return all(form.key_size == 8 for form in store.forms)

    def block_size(self, store: Store) -> int | None:
        sizes = {config.block_size for config in _configs(store).values() if config}
        if len(sizes) > 1:
            raise InputError(
                f"{store.backend.label} holds stores with block sizes {sorted(sizes)}: "
                "choose one store's folder name with --only"
            )
        return sizes.pop() if sizes else None

    def page_kind(self, store: Store, form: Form) -> PageKind | str:
        assert isinstance(form, BlockFile)
        kind = PageKind("", _AXES, padded=True, may_join_ranks=True)
        config, rank = _config_of(store, form.folder), _RANK.search(form.folder)
        if config is None:
            return kind
        values = config.values
        if any(values.get(f"{each}_size", 1) != 1 for each in ("pp", "pcp", "dcp")):
            return PARTIAL_PAGES
        try:
            group = values["kv_cache_groups"][int(form.group[2:] or 0)]
            return replace(
                kind,
                model=values["model_name"],
                dtype=None if values["dtype"] == "auto" else str(values["dtype"]),
                rank=int(rank[1]) if rank else 0,
                ranks=_count(values["tp_size"]),
                layers=layer_numbers(group["layer_names"]),
                blocks=_count(values["blocks_per_file"]),
                slots=_count(group["tokens_per_block"]),
            )
        except (LookupError, TypeError, ValueError):
            return f"{config.path} does not describe their KV cache group"

    def destination(self, store: Store, upgrade: Upgrade) -> Destination:
        if upgrade.new.name == EXAMPLE_SCHEME:
            raise InputError(
                f"--to {EXAMPLE_SCHEME}: that scheme is for vLLM's example connector, not for this "
                "store"
            )
        configs = _configs(store)
        if upgrade.like is None:
            moves = any(
                not config or config.folder_may_change(upgrade.new) for config in configs.values()
            )
            warnings = (_MAY_NEED_LIKE,) if moves and upgrade.old != upgrade.new else ()
            return replace(super().destination(store, upgrade), warnings=warnings)

        like = StoreConfig.parse(str(upgrade.like), TextInput(upgrade.like).whole())
        folders, files, cautions = {}, {}, []
        for folder, config in configs.items():
            match = _RANK_FOLDER.fullmatch(folder)
            if config is None or match is None:
                raise InputError(f"--like: no {CONFIG} says how the pages in {folder} are laid out")
            cautions += config.check_same_pages(like)
            folders[folder] = match["above"] + like.folder + match["rank"]
            files[f"{match['above']}{like.folder}/{CONFIG}"] = like.text

        def reform(form: Form, suffix: str) -> Form:
            assert isinstance(form, BlockFile)
            return replace(form.under(upgrade.new, suffix), folder=folders[form.folder])

        return Destination(reform, tuple(dict.fromkeys(cautions)), files=files)


def _configs(store: Store) -> dict[str, StoreConfig | None]:
    """By rank folder, the configuration that vLLM wrote beside it."""
    folders = {form.folder for form in store.forms if isinstance(form, BlockFile)}
    return {folder: _config_of(store, folder) for folder in folders}


def _config_of(store: Store, folder: str) -> StoreConfig | None:
    if match := _RANK_FOLDER.fullmatch(folder):
        name = f"{match['above']}{match['store']}/{CONFIG}"
        if (text := store.backend.read_config(name)) is not None:
            return StoreConfig.parse(posixpath.join(store.backend.label, name), text)
    return None


def _count(value: Any) -> int:
    if type(value) is not int or not 1 <= value <= MAX_BLOCK_SIZE:
        raise ValueError
    return value
