"""Detects short or linear keys from the keys alone, without finding a collision."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import combinations, product
from operator import sub, xor
from random import Random

from kvaudit.probes.fields import Record
from kvaudit.probes.kit import TOKENS, MustDiffer, ProbeKit
from kvaudit.probes.lookalikes import DRAWS
from kvaudit.probes.scopes import Slot, slots

STRONG_BITS = 128
ENOUGH_DRAWS = 300
ROUNDS = 12

_VOCABULARY = 32000
_NUMBER_PARSERS: tuple[Callable[[str], int], ...] = (
    int,
    lambda key: int(key, 16),
    lambda key: int.from_bytes(bytes.fromhex(key), "little"),
    lambda key: int(max(re.findall("[0-9a-f]+", key), key=len), 16),  # a hash with a prefix
)


def random_prompts(kit: ProbeKit, scope: Record) -> MustDiffer:
    """Only the first block varies, so a parent that is cut short shows in the second."""
    random, size = Random(0), kit.block_size
    prompts = (
        {"tokens": random.choices(range(_VOCABULARY), k=size) + kit.prompt(3)[size:]} | scope
        for _ in range(DRAWS)
    )
    return kit.probe("strong", TOKENS, "with unrelated tokens", prompts)


def fewest_bits(chains: Sequence[Sequence[str]]) -> int:
    """The fewest varying bits in the keys of the first two blocks. 0 if no key varies."""
    by_block = map(_varying_bits, list(zip(*chains, strict=False))[:2])
    return min(filter(None, by_block), default=0)


def _varying_bits(keys: Sequence[str]) -> int:
    """An upper bound on the bits in such keys. Padding, prefixes and repeats count for nothing."""
    with suppress(ValueError):
        keys = _in_hex(list(map(int, keys)))
    width = max(map(len, keys))
    columns = set(zip(*(key.rjust(width, "0") for key in keys), strict=True))
    return round(sum(math.log2(len(set(column))) for column in columns))


def _in_hex(numbers: Sequence[int]) -> list[str]:
    lowest = min(numbers)
    return [f"{number - lowest:x}" for number in numbers]


def paired_edits(kit: ProbeKit) -> MustDiffer:
    """One edit of the first token, made beside each of several second tokens."""
    seconds = Random(0).sample(range(100, _VOCABULARY), ROUNDS)
    prompts = ({"tokens": kit.prompt(3, [(1, b), (0, a)])} for b, a in product(seconds, (50, 51)))
    return kit.probe("strong", TOKENS, "that differ in two tokens", prompts)


def is_linear(keys: Sequence[str]) -> bool:
    """Whether, in one block of `paired_edits`, the edit moves the key by the same amount each time.

    Under a modulus, that amount shows as two different numbers.
    """
    for numbers in _as_numbers(keys):
        for difference in (sub, xor):
            steps = set(map(difference, numbers[::2], numbers[1::2]))
            if len(steps) <= 2 and 0 not in steps and len(set(numbers)) == len(numbers):
                return True
    return False


def paired_fields(kit: ProbeKit) -> Iterator[MustDiffer]:
    """For each two fields, or a field and the tokens: as `paired_edits`, with their values."""
    tokens = Slot("tokens", "", lambda text: kit.prompt(2, [(1, int(text))]))
    numbers = Random(0).sample(range(10_000, _VOCABULARY), 2 + ROUNDS)

    def value(slot: Slot, number: int) -> Record:
        return slot(f"{number:064}" if slot.field == "mm" else str(number))

    for one, other in combinations([*slots(kit), tokens], 2):
        scopes = (value(one, a) | value(other, b) for b, a in product(numbers[2:], numbers[:2]))
        yield kit.probe("strong", (one.field, other.field), "that differ in two fields", scopes)


def is_mixed_linearly(keys: Sequence[str]) -> bool:
    """As `is_linear`, unless each of the two inputs has a part of the key to itself.

    Hashes that stand side by side are linear too, but one cannot cancel the other.
    """
    if not (keys and is_linear(keys)):
        return False
    width = max(map(len, keys))
    spellings = [[pad(key, width) for key in keys] for pad in (str.ljust, str.rjust)]
    for numbers in _as_numbers(keys):
        spellings.append([f"{number % 16**width:0{4 * width}b}" for number in numbers])
    return all(_varying(each[:2]) & _varying(each[::2]) for each in spellings)


def _varying(texts: Sequence[str]) -> set[int]:
    return {at for at, column in enumerate(zip(*texts, strict=True)) if len(set(column)) > 1}


def is_fixed_width(chains: Sequence[Sequence[str]]) -> bool:
    """A key that contains its whole prefix is linear too, and can never collide."""
    first, last = (max(len(keys[block]) for keys in chains) for block in (0, -1))
    return last <= first + 2


def _as_numbers(keys: Sequence[str]) -> Iterator[list[int]]:
    for read in _NUMBER_PARSERS:
        with suppress(ValueError):
            yield list(map(read, keys))
