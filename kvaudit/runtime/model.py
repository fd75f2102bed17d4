"""A transformer just large enough that a wrong page changes its answer."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import torch
from torch.nn import functional

from kvaudit.core.scope import Adapter
from kvaudit.runtime.pool import PageShape
from kvaudit.runtime.sequence import KVCache
from kvaudit.runtime.tree import Token

VOCABULARY = 256
LORA_RANK = 4


class TinyTransformer:
    """Random weights from a seed. Each adapter is a LoRA on the query, key and value projections.

    Its weights come from its identity, so every adapter exists. A salt changes nothing here.
    """

    def __init__(
        self,
        seed: int = 0,
        *,
        layers: int = 2,
        heads: int = 2,
        head_dim: int = 8,
        device: torch.device | str = "cpu",
    ) -> None:
        if head_dim % 2:
            raise ValueError("head_dim must be even, since positions rotate it in pairs")
        self.page_shape = PageShape(layers, heads, head_dim)
        self.device = torch.device(device)
        self._seed = seed
        self._width = width = heads * head_dim
        self._embedding = self._weights("embedding", VOCABULARY, width)
        self._qkv = self._weights("qkv", layers, width, 3 * width)
        self._out = self._weights("out", layers, width, width)
        self._up = self._weights("up", layers, width, 2 * width)
        self._down = self._weights("down", layers, 2 * width, width)
        self._head = self._weights("head", width, VOCABULARY)
        self._adapted: dict[Adapter, torch.Tensor] = {}

    def forward(self, tokens: Sequence[Token], cache: KVCache) -> torch.Tensor:
        """Writes the KV of `tokens` after the cache's history; returns the next token's logits."""
        start, stop = cache.history_length, cache.history_length + len(tokens)
        positions = torch.arange(start, stop, device=self.device)
        visible = torch.arange(stop, device=self.device) <= positions[:, None]
        hidden = self._embedding[[_embedding_row(token) for token in tokens]]
        for layer, qkv in enumerate(self._qkv_for(cache.scope.namespace.adapter)):
            projected = (_normalize(hidden) @ qkv).unflatten(1, (3, self.page_shape.heads, -1))
            query, key, value = projected.unbind(1)
            cache.write(layer, torch.stack([_rotate(key, positions), value], dim=1))
            keys, values = cache.read(layer, stop).to(hidden.dtype).permute(1, 2, 0, 3)
            attended = functional.scaled_dot_product_attention(
                _rotate(query, positions).transpose(0, 1), keys, values, visible
            )
            hidden = hidden + attended.transpose(0, 1).flatten(1) @ self._out[layer]
            expanded = functional.gelu(_normalize(hidden) @ self._up[layer])
            hidden = hidden + expanded @ self._down[layer]
        return _normalize(hidden[-1]) @ self._head

    def _qkv_for(self, adapter: Adapter | None) -> torch.Tensor:
        if adapter is None:
            return self._qkv
        if adapter not in self._adapted:
            layers, name = self.page_shape.layers, tuple(adapter)
            down = self._weights(f"{name} A", layers, self._width, LORA_RANK)
            up = self._weights(f"{name} B", layers, LORA_RANK, 3 * self._width)
            self._adapted[adapter] = self._qkv + down @ up
        return self._adapted[adapter]

    def _weights(self, name: str, *size: int) -> torch.Tensor:
        """Drawn on the CPU, so that every device gets the same model."""
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))
        return torch.normal(0, size[-2] ** -0.5, size, generator=generator).to(self.device)


def _embedding_row(token: Token) -> int:
    return (zlib.crc32(token) if isinstance(token, bytes) else token) % VOCABULARY


def _normalize(hidden: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(hidden, hidden.shape[-1:])


def _rotate(vectors: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Rotary position embedding of [tokens, heads, head_dim]."""
    x, y = vectors.chunk(2, dim=-1)
    frequencies = torch.logspace(0, -3, x.shape[-1], device=vectors.device)
    angles = positions[:, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([x * cos - y * sin, x * sin + y * cos], dim=-1)
