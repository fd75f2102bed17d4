"""Writes the events that an engine sends when it serves requests with an empty, unlimited cache."""

import json
from itertools import pairwise

import msgpack

from tests.audit.caches import BLOCK, keys


def write_vllm(path, scheme, requests, lookahead=0):
    """In the format of 0.33 and later, with 64-bit hashes."""
    pool, events = set(), []
    for record in requests:
        chain = [int(key[-16:], 16) for key in keys(scheme, record)]
        name, tokens = record.get("lora_name"), record["tokens"]
        for depth, key in enumerate(chain):
            extra = list(filter(None, [name, None if depth else record.get("salt")]))
            event = _stored(chain, depth, tokens) | {"extra_keys": [extra or None]}
            event |= {"lora_id": record.get("lora_id"), "lora_name": name, "group_idx": 0}
            if lookahead:
                event["lookahead_token_ids"] = [tokens[(depth + 1) * BLOCK :][:lookahead]]
            events += [event] * (key not in pool)
            pool.add(key)
    return _write(path, events)


def write_sglang(path, scheme, requests, *, arrays=False):
    """In the format of 0.5.23, or with `arrays` of 0.5.18. No request may repeat a block."""
    events = []
    for record in requests:
        chain = [int.from_bytes(bytes.fromhex(k), "big", signed=True) for k in keys(scheme, record)]
        units = record["tokens"]
        units = list(pairwise(units)) if "bigram" in scheme else units
        salt = {"cache_salt": record["salt"]} if "salt" in record else {}
        name = {"lora_name": record["lora_name"]} if "lora_name" in record else {}
        for depth in range(len(chain)):
            event = _stored(chain, depth, units)
            events.append(
                [*event.values(), *filter(None, [salt])] if arrays else event | salt | name
            )
    return _write(path, events)


def write_trtllm(path, scheme, requests):
    """The V2 manager with whole keys. No request may repeat a block."""
    events = []
    for number, record in enumerate(requests):
        tokens = [{"token_id": token} for token in record["tokens"]]
        blocks = [
            {"block_hash": key, "tokens": tokens[depth * BLOCK :][:BLOCK]}
            for depth, key in enumerate(keys(scheme, record))
        ]
        data = {"type": "stored", "parent_hash": None, "blocks": blocks}
        events.append({"event_id": number, "data": data, "hash_algo": "v2_sha256"})
    path.write_text(json.dumps(events))
    return path


def write_sglang_store(store, scheme, requests):
    store.mkdir()
    for key in {key for record in requests for key in keys(scheme, record)}:
        (store / f"{key}_model_0_1.bin").write_bytes(bytes(64))
    return store


def _stored(chain, depth, units):
    return {
        "type": "BlockStored",
        "block_hashes": [chain[depth]],
        "parent_block_hash": chain[depth - 1] if depth else None,
        "token_ids": units[depth * BLOCK :][:BLOCK],
        "block_size": BLOCK,
        "lora_id": None,
        "medium": "GPU",
    }


def _write(path, events):
    path.write_bytes(b"".join(msgpack.packb([0.0, [event], 0]) for event in events))
    return path
