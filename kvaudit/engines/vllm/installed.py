"""vLLM from 0.10.2: a real `Request`, hashed by the block hasher that the engine core gives it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from typing import Any

from kvaudit.engines.installed import accepted, find, loading, self_test

EVERY_FIELD = {
    "lora_name": "name",
    "lora_path": "/path",
    "lora_id": 1,
    "salt": "salt",
    "mm": [{"id": "image", "offset": 1, "length": 2}],
}

_hasher: Callable[[int], object]


def setup(options: Mapping[str, str]) -> dict[str, object]:
    global _hasher
    with loading("vllm", "0.10.2 to 0.36") as release:
        algo = options.get("algo") or find("CacheConfig", "vllm.config")().prefix_caching_hash_algo
        by_name = find("get_hash_fn_by_name", "vllm.utils.hashing", "vllm.utils")
        try:
            function = by_name(algo)
        except ValueError:
            raise SystemExit(f"release {release} has no algo {algo!r}") from None
        hashing = import_module("vllm.v1.core.kv_cache_utils")
        hashing.init_none_hash(function)
        _hasher = cache(lambda block_size: hashing.get_request_block_hasher(block_size, function))
        self_test(block_keys, EVERY_FIELD)
        return {"release": release, "algo": algo, "reach": 0, "root": hashing.NONE_HASH.hex()}


def block_keys(request: dict[str, Any], block_size: int) -> list[str]:
    return [key.hex() for key in engine_request(request, _hasher(block_size)).block_hashes]


def engine_request(
    request: Mapping[str, Any], hasher: object = None, extra_args: object = None
) -> Any:
    kind = find("Request", "vllm.v1.request")
    return kind(
        request_id="probe",
        prompt_token_ids=request["tokens"],
        sampling_params=find("SamplingParams", "vllm.sampling_params")(extra_args=extra_args),
        lora_request=_adapter(request),
        cache_salt=request.get("salt"),
        mm_features=_media(request) or None,
        block_hasher=hasher,
        **accepted(kind, pooling_params=None, eos_token_id=None),
    )


def _adapter(request: Mapping[str, Any]) -> object:
    if "lora_name" not in request:
        return None
    try:
        return find("LoRARequest", "vllm.lora.request")(
            lora_name=request["lora_name"],
            lora_int_id=request["lora_id"],
            lora_path=request["lora_path"],
        )
    except AssertionError as error:
        raise ValueError(str(error)) from None


def _media(request: Mapping[str, Any]) -> list[object]:
    """In prompt order, as the input processor hands them over."""
    return [
        find("MultiModalFeatureSpec", "vllm.multimodal.inputs")(
            data=None,
            modality="image",
            identifier=item["id"],
            mm_position=find("PlaceholderRange", "vllm.multimodal.inputs")(
                offset=item["offset"], length=item["length"]
            ),
        )
        for item in sorted(request.get("mm", ()), key=lambda item: item["offset"])
    ]
