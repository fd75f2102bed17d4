"""Probes of one namespace with different tokens or media. They must get different keys."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, combinations, permutations

from kvaudit.core.results import Property
from kvaudit.probes.fields import Record
from kvaudit.probes.kit import LONG_PROMPT, TOKENS, MustDiffer, ProbeKit
from kvaudit.probes.lookalikes import (
    DIGEST_TEXTS,
    LONG_TEXTS,
    MEDIA_NAMES,
    MODULI,
    MOVED_DIGITS,
    MULTIPLIERS,
    SHORT_DIGESTS,
)

Edits = Iterable[tuple[int, int]]

OTHER_TOKEN = 9999
LARGE_BLOCK = 256
CRC32 = 0x1DB710641
"""The polynomial. XORed into any bytes, it leaves their checksum as it is."""


def token_probes(kit: ProbeKit) -> Iterator[MustDiffer]:
    size = kit.block_size

    def edited(property: Property, difference: str, variants: Iterable[Edits]) -> MustDiffer:
        prompts = ({"tokens": kit.prompt(3, edits)} for edits in chain([()], variants))
        return kit.probe(property, TOKENS, difference, prompts)

    yield _each_position(kit, 3, {})
    for unit in kit.fields.units:
        yield _each_position(kit, 2, kit.fields.samples(unit))
    yield _each_position(replace(kit, block_size=LARGE_BLOCK), 1, {})
    long = [{"tokens": kit.prompt(LONG_PROMPT, edits)} for edits in ((), [(0, OTHER_TOKEN)])]
    long.append({"tokens": kit.prompt(LONG_PROMPT, [((LONG_PROMPT - 2) * size, 0)])})
    yield kit.probe("hashed", TOKENS, "that differ many blocks earlier", long)

    steps = (*(2**bit for bit in range(61)), *MODULI, *kit.numbers)
    for at in (0, 2 * size - 1):
        large = ([(at, at + 1 + step)] for step in steps)
        yield edited("exact", "whose tokens differ only in high bits or by a modulus", large)
    special = ([(0, token)] for token in (0, 2, 3, *kit.numbers))
    yield edited("exact", "that differ in a special token", special)
    short = kit.prompt(2)[: 2 * size + 1]
    padded = ({"tokens": short + [0] * count} for count in (0, 1, size - 1))
    yield kit.probe("exact", TOKENS, "that differ by trailing zeros", padded)

    moved = map(enumerate, MOVED_DIGITS)
    yield edited("framed", "that move a digit between two tokens", moved)

    places = [*combinations(range(min(size, 16)), 2), *((at, at + 1) for at in range(2 * size))]
    swaps = [[(a, b + 1), (b, a + 1)] for a, b in places]
    swaps += [[(0, 0), (1, 5)], [(0, 5), (1, 0)]]
    yield edited("ordered", "with the same tokens in another order", swaps)
    yield _of_blocks(
        kit, "ordered", "with the same blocks in another order", permutations((0, 1, 2))
    )
    repeats = [(0, 0, 2), (1, 1, 2), (0, 1, 0), (0, 1, 1)]
    yield _of_blocks(kit, "strong", "that repeat different blocks", repeats)

    yield replace(edited("strong", "whose edits cancel", _cancelling(kit)), constructed=True)
    congruent = [[(0, 2**61), (1, 2**61 + 1)]]
    yield replace(
        edited("strong", "whose tokens are equal modulo 2^61 - 1", congruent), constructed=True
    )


def _each_position(kit: ProbeKit, blocks: int, scope: Record) -> MustDiffer:
    # The token under a media item is a placeholder, which a key may leave out.
    places = range("mm" in scope, len(kit.prompt(blocks)))
    variants: list[Edits] = [(), *([(at, OTHER_TOKEN)] for at in places)]
    requests = ({"tokens": kit.prompt(blocks, edits)} | scope for edits in variants)
    return kit.probe("hashed", TOKENS, "that differ in one token", requests)


def _of_blocks(
    kit: ProbeKit, property: Property, difference: str, orders: Iterable[tuple[int, ...]]
) -> MustDiffer:
    size, tokens = kit.block_size, kit.prompt(4)
    blocks = [tokens[number * size :][:size] for number in range(3)]
    prompts = ([*chain(*(blocks[n] for n in order)), *tokens[3 * size :]] for order in orders)
    return kit.probe(property, TOKENS, difference, ({"tokens": prompt} for prompt in prompts))


def _cancelling(kit: ProbeKit) -> Iterator[Edits]:
    """In a sum, an XOR or a polynomial, one token's step equals some step of its neighbour."""
    for step in (*range(1, 300), *MULTIPLIERS, *kit.numbers):
        yield from ([(0, 1 + step)], [(1, 2 + step)])
    for at in (0, 1, 2):
        yield from ([(at, (at + 1) ^ (1 << bit))] for bit in range(17))
    yield from ([(0, 2), (2, 4)], [(1, 4)])  # two running sums, as in Adler and Fletcher
    yield from ([(0, 7), (1, 7), (2, 8)], [(0, 7), (1, 8), (2, 8)], [(0, 9), (1, 9), (2, 8)])
    high, low = divmod(CRC32 << 2, 2**32)
    yield from ([(0, 1 ^ low), (1, 2 ^ high)], [(0, 1 ^ CRC32), (1, 2 ^ CRC32)])


def media_probes(kit: ProbeKit) -> Iterator[MustDiffer]:
    size = kit.block_size
    a, b, c = (letter * 64 for letter in "abc")

    def probe(
        property: Property, difference: str, *variants: Iterable[tuple[str, int, int]]
    ) -> MustDiffer:
        media = ([{"id": i, "offset": o, "length": n} for i, o, n in items] for items in variants)
        prompt = {"tokens": kit.prompt(3)}
        return kit.probe(
            property, ["mm"], difference, (prompt | {"mm": m} if m else prompt for m in media)
        )

    for offset, length in ((size - 1, 1), (size - 1, 2), (size, 1), (size + 1, size + 1)):
        yield probe("hashed", "with other media", [], [(a, offset, length)], [(b, offset, length)])
    for second in (2, size):
        pairs = ([(x, 0, 1), (y, second, 1)] for x, y in ((a, b), (a, c), (c, b), (a, a), (b, b)))
        yield probe("hashed", "that differ in one of two media", [(a, 0, 1)], *pairs)
        orders = ([(x, 0, 1), (y, second, 1)] for x, y in permutations((a, b)))
        yield probe("ordered", "with the same media in another order", *orders)
    slots = range(3 * size)
    crowds = ([(b if at == odd else a, at, 1) for at in slots] for odd in (None, *slots[:64]))
    yield probe("hashed", "that differ in one of many media", *crowds)
    ids = (*LONG_TEXTS, *DIGEST_TEXTS, *MEDIA_NAMES, *chain(*SHORT_DIGESTS.values()))
    yield probe("exact", "whose media ids differ in part", *([(id, 0, 1)] for id in ids))
    places = ([(a, offset, 1)] for offset in (0, 1, size, size + 1))
    yield probe("exact", "with the same media at another offset", *places)
    splits = ([(x, 0, 1), (y, 2, 1)] for x, y in (("aa", "bbcc"), ("aabb", "cc")))
    yield probe("framed", "that move the boundary between two media ids", *splits)
