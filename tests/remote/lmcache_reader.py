"""Run with a real LMCache: prints, for each request, the chunks that its L2 adapter loads.

python -m tests.remote.lmcache_reader PORT CAPTURE
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
from lmcache.v1.distributed.api import ipc_key_to_object_keys
from lmcache.v1.distributed.l2_adapters import resp_l2_adapter
from lmcache.v1.memory_allocators.host_memory_allocator import HostMemoryAllocator
from lmcache.v1.memory_management import MemoryFormat
from lmcache.v1.multiprocess.custom_types import IPCCacheServerKey
from lmcache.v1.multiprocess.token_hasher import TokenHasher

port, capture = int(sys.argv[1]), Path(sys.argv[2])
settings = json.loads((capture / "truth.json").read_text())["parameters"]
config = resp_l2_adapter.RESPL2AdapterConfig("127.0.0.1", port, 1)
adapter, memory = resp_l2_adapter._create_resp_l2_adapter(config), HostMemoryAllocator(16 << 20)


def succeeds(query, task):
    while (bitmap := query(task)) is None:
        time.sleep(0.001)
    return bitmap.test(0)


def chunks(request, rank):
    tokens, size = request["tokens"], settings["block_size"]
    worker = settings["model"], settings["ranks"], rank
    span = IPCCacheServerKey(*worker, tuple(tokens), 0, len(tokens), "r", request["salt"] or "")
    for key in ipc_key_to_object_keys(span, TokenHasher(size).compute_chunk_hashes(tokens), [0])[0]:
        lookup = adapter.submit_lookup_and_lock_task([key], {})
        if not succeeds(adapter.query_lookup_and_lock_result, lookup):
            return
        page = memory.allocate(torch.Size([2, 2, size, 4]), torch.bfloat16, MemoryFormat.KV_2LTD)
        assert succeeds(adapter.query_load_result, adapter.submit_load_task([key], [page]))
        adapter.submit_unlock([key])
        yield bytes(page.byte_array).hex()


requests = map(json.loads, (capture / "requests.jsonl").read_text().splitlines())
ranks = range(settings["ranks"])
print(
    json.dumps([[c for rank in ranks for c in chunks(each, rank)] for each in requests]), flush=True
)
os._exit(0)  # the adapter's threads do not end
