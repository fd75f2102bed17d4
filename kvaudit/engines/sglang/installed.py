"""SGLang from 0.5.6: the storage hashes of the key that a real `Req` looks up in the radix tree.

From 0.5.15 SGLang compiles its hash on first use, which needs g++, ninja and OpenSSL's headers.
"""

from __future__ import annotations

from array import array
from collections.abc import Mapping
from functools import cache
from types import SimpleNamespace
from typing import Any, NoReturn

from kvaudit.engines.installed import Intercepted, find, intercepted, loading, parameters, self_test

EVERY_FIELD = {"lora_id": "adapter", "salt": "salt", "extra_key": "extra"}
BIGRAM = {"sha256": False, "sha256-bigram": True}
"""Whether the tree holds pairs of tokens, as it does under EAGLE."""

_RADIX = "sglang.srt.mem_cache.radix_cache"

_bigram: bool


def setup(options: Mapping[str, str]) -> dict[str, object]:
    global _bigram
    algo = options.get("algo", "sha256")
    if algo not in BIGRAM:
        raise SystemExit(f"algo must be one of {', '.join(BIGRAM)}")
    _bigram = BIGRAM[algo]
    with loading("sglang", "0.5.6 to 1.0.1") as release:
        self_test(block_keys, EVERY_FIELD)
        return {"release": release, "algo": algo, "reach": int(_bigram)}


def block_keys(request: dict[str, Any], block_size: int) -> list[str]:
    tree = _tree(block_size)
    key = intercepted(_scheduled(request).init_next_round_input, tree)
    if key is None:
        return []
    node = find("TreeNode", _RADIX)()
    node.key, node.parent = key, tree.root_node
    hashes = find("compute_node_hash_values", "sglang.srt.mem_cache.utils", _RADIX)
    return list(hashes(node, block_size))


def _scheduled(request: Mapping[str, Any]) -> Any:
    """The request as the scheduler holds it, after the front end's checks."""
    kind = find("Req", "sglang.srt.managers.req", "sglang.srt.managers.schedule_batch")
    namespace = {"cache_salt": request.get("salt"), "extra_key": request.get("extra_key")}
    if "cache_salt" not in parameters(kind):
        endpoint = find("OpenAIServingBase", "sglang.srt.entrypoints.openai.serving_base")
        namespace = {"extra_key": endpoint._compute_extra_key(None, SimpleNamespace(**namespace))}
    # A lookup leaves out the last token, so that one is always left to run.
    tokens = [*request["tokens"], 0]
    received = find("GenerateReqInput", "sglang.srt.managers.io_struct")(
        rid="probe", input_ids=tokens, **namespace
    )
    received.normalize_batch_and_arguments()
    return kind(
        rid=received.rid,
        origin_input_text="",
        origin_input_ids=array("q", tokens) if _takes_arrays(kind) else tokens,
        sampling_params=find("SamplingParams", "sglang.srt.sampling.sampling_params")(),
        lora_id=request.get("lora_id"),
        **{name: getattr(received, name) for name in namespace},
    )


@cache
def _takes_arrays(kind: Any) -> bool:
    return "array" in str(kind.__init__.__annotations__["origin_input_ids"])


@cache
def _tree(page_size: int) -> Any:
    """An empty tree that intercepts the key of a lookup, once the key is final."""

    def stop(root: object, key: object) -> NoReturn:
        raise Intercepted(key)

    settings = find("CacheInitParams", "sglang.srt.mem_cache.cache_init_params")(
        disable=False,
        req_to_token_pool=None,
        token_to_kv_pool_allocator=None,
        page_size=page_size,
        is_eagle=_bigram,
    )
    tree = find("RadixCache", _RADIX)(settings)
    tree._match_prefix_helper = stop
    return tree
