"""TensorRT-LLM's 64-bit V1 hash, its rules for a salt's id, and the roots of its V2 trees."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256

import numpy as np
from blake3 import blake3

from kvaudit.core.request import Media, Tokens
from kvaudit.core.scope import Scope, Value
from kvaudit.schemes.table import adapter_field, utf8

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B9
_C1, _C2 = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def v1_chain(
    tokens: Tokens,
    block_size: int,
    lora_id: int | None = None,
    salt_id: int | None = None,
    media: Sequence[Media] = (),
    parent: int = 0,
) -> list[bytes]:
    """The V1 hash of each block, a short last one included."""
    words = _mix32(tokens)
    adapter = [] if lora_id is None else [_mix64(lora_id)]
    salt = [] if salt_id is None else [_mix64(salt_id)]
    keys = []
    for start in range(0, len(words), block_size):
        block = words[start : start + block_size]
        state = len(block) ^ (parent * _C1 & _MASK)
        inputs = _media_words(media, start, start + len(block)) if media else ()
        for word in (*(() if parent else salt), *block, *adapter, *inputs):
            state ^= (word + (state << 6) + (state >> 2)) & _MASK
        parent = state
        keys.append(state.to_bytes(8, "big"))
    return keys


def _media_words(media: Sequence[Media], start: int, end: int) -> Iterator[int]:
    for item in media:
        if item.offset < end and start < item.offset + item.length:
            try:
                digest = np.frombuffer(bytes.fromhex(item.id), "<u4").reshape(8)
            except ValueError:
                raise ValueError("TensorRT-LLM takes only 64 hex digits as a media id") from None
            yield from _mix32(digest)
            yield _mix64(max(start - item.offset, 0))


def _mix32(values: Tokens) -> list[int]:
    x = values.astype(np.uint32)
    for _ in range(2):
        x = (x ^ x >> 16) * np.uint32(0x45D9F3B)
    mixed: list[int] = ((x ^ x >> 16) + np.uint32(_GOLDEN)).tolist()
    return mixed


def _mix64(x: int) -> int:
    x = (x ^ x >> 30) * _C1 & _MASK
    x = (x ^ x >> 27) * _C2 & _MASK
    return ((x ^ x >> 31) + _GOLDEN) & _MASK


def _sha256_id(salt: bytes) -> int:
    return int.from_bytes(sha256(salt).digest()[:8], "little")


def _blake3_id(salt: bytes) -> int:
    return int.from_bytes(blake3(salt).digest(8), "little")


def _libstdcxx_id(salt: bytes) -> int:
    """GCC's `std::hash<std::string>` on 64-bit Linux, a MurmurHash2."""
    factor = 0xC6A4A7935BD1E995

    def scramble(x: int) -> int:
        x = x * factor & _MASK
        return x ^ x >> 47

    whole = len(salt) // 8 * 8
    state = (0xC70F6907 ^ len(salt) * factor) & _MASK
    for (word,) in struct.iter_unpack("<Q", salt[:whole]):
        state = (state ^ scramble(word) * factor) * factor & _MASK
    if rest := salt[whole:]:
        state = (state ^ int.from_bytes(rest, "little")) * factor & _MASK
    return scramble(state ^ state >> 47)


SALT_IDS: dict[str, Callable[[bytes], int]] = {
    "sha256": _sha256_id,
    "blake3": _blake3_id,
    "libstdcxx": _libstdcxx_id,
}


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
