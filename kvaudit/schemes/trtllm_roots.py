"""What each generation of TensorRT-LLM's V2 manager hashes to get the root of a scope's tree."""

from __future__ import annotations

from hashlib import sha256

from kvaudit.core.scope import Scope, Value
from kvaudit.schemes.table import adapter_field, utf8
from kvaudit.schemes.trtllm_mixers import SALT_IDS


def lora_id(scope: Scope) -> int | None:
    return _unsigned("lora_id", adapter_field(scope, "lora_id"))


def salt_id(scope: Scope, rule: str) -> int | None:
    """An integer salt is an id already. An empty string has an id like any other."""
    salt = scope.spelled("salt")
    return SALT_IDS[rule](utf8(salt)) if isinstance(salt, str) else _unsigned("salt", salt)


def salt_bytes(scope: Scope) -> bytes | None:
    """For the generations that hash the string itself. An empty one is not absent."""
    salt = scope.spelled("salt")
    if salt is None or isinstance(salt, str):
        return None if salt is None else utf8(salt)
    raise ValueError("this generation of TensorRT-LLM takes only a string as salt, not its id")


def lora_seed(scope: Scope, rule: str) -> bytes:
    return _u64(lora_id(scope))


def taskid_seed(scope: Scope, rule: str) -> bytes:
    adapter, salt = _u64(lora_id(scope)), _u64(salt_id(scope, rule))
    return sha256(bytes([bool(adapter)]) + adapter + salt).digest() if salt else adapter


def tagged_seed(scope: Scope, rule: str) -> bytes:
    adapter = _u64(lora_id(scope), b"trtllm_kv_cache_v2_root_lora_task_id")
    return adapter + _u64(salt_id(scope, rule), b"trtllm_kv_cache_v2_root_cache_salt_id")


def scope_seed(scope: Scope, rule: str) -> bytes:
    adapter, salt = _u64(lora_id(scope)), _u64(salt_id(scope, rule))
    return bytes([bool(adapter) | bool(salt) << 1]) + adapter + salt


def string_salt_seed(scope: Scope, rule: str) -> bytes:
    adapter, text = _u64(lora_id(scope)), salt_bytes(scope)
    salt = b"" if text is None else _u64(len(text)) + text
    return bytes([bool(adapter) | bool(salt) << 1]) + adapter + salt


def untagged_seed(scope: Scope, rule: str) -> bytes:
    values = {"lora_id": lora_id(scope), "salt": salt_id(scope, rule)}
    return b"".join(_u64(values.get(name)) for name, _ in scope.fields)


def _u64(value: int | None, tag: bytes = b"") -> bytes:
    return b"" if value is None else tag + value.to_bytes(8, "little")


def _unsigned(name: str, value: Value | None) -> int | None:
    if value is None or (isinstance(value, int) and 0 <= value < 2**64):
        return value
    raise ValueError(f"TensorRT-LLM takes only an integer from 0 to 2^64-1 as {name}")
