"""CPython's own `hash()`, computed the same way under any Python."""

from __future__ import annotations

from collections.abc import Callable

NONE = 0xFCA86420
"""An integer that hashes as `None` does from Python 3.12. Before that, `None` hashed by address."""

_WORD = 2**64 - 1
_MODULUS = 2**61 - 1
_PRIME_1, _PRIME_2, _PRIME_5 = 11400714785074694791, 14029467366897019727, 2870177450012600261


def portable_hash(value: object) -> int:
    """The hash of an integer, or of nested tuples of integers."""
    if isinstance(value, int):
        return _signed(value % _MODULUS if value >= 0 else -(-value % _MODULUS), -2)
    assert isinstance(value, tuple)
    state = _PRIME_5
    for item in value:
        state = _rotate(state + portable_hash(item) * _PRIME_2, 31) * _PRIME_1
    return _signed(state + (len(value) ^ _PRIME_5 ^ 3527539), 1546275796)


def string_hash(text: str, seed: int, python: tuple[int, ...]) -> int:
    """The hash of ASCII text, not empty, under `PYTHONHASHSEED=seed`: SipHash."""
    per_word, final = (1, 3) if python >= (3, 11) else (2, 4)
    key = _secret(seed) * 2
    start = b"somepseudorandomlygeneratedbytes"
    state = [
        int.from_bytes(start[i : i + 8], "big") ^ int.from_bytes(key[i : i + 8], "little")
        for i in range(0, 32, 8)
    ]
    data = text.encode("ascii") + bytes(7 - len(text) % 8) + bytes([len(text) % 256])
    for i in range(0, len(data), 8):
        word = int.from_bytes(data[i : i + 8], "little")
        state[3] ^= word
        state = _sip_rounds(state, per_word)
        state[0] ^= word
    state[2] ^= 0xFF
    a, b, c, d = _sip_rounds(state, final)
    return _signed(a ^ b ^ c ^ d, -2)


def _secret(seed: int) -> bytes:
    """Seed 0 turns randomisation off. Any other starts a linear congruential generator."""
    if not seed:
        return bytes(16)
    return bytes((seed := (seed * 214013 + 2531011) % 2**32) >> 16 & 0xFF for _ in range(16))


def _sip_rounds(state: list[int], count: int) -> list[int]:
    a, b, c, d = state
    for first, second in ((13, 16), (17, 21)) * count:
        a, c = (a + b) & _WORD, (c + d) & _WORD
        a, b, c, d = c, _rotate(b, first) ^ a, _rotate(a, 32), _rotate(d, second) ^ c
    return [a, b, c, d]


def _rotate(word: int, bits: int) -> int:
    word &= _WORD
    return (word << bits | word >> (64 - bits)) & _WORD


def _signed(word: int, for_minus_one: int) -> int:
    """In C, a hash of -1 means an error."""
    value = (word + 2**63 & _WORD) - 2**63
    return for_minus_one if value == -1 else value


_SAMPLE = (-1, -(2**63), (0, 2**31, 2**64 - 1), 2**255, ())

tuple_hash: Callable[[object], int] = (
    hash if hash(_SAMPLE) == portable_hash(_SAMPLE) else portable_hash
)
"""`portable_hash`, by the interpreter where it agrees. Integers and tuples take no seed."""
