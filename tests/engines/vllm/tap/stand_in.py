"""As much of vLLM 0.30's scheduler as the tap touches. As a program, it serves until it is killed.

python -m tests.engines.vllm.tap.stand_in LOG
"""

import hashlib
import itertools
import json
import pickle
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from kvaudit.engines.vllm.tap import register

_IDS = itertools.count()


def sha256(value):
    return hashlib.sha256(pickle.dumps(value, 5)).digest()


def modules(release="0.30.0", root=None, algo="sha256"):
    """What to put into `sys.modules`."""
    root = root or sha256("vllm-none-hash")

    class Scheduler:
        hash_block_size = 16
        vllm_config = SimpleNamespace(cache_config=SimpleNamespace(prefix_caching_hash_algo=algo))

        def add_request(self, request):
            return "added"

        def _free_request(self, request, delay_free_blocks=False):
            return "freed"

        def shutdown(self):
            return "stopped"

    return {
        "vllm": SimpleNamespace(__version__=release),
        "vllm.v1.core.sched.scheduler": SimpleNamespace(Scheduler=Scheduler),
        "vllm.v1.core.kv_cache_utils": SimpleNamespace(NONE_HASH=root),
    }


def start():
    register()
    return sys.modules["vllm.v1.core.sched.scheduler"].Scheduler()


def request(row, cached=0, **more):
    """A log record as the engine's request, when it has finished."""
    tokens, adapter = [*row["tokens"], *row.get("output_tokens", ())], None
    if row.get("lora_name"):
        names = {name: row[name] for name in ("lora_name", "lora_path")}
        adapter = SimpleNamespace(**names, lora_int_id=row["lora_id"])
    key, keys = sys.modules["vllm.v1.core.kv_cache_utils"].NONE_HASH, []
    for at in range(0, len(tokens) - 15, 16):
        extra = tuple(filter(None, [row.get("lora_name"), at == 0 and row.get("salt")]))
        keys.append(key := sha256((key, tuple(tokens[at : at + 16]), extra or None)))
    fields = {
        "request_id": f"request-{next(_IDS)}",
        "arrival_time": time.time(),
        "all_token_ids": tokens,
        "_all_token_ids": tokens,
        "num_prompt_tokens": len(row["tokens"]),
        "block_hashes": keys,
        "cache_salt": row.get("salt"),
        "lora_request": adapter,
        "mm_features": [],
        "prompt_embeds": None,
        "prefill_stats": SimpleNamespace(num_cached_tokens=cached),
        "num_preemptions": 0,
        "resumable": False,
    }
    return SimpleNamespace(**fields | more)


def serve(scheduler, each):
    assert scheduler.add_request(each) == "added"
    each.prefill_stats = None
    assert scheduler._free_request(each, delay_free_blocks=True) == "freed"


if __name__ == "__main__":
    sys.modules.update(modules())
    scheduler = start()
    for line in Path(sys.argv[1]).read_text().splitlines():
        serve(scheduler, request(json.loads(line)))
    scheduler.shutdown()
    for number in range(100_000):
        serve(scheduler, request({"tokens": [number] * 64, "salt": "the load"}))
        if number == 300:
            print("under load", flush=True)
