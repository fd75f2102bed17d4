"""For each engine's files: their kind of page, or why it cannot be read."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kvaudit.core.entries import Form
from kvaudit.engines.lmcache import mp_store as l2
from kvaudit.engines.lmcache import names
from kvaudit.engines.lmcache.store import without_header
from kvaudit.engines.sglang import store as sglang
from kvaudit.engines.vllm import example_store as examples
from kvaudit.engines.vllm import store as vllm
from kvaudit.engines.vllm.store import StoreConfig
from kvaudit.files.limits import MAX_BLOCK_SIZE
from kvaudit.stores.layout import PageKind, Site

_VLLM_BLOCKS = ("HKND", "HNKD", "NHKD", "KNHD", "KHND")
"""One layer's block: on a CPU, on a GPU with K and V side by side, and with the two apart."""
_VLLM = (
    *(f"{outer}{block}" for outer in ("LB", "BL") for block in _VLLM_BLOCKS),
    *("LKBNHD", "LKBHND", "LHBNKD", "BHLNKD", "BHLKND"),
)
_SGLANG = ("KNLHD", "KLNHD", "KHNLD")
"""page_first; layer_first and page_first_direct; page_head."""
_LMCACHE = ("KLNHD", "LNKHD", "LNHKD")
_LMCACHE_DTYPES = {"half": "float16", "float": "float32"}
_EXAMPLE = ("BNHKD", "BNKHD", "KBNHD", "BHKND")

_SPLIT = "they hold part of a page: a side pool, or a pipeline or context rank's"
_LAYER_NUMBER = re.compile(r"(?:^|\.)(\d{1,4})(?:\.|$)")
_RANK = re.compile(r"_r(\d{1,4})/$")


def kinds_of(site: Site) -> Iterator[PageKind | str]:
    """By form."""
    configs = vllm.configs_of(site)
    for form in site.forms:
        kind = _kind(form, configs)
        yield _SPLIT if isinstance(kind, PageKind) and kind.rank >= kind.ranks else kind


def _kind(form: Form, configs: dict[str, StoreConfig | None]) -> PageKind | str:
    match form:
        case vllm.FannedOut():
            return _vllm(form, configs[form.folder])
        case sglang.Page():
            return _sglang(form)
        case names.Chunk():
            return _lmcache(form)
        case l2.Object():
            model, _, number = form.worker.rpartition("/")[2].rpartition("@")
            ranks, rank = divmod(int(number, 16) >> 16, 256)
            return PageKind(model, _LMCACHE, rank=rank, ranks=ranks)
        case examples.Layer() if layers := _layers([form.file]):
            return PageKind("", _EXAMPLE, layers=layers, blocks=None, payload=_tensor)
    return "their files are in a form that kvaudit does not read, such as a pickle"


def _vllm(form: vllm.FannedOut, config: StoreConfig | None) -> PageKind | str:
    kind = PageKind("", _VLLM, padded=True, may_join_ranks=True)
    if config is None:
        return kind
    values, rank = config.values, _RANK.search(form.folder)
    if any(values.get(f"{each}_size", 1) != 1 for each in ("pp", "pcp", "dcp")):
        return _SPLIT
    try:
        group = values["kv_cache_groups"][int(form.group[2:] or 0)]
        return replace(
            kind,
            model=values["model_name"],
            dtype=None if values["dtype"] == "auto" else str(values["dtype"]),
            rank=int(rank[1]) if rank else 0,
            ranks=_count(values["tp_size"]),
            layers=_layers(group["layer_names"]),
            blocks=_count(values["blocks_per_file"]),
            slots=_count(group["tokens_per_block"]),
        )
    except (LookupError, TypeError, ValueError):
        return f"{config.path} does not describe their group"


def _sglang(form: sglang.Page) -> PageKind | str:
    if not form.tail:
        return PageKind("", _SGLANG)
    rank = form.rank
    if form.pool or rank is None or form.ranks != f"_{rank.number}_{rank.ranks}":
        return _SPLIT
    return PageKind(
        form.model or "", _SGLANG, form.dtype or None, rank=rank.number, ranks=rank.ranks
    )


def _lmcache(form: names.Chunk) -> PageKind:
    _, ranks, rank = form.ranks.split("@")
    dtype = form.dtype[1:]
    return PageKind(
        names.read_back(form.model, names.DASH),
        _LMCACHE,
        _LMCACHE_DTYPES.get(dtype, dtype),
        rank=int(rank),
        ranks=int(ranks),
        layers=(int(form.layer[1:]),) if form.layer else None,
        compact=True,
        payload=without_header if form.backend == names.CONNECTOR else bytes,
    )


def _layers(layer_names: list[str]) -> tuple[int, ...] | None:
    numbers = [int(match[1]) for name in layer_names if (match := _LAYER_NUMBER.search(name))]
    return tuple(numbers) if len(numbers) == len(layer_names) else None


def _count(value: Any) -> int:
    if type(value) is not int or not 1 <= value <= MAX_BLOCK_SIZE:
        raise ValueError
    return value


def _tensor(safetensors: bytes) -> bytes:
    return safetensors[8 + int.from_bytes(safetensors[:8], "little") :]
