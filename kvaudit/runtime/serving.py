"""Greedy generation through the cache, and an uncached run to compare it with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from kvaudit.core.scope import Scope
from kvaudit.runtime.manager import KVCacheManager
from kvaudit.runtime.pool import PageShape
from kvaudit.runtime.sequence import KVCache
from kvaudit.runtime.tree import Token, logged


class Model(Protocol):
    page_shape: PageShape
    device: torch.device

    def forward(self, tokens: Sequence[Token], cache: KVCache) -> torch.Tensor:
        """Writes the KV of `tokens` after the cache's history; returns the next token's logits."""


@dataclass(frozen=True, repr=False, eq=False)
class Completion:
    scope: Scope
    prompt: Sequence[Token]
    output: list[int]
    logits: torch.Tensor
    """One row for each token of the output."""
    cached_tokens: int
    """How much of the prompt came from the cache."""

    def log_record(self) -> dict[str, Any]:
        """This request as a line of a request log."""
        tokens = {"tokens": logged(self.prompt), "output_tokens": self.output}
        return self.scope.as_record() | tokens


def generate(
    model: Model,
    manager: KVCacheManager,
    scope: Scope | None,
    prompt: Sequence[Token],
    new_tokens: int = 1,
) -> Completion:
    if not prompt or new_tokens < 1:
        raise ValueError("generation needs a prompt and at least one new token")
    output: list[int] = []
    logits: list[torch.Tensor] = []
    with manager.create_kv_cache(scope, prompt[:-1]) as cache:
        cached_tokens = cache.history_length
        pending = prompt[cached_tokens:]
        for _ in range(new_tokens):
            if not (cache.resume() and cache.resize(cache.history_length + len(pending))):
                raise MemoryError("the pool has too few pages left for this request")
            logits.append(model.forward(pending, cache))
            cache.commit(pending)
            output.append(int(logits[-1].argmax()))
            pending = output[-1:]
    return Completion(cache.scope, prompt, output, torch.stack(logits), cached_tokens)


def generate_uncached(
    model: Model, scope: Scope | None, prompt: Sequence[Token], new_tokens: int = 1
) -> Completion:
    """The right answer: the request alone on one large page, with no prefix to hit."""
    manager = KVCacheManager(
        "trtllm-v2-scope",
        model.page_shape,
        pages=1,
        block_size=max(len(prompt) + new_tokens, 1),
        device=model.device,
        enable_block_reuse=False,
    )
    return generate(model, manager, scope, prompt, new_tokens)
