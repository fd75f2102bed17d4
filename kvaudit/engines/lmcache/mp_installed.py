"""LMCache's multiprocess server, from 0.4.5: the file names of what its connector looks up.

The connector and its scheduler adapter make the key that they would send. The server's own hasher
and its `fs` adapter turn that into names.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from types import SimpleNamespace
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

EVERY_FIELD = {"lora_name": "name", "salt": "salt"}

_FORMATTER = KeyFormatter()
_hasher: Any
_connector: Any


def setup(options: Mapping[str, str]) -> dict[str, object]:
    global _hasher, _connector
    with loading("lmcache", "0.4.5 to 0.5.7") as release:
        config = find("MPServerConfig", "lmcache.v1.multiprocess.config")
        algo = options.get("algo") or config.hash_algorithm
        _hasher = find("TokenHasher", "lmcache.v1.multiprocess.token_hasher")(hash_algorithm=algo)
        require_algo(algo, _hasher.hash_func)
        _connector = without_init(
            find_connector("LMCacheMPConnector", "lmcache.integration.vllm.lmcache_mp_connector"),
            scheduler_adapter=_scheduler_adapter(),
            lazy_offload=False,
            _hit_alignment_tokens=1,
            _reserve_last_token_for_lookup=False,
        )
        self_test(block_keys, EVERY_FIELD)
        return setup_result(release, algo, _hasher.hash_to_bytes(_hasher.none_hash))


def block_keys(request: dict[str, Any], block_size: int) -> list[str]:
    adapter = _connector.scheduler_adapter
    _hasher.chunk_size = adapter.chunk_size = adapter.lmcache_tokens_per_chunk = block_size
    _connector.request_trackers = {}
    sent = intercepted(_connector.get_num_new_matched_tokens, connector_request(request), 0)
    if sent is None:
        return []
    if hasattr(sent, "token_bytes"):
        hashes = _hasher.compute_packed_chunk_hashes(sent.token_bytes)
    else:
        hashes = _hasher.compute_chunk_hashes(list(sent.token_ids))
    resolve = find("ipc_key_to_object_keys", "lmcache.v1.distributed.api")
    groups = accepted(resolve, object_group_ids=[0])
    keys = resolve(sent, hashes, **groups)
    return [_spell(key) for key in (keys[0] if groups else keys)]


def _spell(key: Any) -> str:
    name = find("_object_key_to_filename", "lmcache.v1.distributed.l2_adapters.fs_l2_adapter")(key)
    return _FORMATTER.spell(os.path.splitext(name)[0], key.chunk_hash, key.chunk_hash.hex())


def _scheduler_adapter() -> Any:
    """An adapter without a server. It stops when it has made the key to send."""
    kind = find("LMCacheMPSchedulerAdapter", "lmcache.integration.vllm.vllm_multi_process_adapter")

    def create_key(*arguments: object, **named: object) -> NoReturn:
        raise Intercepted(kind._create_key(*arguments, **named))

    return without_init(
        kind,
        model_name=MODEL,
        world_size=1,
        parallel_strategy=SimpleNamespace(num_kv_readers=1),
        is_healthy=True,
        _lookups={},
        _pending_lookups=set(),
        _create_key=create_key,
        _ensure_heartbeat_started=lambda _: None,
    )
