"""A few tenants that share a system prompt on the reference runtime. Needs torch."""

from __future__ import annotations

import json
import os
import random
from pathlib import Path
from typing import NamedTuple

from kvaudit.runtime import (
    Completion,
    KVCacheManager,
    ReuseScope,
    TinyTransformer,
    generate,
    generate_uncached,
)
from kvaudit.runtime.model import VOCABULARY

BLOCK_SIZE = 8
SYSTEM_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = 32, 8, 8

TRAFFIC = (
    ("A", ReuseScope()),
    # Under `untagged`, an adapter id and an equal salt get the same keys.
    ("B", ReuseScope(lora_id=7)),
    ("C", ReuseScope(salt=7)),
    # So do two scopes with their values swapped.
    ("D", ReuseScope(lora_id=3, salt=5)),
    ("E", ReuseScope(salt=3, lora_id=5)),
    # A tenant that sends its fields in another order misses its own pages.
    ("F", ReuseScope(lora_id=7, salt=904_611_327)),
    ("F", ReuseScope(salt=904_611_327, lora_id=7)),
)


class Reply(NamedTuple):
    tenant: str
    completion: Completion
    wrong_tokens: int
    """How many tokens of the answer differ from those of a run with no cache."""


class Server:
    def __init__(self, scheme: str) -> None:
        self.model = TinyTransformer()
        self.cache = KVCacheManager(scheme, self.model.page_shape, pages=64, block_size=BLOCK_SIZE)
        self._served: list[Reply] = []

    def serve_traffic(self) -> list[Reply]:
        """The same requests every time: the system prompt, then a question of their own."""
        rng = random.Random(0)
        system = rng.choices(range(VOCABULARY), k=SYSTEM_TOKENS)
        replies = []
        for tenant, scope in TRAFFIC:
            prompt = system + rng.choices(range(VOCABULARY), k=QUESTION_TOKENS)
            served = generate(self.model, self.cache, scope, prompt, ANSWER_TOKENS)
            right = generate_uncached(self.model, scope, prompt, ANSWER_TOKENS)
            wrong_tokens = sum(a != b for a, b in zip(served.output, right.output, strict=True))
            replies.append(Reply(tenant, served, wrong_tokens))
        self._served += replies
        return replies

    def save(self, snapshot: Path, log: Path) -> None:
        """Writes the cache and the request log. They hold salts, so both are private."""
        self.cache.save(snapshot)
        with open(log, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            for reply in self._served:
                print(json.dumps(reply.completion.log_record()), file=file)
