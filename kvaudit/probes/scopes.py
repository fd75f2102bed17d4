"""Probes of one prompt in several scopes. Keys must differ exactly if the namespaces do."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations, permutations, product

from kvaudit.core.results import Property
from kvaudit.probes.fields import Record
from kvaudit.probes.kit import LONG_PROMPT, TOKENS, MustDiffer, MustMatch, Pair, ProbeKit
from kvaudit.probes.lookalikes import (
    ALIASES,
    ASSIGNMENTS,
    INTEGERS,
    MOVED_DIGITS,
    MULTIPLIERS,
    NEAR_SHORT_TEXT,
    SEPARATORS,
    SHORT_TEXT,
    TAG_SEPARATORS,
    TEXTS,
)


@dataclass(frozen=True)
class Slot:
    """A place in a request that holds one value: a field, a tag, or a media id."""

    field: str
    label: str
    """What a key function might tag it with."""
    wrap: Callable[[str], object]
    is_integer: bool = False

    def __call__(self, text: str) -> Record:
        """Empty if the slot cannot hold the text."""
        fits = text.isascii() and text.isdigit() if self.is_integer else bool(text)
        return {self.field: self.wrap(text)} if fits else {}


def slots(kit: ProbeKit) -> list[Slot]:
    made: dict[str, Callable[[str], Slot]] = {
        "str": lambda name: Slot(name, name, str),
        "int": lambda name: Slot(name, name, int, is_integer=True),
        "tags": lambda name: Slot(name, "user", lambda text: {"user": text}),
        "mm": lambda name: Slot(name, name, lambda id: [{"id": id, "offset": 0, "length": 1}]),
    }
    fields = kit.fields
    return [made[kind](name) for name, kind in fields.kinds.items() if name != fields.load_order]


def presence_probes(kit: ProbeKit) -> Iterator[MustDiffer]:
    """Each field absent, then with three values. If all three collide, it is not hashed at all."""
    for slot in slots(kit):
        name = slot.field
        scopes = [{}, *({name: kit.fields.sample(name, number)} for number in range(3))]
        yield kit.probe("hashed", [name], f"that differ in {name}", scopes)


def scope_probes(kit: ProbeKit) -> Iterator[MustDiffer]:
    for slot in slots(kit):
        yield from _with_other_fields(kit, slot.field)
        if slot.field != "mm":
            yield from _lookalikes(kit, slot)
            yield _beside_tokens(kit, slot)
    for first, second in combinations(slots(kit), 2):
        yield from _between(kit, first, second)
    if "tags" in kit.fields.kinds:
        yield from _among_tags(kit)


def _with_other_fields(kit: ProbeKit, name: str) -> Iterator[MustDiffer]:
    fields = kit.fields
    values = [{}, {name: fields.sample(name)}, {name: fields.sample(name, 1)}]
    others = [unit for unit in fields.units if name not in unit]
    for beside in dict.fromkeys([*others, sum(others, ())]):
        if beside:
            scopes = (fields.samples(beside) | value for value in values)
            yield kit.probe("hashed", [name], f"with {beside[0]} that differ in {name}", scopes)
    long = {"tokens": kit.prompt(LONG_PROMPT)}
    difference = f"that differ in {name}, in a later block,"
    yield kit.probe("hashed", [name], difference, (long | value for value in values))


def _lookalikes(kit: ProbeKit, slot: Slot) -> Iterator[MustDiffer]:
    name = slot.field
    table = INTEGERS if slot.is_integer else TEXTS
    for how, values in table.items():
        scopes = [{} if value is None else slot(str(value)) for value in values]
        if name == "tags":
            scopes += ({name: {value: "x"}} for value in values if value)
        yield kit.probe("exact", [name], f"whose {name} {how}", scopes)
    defaults = [slot(str(literal)) for literal in kit.literals]
    yield kit.probe("exact", [name], f"whose {name} is absent or its default", [{}, *defaults])


def _beside_tokens(kit: ProbeKit, slot: Slot) -> MustDiffer:
    last = kit.block_size - 1
    splits = [("12", 0, 3), ("1", 0, 23), ("23", last, 1), ("3", last, 12)]
    splits += [(str(number), 0, token) for number, token in product(range(4), range(40, 44))]
    scopes = ({"tokens": kit.prompt(2, [(at, token)])} | slot(text) for text, at, token in splits)
    difference = f"in which a change of {slot.field} cancels out a change of one token"
    return kit.probe("framed", [slot.field, "tokens"], difference, scopes)


def _between(kit: ProbeKit, first: Slot, second: Slot) -> Iterator[MustDiffer]:
    names = first.field, second.field
    both = " and ".join(names)
    either_way = list(permutations((first, second)))

    moved = [slot(text) for text in ("acme", "7") for slot in (first, second)]
    moved += (scope for one, other in either_way for scope in _imitations(kit, one, other))
    yield kit.probe("tagged", names, f"that move a value between {both}", filter(None, moved))

    if not (first.is_integer or second.is_integer or "mm" in names):
        near = [first(SHORT_TEXT), *map(second, NEAR_SHORT_TEXT)]
        difference = f"with a short {first.field} and a similar {second.field}"
        yield replace(kit.probe("tagged", names, difference, near), only_with_first=True)

    swapped = (one(a) | other(b) for one, other in either_way for a, b in permutations("35"))
    yield kit.probe("ordered", names, f"that swap the values of {both}", swapped)

    split = (scope for one, other in either_way for scope in _splits(kit, one, other))
    yield kit.probe("framed", names, f"that move the boundary between {both}", split)

    # Sums and XORs of the two, and of multiples of one.
    grid = [*product(range(6), repeat=2)]
    for step in (*range(6, 258), *MULTIPLIERS, *(2**bit for bit in range(9, 64)), *kit.numbers):
        grid += [(0, step), (step, 0)] if first.is_integer and second.is_integer else []
    mixed = (first(str(a)) | second(str(b)) for a, b in grid)
    yield kit.probe("framed", names, f"whose {both} cancel each other", mixed)


def _imitations(kit: ProbeKit, genuine: Slot, imitator: Slot) -> Iterator[Record]:
    """Values of `imitator` that look like the way a key function might encode `genuine`."""
    for tag in _tags(genuine):
        yield from (imitator(f"{tag}{sign}7") for sign in ASSIGNMENTS)
    for literal in kit.texts:
        yield from (imitator(f"{literal}7"), imitator(f"7{literal}"))
    if imitator.field == "tags":
        yield {"tags": {genuine.field: "7"}}
    if genuine.is_integer:
        for width in (1, 4, 8):
            yield from (genuine(str(int.from_bytes(b"a" * width, "big"))), imitator("a" * width))
    adapter = kit.fields.completed(genuine("7"))
    if len(adapter) > 1 and imitator.field not in adapter:
        for a, b in permutations(map(str, adapter.values()), 2):
            yield from (imitator(a + separator + b) for separator in (*SEPARATORS, *kit.texts))


def _splits(kit: ProbeKit, left: Slot, right: Slot) -> Iterator[Record]:
    yield left("1") | right("2")
    tagged = product(TAG_SEPARATORS, _tags(right), ASSIGNMENTS[:3])
    literals = kit.texts
    around = product([text for text in literals if not text.isidentifier()][:8], repeat=2)
    for gap in (
        *SEPARATORS,
        *literals,
        *map("".join, tagged),
        *(before + right.label + after for before, after in around),
    ):
        yield from (left("1") | right(f"2{gap}3"), left(f"1{gap}2") | right("3"), left(f"1{gap}2"))
    if left.is_integer and right.is_integer:
        yield from (left(str(a)) | right(str(b)) for a, b in MOVED_DIGITS)


def _among_tags(kit: ProbeKit) -> Iterator[MustDiffer]:
    def probe(property: Property, difference: str, tags: Iterable[dict[str, str]]) -> MustDiffer:
        scopes = ({"tags": each} if each else {} for each in tags)
        return kit.probe(property, ["tags"], difference, scopes)

    several = {name: name.upper() for name in "abcdefghijklmnopqrst"}
    changed = (several | {name: "0"} for name in several)
    renamed = [{"a": "1"}, {"b": "1"}, {"a": "1", "b": "1"}, {"a": "2", "b": "2"}]
    yield probe("hashed", "that differ in one tag", [{}, *renamed, several, *changed])
    swapped = [{"a": "1", "b": "2"}, {"a": "2", "b": "1"}, {"b": "1", "a": "2"}]
    yield probe("ordered", "that swap two tags' values", swapped)
    yield probe("ordered", "that swap a tag's name and value", [{"a": "b"}, {"b": "a"}])
    gaps = (*SEPARATORS, *kit.texts)
    split = [{"a": "1", "b": "2"}]
    split += (tags for gap in gaps for tags in ({f"a{gap}b": "c"}, {"a": f"b{gap}c"}))
    split += ({"a": f"1{gap}b{sign}2"} for gap, sign in product(gaps, repeat=2))
    yield probe("framed", "that move a boundary between tags", split)


def chain_probes(kit: ProbeKit, first_key: str) -> Iterator[MustDiffer]:
    """A value that equals a key, in case a field is used as the first block's parent."""
    rest = kit.prompt(3)[kit.block_size :]
    for slot in slots(kit):
        if slot.field != "mm" and slot(first_key):
            scopes = [{"tokens": kit.prompt(3)}, {"tokens": rest} | slot(first_key)]
            difference = f"where one has the other's first key as its {slot.field}"
            yield kit.probe("tagged", [slot.field], difference, scopes)


def _tags(slot: Slot) -> tuple[str, ...]:
    return slot.label, *ALIASES.get(slot.field, ())


def sameness_probes(kit: ProbeKit) -> Iterator[MustMatch]:
    fields = kit.fields
    names = tuple(fields.kinds)

    def pair(first: Record, second: Record) -> Pair:
        return kit.request(first), kit.request(second)

    if len(names) > 1:
        scopes = [
            fields.completed(fields.samples(some)) for some in (*combinations(names, 2), names)
        ]
        pairs = [pair(scope, dict(reversed(scope.items()))) for scope in sorted(scopes, key=len)]
        fault = (
            "The same fields in another order get different keys, so equal requests miss the cache."
        )
        yield MustMatch("canonical", names, "order-sensitive", fault, pairs)

    if "tags" in names:
        tags = [("a", "1"), ("b", "2"), ("c", "2")]
        pairs = [
            pair({"tags": dict(tags[:count])}, {"tags": dict(order)})
            for count in (2, 3)
            for order in permutations(tags[:count])
        ]
        fault = (
            "The same tags in another order get different keys, so equal requests miss the cache."
        )
        yield MustMatch("canonical", ("tags",), "order-sensitive", fault, pairs)

    if name := fields.load_order:
        pairs = [pair({name: fields.sample(name)}, {name: fields.sample(name, 1)})]
        fault = (
            "The same adapter gets different keys under another id. Ids depend on load order, so "
            "replicas and restarted servers cannot reuse each other's pages."
        )
        yield MustMatch("canonical", (name,), "order-sensitive", fault, pairs)

    size, extended = kit.block_size, kit.prompt(5)
    pairs = [
        (kit.request(scope, extended[:length]), kit.request(scope, extended[: length + more]))
        for scope in ({}, *map(fields.samples, fields.units))
        for length in (size, size + kit.tail, 2 * size + kit.tail)
        for more in (1, size, 3 * size)
    ]
    fault = (
        "A block's key depends on the tokens after it, so a longer prompt cannot reuse its cached "
        "prefix."
    )
    yield MustMatch("stable", TOKENS, "unstable-key", fault, pairs)

    if "mm" in names:
        (early,) = fields.sample("mm")
        # Both requests have the same tokens, so that only the media can be the cause.
        start = 2 * size + kit.reach
        late = fields.sample("mm", 1)[0] | {"offset": start}
        prompt = {"tokens": extended[: start + 1]}
        pairs = [
            pair(prompt, prompt | {"mm": [late]}),
            pair(prompt | {"mm": [early]}, prompt | {"mm": [early, late]}),
        ]
        fault = "A block's key changes with media after it, so a longer prompt misses its prefix."
        yield MustMatch("stable", ("mm",), "unstable-key", fault, pairs)
