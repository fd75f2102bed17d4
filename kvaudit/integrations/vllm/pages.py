"""vLLM's tensors, one a layer, as a pool of HND pages."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from kvaudit.integrations.vllm.engine import Engine, refusal

LAYOUT = "HND"

Arrangement = Callable[[Any], Any]
"""From vLLM's [block, head, token, content], of any strides, to [block, 2, head, token, dim]."""


def _by_token(cache: Any) -> Any:
    """Each token's key is followed by its value."""
    return cache.unflatten(3, (2, -1)).permute(0, 3, 1, 2, 4)


def _by_head(cache: Any) -> Any:
    """All of a head's keys are followed by all of its values."""
    blocks, heads, tokens, _ = cache.shape
    return cache.reshape(blocks, heads, 2, tokens, -1).transpose(1, 2)


_BACKENDS: dict[str, Arrangement] = {
    "FLASH_ATTN": _by_token,
    "FLASHINFER": _by_token,
    "FLEX_ATTENTION": _by_token,
    "TRITON_ATTN": _by_token,
    "CPU_ATTN": _by_head,
}
_LAYER_NUMBER = re.compile(r"(?:^|\.)(\d+)(?:\.|$)")


class Pages:
    """Gathers only the rows that are asked for, so the pool is never copied whole."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._torch = engine, import_module("torch")
        self._keys: Mapping[int, bytes] = {}
        spec = engine.group.kv_cache_spec
        if spec.kv_quant_mode:
            raise refusal(
                f"its cache is quantised ({engine.config.cache_config.cache_dtype}), and a "
                "snapshot has no place for the scales"
            )
        modules = engine.config.compilation_config.static_forward_context
        names = _in_layer_order(engine.group.layer_names)
        self._layers = [self._layer(name, modules[name], spec) for name in names]

    def expect(self, keys: Mapping[int, bytes]) -> None:
        """Sets the hash that each row must still have when it is copied."""
        self._keys = keys

    def __len__(self) -> int:
        return len(self._engine.pool.blocks)

    def __getitem__(self, rows: list[int]) -> Any:
        device = self._layers[0][0].device
        if device.type != "cpu":  # The engine's last step may have run on another stream.
            self._torch.accelerator.synchronize(device)
        # [row, kernel block, 2, head, token, dim] -> [row, 2, head, kernel block * token, dim]
        layers = [
            arrange(cache[rows].flatten(0, 1)).unflatten(0, (len(rows), -1)).movedim(1, 3)
            for cache, arrange in self._layers
        ]
        pages = self._torch.stack(layers, 1).flatten(4, 5).cpu()
        self._engine.require_idle()
        if any(self._engine.key_of(row) != self._keys[row] for row in rows):
            raise refusal("its pool changed during the copy. Serve nothing meanwhile")
        return pages

    def _layer(self, name: str, module: Any, spec: Any) -> tuple[Any, Arrangement]:
        """The layer's cache as [row, kernel block, head, token, content]: kernels split blocks."""
        backend, cache = module.attn_backend.get_name(), module.kv_cache
        if backend not in _BACKENDS:
            raise refusal(
                f"the page layout of attention backend {backend} is not known. Known: "
                f"{', '.join(_BACKENDS)}"
            )
        parts = max(len(cache) // len(self), 1)
        plain = (len(self) * parts, spec.num_kv_heads, spec.block_size / parts, 2 * spec.head_size)
        if tuple(cache.shape) != plain or cache.dtype != spec.dtype:
            raise refusal(
                f"{name} is {cache.dtype} {list(cache.shape)}, which is not {len(self)} pages of "
                f"{spec.num_kv_heads} heads with keys and values of size {spec.head_size}"
            )
        if backend == "CPU_ATTN" and not self._stores_plainly(module, _BACKENDS[backend]):
            raise refusal("this CPU's attention kernel packs its pages in an order of its own")
        return cache.unflatten(0, (len(self), parts)), _BACKENDS[backend]

    def _stores_plainly(self, module: Any, arrange: Arrangement) -> bool:
        """The order depends on the instruction set, so have the kernel fill a scratch block."""
        torch, scratch = self._torch, module.kv_cache.new_zeros(1, *module.kv_cache.shape[1:])
        _, heads, tokens, content = scratch.shape
        generator = torch.Generator().manual_seed(0)
        kv = torch.randn(2, tokens, heads, content // 2, generator=generator).to(scratch.dtype)
        module.impl.do_kv_cache_update(module, kv[0], kv[1], scratch, torch.arange(tokens))
        return bool(torch.equal(arrange(scratch)[0], kv.transpose(1, 2)))


def _in_layer_order(names: list[str]) -> list[str]:
    numbered = {int(found[1]): name for name in names if (found := _LAYER_NUMBER.search(name))}
    if sorted(numbered) != list(range(len(names))):
        raise refusal("its attention layers are not numbered from 0, one cache to a layer")
    return [numbered[number] for number in range(len(names))]
