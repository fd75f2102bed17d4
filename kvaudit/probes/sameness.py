"""Requests that mean the same. They must get the same keys."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations, permutations

from kvaudit.probes.fields import Record
from kvaudit.probes.probe import TOKENS, Kit, MustMatch, Pair


def sameness_probes(kit: Kit) -> Iterator[MustMatch]:
    fields = kit.fields
    names = tuple(fields.kinds)

    def pair(first: Record, second: Record) -> Pair:
        return kit.request(first), kit.request(second)

    if len(names) > 1:
        scopes = [
            fields.completed(fields.samples(some)) for some in (*combinations(names, 2), names)
        ]
        pairs = [pair(scope, dict(reversed(scope.items()))) for scope in sorted(scopes, key=len)]
        fault = "The same fields in another order get other keys, so equal requests miss."
        yield MustMatch("canonical", names, "order-sensitive", fault, pairs)

    if "tags" in names:
        tags = [("a", "1"), ("b", "2"), ("c", "2")]
        pairs = [
            pair({"tags": dict(tags[:count])}, {"tags": dict(order)})
            for count in (2, 3)
            for order in permutations(tags[:count])
        ]
        fault = "The same tags in another order get other keys, so equal requests miss."
        yield MustMatch("canonical", ("tags",), "order-sensitive", fault, pairs)

    if name := fields.load_order:
        pairs = [pair({name: fields.sample(name)}, {name: fields.sample(name, 1)})]
        fault = (
            "One adapter under another id gets other keys. Ids follow load order, so replicas "
            "and restarts miss each other's pages."
        )
        yield MustMatch("canonical", (name,), "order-sensitive", fault, pairs)

    size, extended = kit.block_size, kit.prompt(5)
    pairs = [
        (kit.request(scope, extended[:length]), kit.request(scope, extended[: length + more]))
        for scope in ({}, *map(fields.samples, fields.units))
        for length in (size, size + kit.tail, 2 * size + kit.tail)
        for more in (1, size, 3 * size)
    ]
    fault = "A block's key changes with the tokens after it, so a longer prompt misses its prefix."
    yield MustMatch("stable", TOKENS, "unstable-key", fault, pairs)

    if "mm" in names:
        (early,) = fields.sample("mm")
        late = fields.sample("mm", 1)[0] | {"offset": 2 * size}
        pairs = [pair({}, {"mm": [late]}), pair({"mm": [early]}, {"mm": [early, late]})]
        pairs = [(start | {"tokens": kit.prompt(1)}, whole) for start, whole in pairs]
        fault = "A block's key changes with media after it, so a longer prompt misses its prefix."
        yield MustMatch("stable", ("mm",), "unstable-key", fault, pairs)
