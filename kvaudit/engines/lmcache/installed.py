"""LMCache in vLLM's process, from 0.3.6: the key strings of what its connector looks up.

The connector gets a request, and all that it passes to its lookup client goes on to the real token
database. The root, and every algorithm but `builtin`, come from the vLLM beside it, if any.
A last chunk that is not full is left out.
"""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import Any, NoReturn

from kvaudit.engines.installed import (
    Intercepted,
    accepted,
    find,
    intercepted,
    loading,
    self_test,
    without_init,
)
from kvaudit.engines.lmcache.connectors import (
    MODEL,
    KeyFormatter,
    connector_request,
    find_connector,
    require_algo,
    setup_result,
)

EVERY_FIELD = {"lora_name": "name", "salt": "salt", "tags": {"user": "alice"}}

_FORMATTER = KeyFormatter()
_database: Any
_connector: Any


class _LookupClient:
    def lookup_cache(self, lookup_id: str) -> int:
        return -1  # Not looked up before.

    def lookup(self, token_ids: object, lookup_id: str, **passed: object) -> NoReturn:
        raise Intercepted(list(_database.process_tokens(token_ids, **passed)))


def setup(options: Mapping[str, str]) -> dict[str, object]:
    global _database, _connector
    with loading("lmcache", "0.3.6 to 0.5.7") as release:
        chosen = {"pre_caching_hash_algorithm": options["algo"]} if "algo" in options else {}
        config = find("LMCacheEngineConfig", *_module_names("v1.config")).from_defaults(**chosen)
        kind = find("ChunkedTokenDatabase", *_module_names("v1.token_database"))
        _database = kind(config, _metadata())
        algo = config.pre_caching_hash_algorithm
        require_algo(algo, _database.hash_func)
        _connector = without_init(
            find_connector(
                "LMCacheConnectorV1Impl", *_module_names("integration.vllm.vllm_v1_adapter")
            ),
            config=config,
            kv_role="kv_both",
            lookup_client=_LookupClient(),
            skip_last_n_tokens=0,
            _lookup_requests_in_step=[],
            _requests_priority={},
        )
        self_test(block_keys, EVERY_FIELD)
        return setup_result(release, algo, _as_bytes(import_module(kind.__module__).NONE_HASH))


def block_keys(request: dict[str, Any], block_size: int) -> list[str]:
    # Reuse one database: a new one would pick a new random root for all of them.
    _database.chunk_size = block_size
    chunks = intercepted(_connector.get_num_new_matched_tokens, connector_request(request), 0)
    return [_spell(key) for start, end, key in chunks or () if end - start == block_size]


def _spell(key: Any) -> str:
    value = key.chunk_hash
    written = value.hex() if isinstance(value, bytes) else f"{value:x}"
    return _FORMATTER.spell(key.to_string(), _as_bytes(value), written)


def _as_bytes(value: bytes | int) -> bytes:
    if isinstance(value, bytes):
        return value
    return value.to_bytes(8 if value < 2**64 else 32, "big", signed=value < 0)


def _module_names(module: str) -> tuple[str, str]:
    return f"lmcache.inprocess.{module}", f"lmcache.{module}"


def _metadata() -> object:
    try:
        kind = find("LMCacheMetadata", *_module_names("v1.metadata"))
    except AttributeError:
        kind = find("LMCacheEngineMetadata", "lmcache.config")
    return kind(
        model_name=MODEL,
        world_size=1,
        worker_id=0,
        kv_dtype=import_module("torch").bfloat16,
        kv_shape=(1, 2, 1, 1, 1),
        **accepted(kind, local_world_size=1, local_worker_id=0, fmt="vllm"),
    )
