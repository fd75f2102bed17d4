"""Workloads, and a stand-in model whose KV says where it came from."""

import json
import random

import torch

from kvaudit.core.scope import Scope
from kvaudit.runtime import KVCacheManager, PageShape, ReuseScope, generate

BLOCK = 8
SHAPE = PageShape(layers=1, heads=1, head_dim=2)

# Under `untagged`, the second and third meet, so do the fourth and fifth, and the last two are one.
REUSE_SCOPES = [
    ReuseScope(),
    ReuseScope(lora_id=7),
    ReuseScope(salt=7),
    ReuseScope(lora_id=3, salt=5),
    ReuseScope(salt=3, lora_id=5),
    ReuseScope(lora_id=7, salt=11),
    ReuseScope(salt=11, lora_id=7),
]
# vLLM up to 0.30 gives the adapter `sql` and the salt `sql` the same first block.
VLLM_SCOPES = [
    Scope(),
    Scope.of({"lora_id": 1, "lora_name": "sql", "lora_path": "/adapters/sql"}),
    Scope.of({"salt": "sql"}),
    Scope.of({"salt": "other"}),
]


def new_cache(scheme="trtllm-v2-scope", pages=64, shape=SHAPE, **options):
    return KVCacheManager(scheme, shape, pages=pages, **{"block_size": BLOCK, **options})


def store(cache, scope, tokens, **options):
    """Commits `tokens` with no model behind them. Returns how many were reused."""
    tokens = list(tokens)
    with cache.create_kv_cache(scope, tokens[:-1], **options) as sequence:
        reused = sequence.history_length
        assert sequence.resume()
        assert sequence.resize(len(tokens))
        sequence.commit(tokens[reused:])
    return reused


def contents(cache):
    """All that a cache could serve, whatever pages it sits on."""
    return {
        block.key: (
            block.parent.key,
            block.tokens,
            block.writer.fields,
            block.foreign,
            cache.pool.tensor[block.page].float().tolist(),
        )
        for block in cache.tree
    }


def workload(seed, scopes=REUSE_SCOPES, requests=40):
    """Prompts that branch off earlier ones anywhere, so most matches end inside a block."""
    rng = random.Random(seed)
    prompts = [[rng.randrange(4) for _ in range(2 * BLOCK)] for _ in range(2)]
    for _ in range(requests):
        stem = rng.choice(prompts)[: rng.randrange(5 * BLOCK)]
        prompts.append(stem + [rng.randrange(4) for _ in range(rng.randint(1, 2 * BLOCK))])
        yield rng.choice(scopes), prompts[-1], rng.randint(1, 4)


def serve(model, cache, requests):
    return [generate(model, cache, *request) for request in requests]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def edit_index(snapshot, edit):
    index = snapshot / "index.jsonl"
    write_lines(index, edit([json.loads(line) for line in index.read_text().splitlines()]))


def without_foreign(lines):
    return [{name: value for name, value in line.items() if name != "foreign"} for line in lines]


class Tracer:
    """Stores each token as K and, as V, one bit for every namespace that its KV depends on.

    The bits travel as real KV does, through the page table, copies and snapshots. So they show
    poison without the cache's own bookkeeping, even where a salt would leave the logits alone.
    """

    page_shape = PageShape(layers=1, heads=1, head_dim=1)
    device = torch.device("cpu")

    def __init__(self):
        self._bits = {}
        self.foreign_reads = 0

    def bit(self, scope):
        return self._bits.setdefault(scope.namespace, 1 << len(self._bits))

    def forward(self, tokens, cache):
        sources = own = self.bit(cache.scope)
        for bits in cache.read(0, cache.history_length)[:, 1].flatten().tolist():
            assert bits, "a position was read that nobody wrote"
            sources |= int(bits)
        self.foreign_reads += sources != own
        kv = torch.tensor([[token, sources] for token in tokens], dtype=torch.float32)
        cache.write(0, kv[..., None, None])
        # A page is judged as a whole, so slots that were copied into it take on its sources too.
        index, filled = divmod(cache.history_length, cache.pool.block_size)
        cache.pool.tensor[cache.page_table[index], 0, 1, 0, :filled] = sources
        return torch.eye(4)[tokens[-1] % 4]

    def is_poisoned(self, cache, block):
        stored, sources = cache.pool.tensor[block.page, 0, :, 0, : len(block.tokens), 0].tolist()
        assert stored == list(block.tokens)
        return set(sources) != {self.bit(block.writer)}
