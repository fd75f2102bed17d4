"""vLLM's filesystem tier: `<model>_<digest>_r<rank>/<hhh>/<hh>_g<group>/<hash>.bin`."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from kvaudit.core.entries import Form
from kvaudit.core.errors import InputError
from kvaudit.core.scheme import Scheme
from kvaudit.stores.examples import Layer
from kvaudit.stores.layout import Layout, Rank, Site
from kvaudit.stores.target import Destination, Upgrade
from kvaudit.stores.vllm_config import CONFIG, StoreConfig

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
