"""Different values that a faulty key function may hash alike."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from pathlib import Path
from random import Random

SEPARATORS = (
    *("", ":", "|", ",", ";", "/", "-", "_", ".", " ", "\0", "\n", "\t", "@", "%", "=", "&", "#"),
    *("+", "~", "$", "\1", "\x1e", "\x1f", "::", "||", "__", "--", ", ", "', '", '","', '", "'),
)
TAG_SEPARATORS = ("", ":", "|", ",", ";", "&", "@", " ", "\0", "\n")
ASSIGNMENTS = ("=", ":", "%", "", "\0")
ALIASES = {"lora_name": ("lora", "adapter"), "lora_id": ("lora",), "salt": ("cache_salt",)}
"""What people call a field when they tag it."""

MULTIPLIERS = (1009, 1313, 5381, 8191, 10007, 32000, 65536, 65537, 65599, 131071, 1000003, 16777619)
MODULI = (255, 1000, 10000, 32000, 50257, 65521, 65535, 10**6, 10**9 + 7, 2**31 - 1)
DRAWS = 1000
"""Random values of a field: enough to collide if it is cut to 16 bits."""

SHORT_DIGESTS = {
    "sha256, first 5 bytes": ("t210179", "t1692729"),
    "sha1, first 5 bytes": ("t741710", "t1161309"),
    "md5, first 5 bytes": ("t68451", "t158648"),
    "blake2b, first 5 bytes": ("t1234075", "t2327478"),
    "sha256, last 4 bytes": ("t17211", "t54733"),
    "sha1, last 4 bytes": ("t5213", "t18128"),
    "md5, last 4 bytes": ("t18496", "t39615"),
    "blake2b of 4 bytes": ("t15385", "t210367"),
    "xxh32": ("t22690", "t823309"),
    "adler32": ("t120", "t201"),
    "crc32": ("plumless", "buckeroo"),
    "FNV-1a": ("costarring", "liquid"),
    "31 * h + c": ("Aa", "BB"),
    "33 * h + c": ("ab", "bA"),
}

_MAX_LITERALS = 40


def _one_place(length: int, places: range | tuple[int, ...]) -> list[str]:
    return ["a" * length, *("a" * at + "b" + "a" * (length - at - 1) for at in places)]


def _random_numbers() -> list[int]:
    return Random(0).sample(range(2**31), DRAWS)


def _moved_digits() -> Iterator[tuple[int, int]]:
    for base in (10, 16, 256):
        for width in range(1, 9 if base < 256 else 4):
            ones = sum(base**place for place in range(width))
            longer = ones * base + 1
            yield from ((ones, longer + 1), (longer, ones + 1))
            if base == 256:  # the same, with the low byte first
                yield from ((ones + 1, longer), (longer + 1, ones))


MOVED_DIGITS = list(_moved_digits())
"""Pairs of numbers that read alike when run together, even if padded to a minimum width."""
LONG_TEXTS = [
    *(text for n in (8, 16, 32) for text in _one_place(n + 1, (n, 0))),
    *_one_place(64, range(64)),
    *(text for n in (100, 300, 1100, 5000) for text in _one_place(n, (n - 1, n // 2, 0))),
]
DIGEST_TEXTS = [f"{number:064x}" for number in _random_numbers()]
SHORT_TEXT = "sql"
NEAR_SHORT_TEXT = [
    text
    for character in sorted(map(chr, range(128)), key=lambda each: not each.isalnum())
    for text in (SHORT_TEXT[:-1] + character, character + SHORT_TEXT[1:])
    if text != SHORT_TEXT
]
"""Where each field is hashed with its own seed, one changed byte can cancel the difference.

XXH3 mixes its seed into the last of three bytes. CRC and FNV mix theirs into the first.
"""
MEDIA_NAMES = ["image", "Image", "/a/x.png", "/b/x.png", "/a/x.jpg", "/a/x.png?v=2"]

TEXTS: dict[str, list[str | None]] = {
    "is absent or a placeholder such as None": [
        *(None, "None", "none", "null", "nil", "default", "base", "0", "-1", "-", "_", " ", "\0")
    ],
    "differs only in case": ["acme", "Acme", "ACME", "é", "É"],
    "differs in one place of a long value": [*LONG_TEXTS],
    "differs only in spaces, padding or punctuation": [
        *("a", "a ", " a", "a\n", "a\0", "7", "07", "7.0", "ab", "a b", "a  b", "a/b", "a-b"),
        *("a_b", "a.b", "a:b", "a%2Fb", "a-SEP-b"),
    ],
    "differs only outside ASCII": [
        *("x", "x?", "xé", "xè", "x租", "x户", "xš", "xa", "x🙂", "xe\N{COMBINING ACUTE ACCENT}")
    ],
    "differs only in its folder or suffix": ["/a/x", "/b/x", "/a/y", "x.1", "x.2", "x@1", "x@2"],
    "has the same letters in another order": ["ab", "ba", "aab", "abb"],
    "is shortened to a few bytes before it is hashed": [
        *(text for pair in SHORT_DIGESTS.values() for text in pair),
        *(f"{number:x}" for number in _random_numbers()),
    ],
}
"""Each key completes "Requests whose salt ...". None stands for absent."""

INTEGERS: dict[str, list[int | None]] = {
    "is absent or 0": [None, 0, 1],
    "is absent or the largest value": [None, *(2**bits - 1 for bits in (8, 16, 31, 32, 63, 64))],
    "differs only in high bits": [1, *(1 + 2**bit for bit in range(1, 64)), 2**53, 2**63],
    "is reduced to a smaller number before it is hashed": [
        *(1, *(1 + modulus for modulus in MODULI), 2**61),
        *_random_numbers(),
    ],
}


def source_literals(file: Path) -> list[str | int]:
    """The short constants in a source file. They include its own separators and multipliers."""
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return []
    values = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    values = [v.decode("ascii", "ignore") if isinstance(v, bytes) else v for v in values]
    texts = {v for v in values if isinstance(v, str) and 0 < len(v) <= 24 and v.isascii()}
    numbers = {v for v in values if isinstance(v, int) and 1 < v < 2**63}
    plain_words_last = sorted(texts, key=lambda text: (text.isidentifier(), len(text), text))
    return [*plain_words_last[:_MAX_LITERALS], *sorted(numbers)[-_MAX_LITERALS:]]
