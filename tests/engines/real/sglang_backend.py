"""Looks requests up in a store with SGLang 1.0.1's own keys, model name and file backend.

python -m tests.engines.real.sglang_backend STORE LOG MODEL DTYPE PAGE_SIZE PAGE_BYTES
prints, for each request, the key and the SHA-256 of every page that the backend loads.
"""

import hashlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from sglang.srt.managers.cache_controller import storage_model_name
from sglang.srt.mem_cache.hicache_storage import HiCacheFile, HiCacheStorageConfig
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from kvaudit.engines.sglang import installed as engine


def main(store, log, model, dtype, page_size, page_bytes):
    host_pool = SimpleNamespace(storage_format_tag=MHATokenToKVPoolHost.storage_format_tag)
    config = HiCacheStorageConfig(
        tp_rank=0,
        tp_size=1,
        pp_rank=0,
        pp_size=1,
        attn_cp_rank=0,
        attn_cp_size=1,
        is_mla_model=False,
        enable_storage_metrics=False,
        is_page_first_layout=True,
        model_name=storage_model_name(model, host_pool, getattr(torch, dtype)),
    )
    backend = HiCacheFile(config, store)

    def load(key):
        page = backend.get(key, torch.empty(int(page_bytes), dtype=torch.uint8))
        return hashlib.sha256(page.numpy()).hexdigest()

    engine.setup({})  # It sends a request through SGLang's `Req`, radix tree and storage hash.
    for line in Path(log).read_text().splitlines():
        keys = engine.block_keys(json.loads(line), int(page_size))
        yield {key: load(key) for key in keys[: backend.batch_exists(keys)]}


if __name__ == "__main__":
    print(json.dumps(list(main(*sys.argv[1:]))))
