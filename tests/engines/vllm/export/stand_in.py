"""The attributes of a `vllm.LLM` that the export reads, driven by events that vLLM published."""

import sys
from collections import defaultdict
from types import SimpleNamespace as Bag

import msgpack
import torch

from tests.captures import CAPTURES, read_lines, truth

LAYERS, HEADS, HEAD = 11, 3, 4
"""With over ten layers, their names do not sort as their numbers do."""
GROUP = bytes(4)
SPLITS = ("tensor", "pipeline", "data", "prefill_context", "decode_context")


class FullAttentionSpec(Bag):
    pass


class BlockPool:
    """`full` gives the whole hash for what an event shows of it."""

    def __init__(self, size, block_size, full):
        self.blocks = [Bag(block_id=row, block_hash=None) for row in range(size)]
        self.hash_block_size, self.enable_kv_cache_events = block_size, False
        self.kv_event_queue, self._stored, self._full = [], [], full

    @property
    def cached_block_hash_to_block(self):
        held = defaultdict(dict)
        for block in self._stored:
            held[block.block_hash][block.block_id] = block
        lone = {key: next(iter(each.values())) for key, each in held.items() if len(each) == 1}
        return Bag(_cache={**held, **lone})

    def take_events(self):
        events, self.kv_event_queue = self.kv_event_queue, []
        return events

    def _build_block_stored_event(self, request, event):
        return dict(event)

    def happen(self, event, adapter_path):
        if event["type"] == "AllBlocksCleared":
            for block in list(self._stored):
                self._evict(block)
        for shown in event["block_hashes"] if event.get("medium") == "GPU" else ():
            key = self._full[shown] + GROUP
            if event["type"] == "BlockRemoved":
                self._evict(next(block for block in self._stored if block.block_hash == key))
            else:
                self._stored.append(next(b for b in self.blocks[::-1] if b.block_hash is None))
                self._stored[-1].block_hash = key
        if self.enable_kv_cache_events:
            if event["type"] == "BlockStored":
                request = Bag(lora_request=adapter_path and Bag(lora_path=adapter_path))
                event = self._build_block_stored_event(request, event)
            self.kv_event_queue.append(event)

    def _evict(self, block):
        self._stored.remove(block)
        block.block_hash = None


class LLM:
    """The engine of a capture, before its first request. `kv` is what its pool is to hold."""

    def __init__(
        self, monkeypatch, capture, backend="FLASH_ATTN", parts=1, device="cpu", block_size=16
    ):
        self.truth, self.folder = truth(capture), CAPTURES / capture
        self.log = self.folder / "requests.jsonl"
        self.paths = {r["lora_id"]: r["lora_path"] for r in read_lines(self.log) if r["lora_id"]}
        with (self.folder / "events.msgpack").open("rb") as file:
            self.batches = [events for _, events, _ in msgpack.Unpacker(file)]
        self.published, self.full = [], {}
        self.learn(key for request in self.truth["requests"] for key in request["block_hashes"])

        self.vllm = Bag(__version__=self.truth["release"])
        self.hashing = Bag(
            NONE_HASH=bytes.fromhex(self.truth["root"]),
            get_none_hash_seed=lambda: self.truth["seed"] or "vllm-none-hash",
        )
        monkeypatch.setitem(sys.modules, "vllm", self.vllm)
        monkeypatch.setitem(sys.modules, "vllm.v1.core.kv_cache_utils", self.hashing)

        size = self.truth["pool_blocks"]
        generator = torch.Generator().manual_seed(0)
        shape = (size, LAYERS, 2, HEADS, block_size, HEAD)
        self.kv = torch.randn(shape, generator=generator).bfloat16()
        self.layers = {
            f"model.layers.{n}.self_attn.attn": _layer(self.kv[:, n].to(device), backend, parts)
            for n in range(LAYERS)
        }
        self.spec = FullAttentionSpec(
            block_size=block_size, num_kv_heads=HEADS, head_size=HEAD, dtype=torch.bfloat16
        )
        self.spec.kv_quant_mode = 0
        self.group = Bag(kv_cache_spec=self.spec, layer_names=sorted(self.layers))
        self.pool = BlockPool(size, block_size, self.full)
        self.cache = Bag(enable_prefix_caching=True, prefix_caching_hash_algo=self.truth["algo"])
        self.parallel = Bag(**{f"{split}_parallel_size": 1 for split in SPLITS})
        self.parallel.distributed_executor_backend = "uni"
        self.config = Bag(
            cache_config=self.cache,
            parallel_config=self.parallel,
            compilation_config=Bag(static_forward_context=self.layers),
            speculative_config=None,
        )
        self.scheduler = Bag(
            requests={},
            kv_cache_manager=Bag(block_pool=self.pool),
            kv_cache_config=Bag(kv_cache_groups=[self.group]),
        )
        core = Bag(vllm_config=self.config, scheduler=self.scheduler)
        self.llm_engine = Bag(engine_core=Bag(engine_core=core))

    def learn(self, hashes):
        for key in map(bytes.fromhex, hashes):
            self.full[key] = self.full[int.from_bytes(key[-8:], "big")] = key

    def step(self, *events):
        for event in events:
            self.pool.happen(event, self.paths.get(event.get("lora_id")))
        self.published.append(self.pool.take_events())

    def serve(self, batches=None):
        for events in self.batches if batches is None else batches:
            self.step(*events)

    def pages_under(self, key):
        blocks = self.pool.blocks
        return [self.kv[b.block_id] for b in blocks if b.block_hash == bytes.fromhex(key) + GROUP]


def _layer(kv, backend, parts):
    """Fills [block, head, token, content] through the views that the backend writes through."""
    kv = torch.stack(kv.chunk(parts, dim=3), 1).flatten(0, 1)
    blocks, _, _, tokens, _ = kv.shape
    if backend == "CPU_ATTN":
        cache = kv.new_zeros(blocks, HEADS, tokens, 2 * HEAD)
        keys, values = _cpu_views(cache)
    else:  # In memory, tokens come before heads.
        cache = kv.new_zeros(blocks, tokens, HEADS, 2 * HEAD).transpose(1, 2)
        keys, values = cache.split(HEAD, dim=-1)
    keys[:], values[:] = kv[:, 0], kv[:, 1]
    impl = Bag(do_kv_cache_update=_cpu_update)
    return Bag(kv_cache=cache, attn_backend=Bag(get_name=lambda: backend), impl=impl)


def _cpu_views(cache):
    return cache.view(len(cache), HEADS, -1, HEAD).chunk(2, dim=2)


def _cpu_update(layer, keys, values, cache, slots):
    for view, new in zip(_cpu_views(cache), (keys, values), strict=True):
        view[0][:, slots] = new.transpose(0, 1)
