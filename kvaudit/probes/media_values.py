"""The values that `--digest` tries. Each is a Python expression, so a report can show it as is."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import permutations, product
from math import prod
from typing import NamedTuple

from kvaudit.probes.lookalikes import SEPARATORS, SHORT_DIGESTS

KINDS = ("arrays", "bytes", "strings", "integers", "lists", "dicts")

_SHAPES = ((48,), (4, 12), (4, 4, 3), (2, 2, 4, 3))
"""Each has 48 elements. A function may take only sound, only pictures, or only video."""
_DTYPES = ("uint8", "float32")
_LARGE = (256, 256, 3)
_ONE_WIDTH = (
    ("uint8", "int8"),
    ("uint16", "int16", "float16"),
    ("uint32", "int32", "float32"),
    ("uint64", "int64", "float64"),
)
_SAME_SIZE = (
    [(6, 4), (4, 6), (3, 8), (24,), (1, 24), (24, 1), (2, 3, 4), (2, 4, 3)],
    [(4, 6, 3), (6, 4, 3), (3, 4, 6), (1, 4, 6, 3), (2, 2, 6, 3), (2, 6, 2, 3), (4, 1, 6, 3)],
    [(1, 11), (11, 1), (1, 11, 3), (11, 1, 3)],  # alike if the numbers are run together
)
_TEXTS = ("a", "A", "a ", " a", "a\0", "ab", "ba", "aé", "aè", "a租", "a户", "a?", "/a/x", "/b/x")


class Group(NamedTuple):
    """Values of one kind that differ in one aspect."""

    kind: str
    aspect: str
    values: Sequence[str]


class Form(NamedTuple):
    """A way to make a value of one kind from two byte strings of 24 bytes each."""

    kind: str
    make: Callable[[bytes, bytes], str]


def groups(literals: Sequence[str]) -> Iterator[Group]:
    """No two values of a group may have one id. `literals` are tried as separators."""
    plain = [*_array_groups(), *_scalar_groups()]
    yield from plain
    for kind, around in (("lists", "[{}]"), ("dicts", "{{'a': {}}}")):
        for group in plain:
            yield Group(kind, group.aspect, [around.format(value) for value in group.values])
    gaps = list(dict.fromkeys((*SEPARATORS, *literals)))
    for a, b, c in _items():
        yield from _list_groups(a, b, c)
        yield from _dict_groups(a, b, c, gaps)
    yield from _boundary_groups(gaps)


def reordered_dicts() -> Iterator[Group]:
    """The values of a group must have one id."""
    for items in _items():
        entries = [f"{name!r}: {item}" for name, item in zip("abc", items, strict=True)]
        for count, around in product((2, 3), ("{}", "{{'a': {}}}", "[{}]")):
            dicts = ("{" + ", ".join(order) + "}" for order in permutations(entries[:count]))
            yield Group("dicts", "dict-order", list(map(around.format, dicts)))


def other_types() -> list[str]:
    """Values of several kinds that may or may not mean the same."""
    return ["b'1'", "'1'", "1", "np.array([49], 'uint8')"]


def forms() -> Iterator[Form]:
    def array(shape: tuple[int, ...], dtype: str) -> Callable[[bytes], str]:
        return lambda data: (
            f"np.frombuffer({data!r} * 2, 'uint8', 48).reshape{_call(shape)}.astype({dtype!r})"
        )

    leaves: list[tuple[str, Callable[[bytes], str]]] = [
        ("bytes", repr),
        ("strings", lambda data: repr(data.hex())),
        ("integers", lambda data: str(int.from_bytes(data, "big"))),
        ("integers", lambda data: str(int.from_bytes(data[:3] + data[-3:], "big"))),
        *(("arrays", array(shape, dtype)) for dtype, shape in product(_DTYPES, _SHAPES)),
    ]

    def of_leaf(kind: str, leaf: Callable[[bytes], str]) -> Iterator[Form]:
        yield Form(kind, lambda a, b: leaf(a + b))
        yield Form("lists", lambda a, b: f"[{leaf(a)}, {leaf(b)}]")
        yield Form("dicts", lambda a, b: f"{{'a': {leaf(a)}, 'b': {leaf(b)}}}")

    for kind, leaf in leaves:
        yield from of_leaf(kind, leaf)


def _array_groups() -> Iterator[Group]:
    def group(aspect: str, values: Iterable[str]) -> Group:
        return Group("arrays", aspect, list(values))

    for dtype in _DTYPES:
        for shape in (*_SHAPES, _LARGE):
            size = prod(shape)
            places = range(size) if size < 100 else (0, 1, 4099, size // 2 + 1, size - 2, size - 1)
            ones = (f"np.eye(1, {size}, {at}, {dtype!r}).reshape{_call(shape)}" for at in places)
            yield group("content", [f"np.zeros({shape}, {dtype!r})", *ones])
        square = f"np.arange(16, dtype={dtype!r}).reshape(4, 4)"
        yield group("content", [square, f"{square}.T"])  # one buffer, read in two ways
        for shapes in _SAME_SIZE:
            counting = (f"np.arange({prod(s)}, dtype={dtype!r}).reshape{_call(s)}" for s in shapes)
            yield group("shape", counting)
    for shape in _SHAPES:
        close = ("0.5", "0.5 + 2**-24", "0.5 + 2**-12", "0.25", "256.5", "1e-12", "2e-12")
        yield group("content", (f"np.full({shape}, {value}, 'float32')" for value in close))
        for dtypes in _ONE_WIDTH:
            # With the top bit set, these bytes are other numbers in each type.
            data = f"np.full({shape}, -3, {dtypes[-1]!r})"
            yield group("dtype", (f"{data}.view({dtype!r})" for dtype in dtypes))


def _call(shape: tuple[int, ...]) -> str:
    return f"({', '.join(map(str, shape))})"


def _scalar_groups() -> Iterator[Group]:
    texts = (*_TEXTS, *(text for pair in SHORT_DIGESTS.values() for text in pair))
    yield Group("bytes", "content", [repr(text.encode()) for text in texts])
    yield Group("bytes", "content", [repr(bytes([byte])) for byte in (0, 1, 127, 128, 254, 255)])
    yield Group("strings", "content", list(map(repr, texts)))
    for (kind, b), size in product((("bytes", "b"), ("strings", "")), (64, 5000, 2**20 + 9)):
        places = range(size) if size < 100 else (0, size // 3, size // 2, size - 1)
        edited = (f"{b}'a' * {at} + {b}'b' + {b}'a' * {size - at - 1}" for at in places)
        yield Group(kind, "content", [f"{b}'a' * {size}", *edited])
    large = (f"2**{bit} + {low}" for bit in (8, 16, 31, 32, 53, 62) for low in (0, 1))
    yield Group("integers", "content", ["0", "1", "2", "-1", "-2", *large])


def _items() -> Iterator[list[str]]:
    """Three different items of each kind, since a function may take lists of one kind alone."""
    yield from (["b'x'", "b'y'", "b'z'"], ["'x'", "'y'", "'z'"], ["1", "2", "3"])
    for dtype, shape in product(_DTYPES, _SHAPES):
        yield [f"np.full({shape}, {number}, {dtype!r})" for number in (1, 2, 3)]


def _list_groups(a: str, b: str, c: str) -> Iterator[Group]:
    def group(aspect: str, *values: str) -> Group:
        return Group("lists", aspect, values)

    repeats = f"[{a}]", f"[{b}]", f"[{a}, {a}]", f"[{b}, {b}]", f"[{a}, {a}, {a}]"
    yield group("content", *repeats, f"[{a}, {b}]", f"[{a}, {c}]", f"[{c}, {b}]")
    for at in (0, 1, 37, 98, 99):
        yield group("content", f"[{a}] * 100", f"[{a}] * {at} + [{b}] + [{a}] * {99 - at}")
    for count, around in product((2, 3), ("{}", "[{}]", "{{'a': {}}}")):
        orders = (f"[{', '.join(order)}]" for order in permutations((a, b, c)[:count]))
        yield group("list-order", *map(around.format, orders))
    yield group(
        "nesting",
        *(f"[{a}, {b}, {c}]", f"[[{a}, {b}], {c}]", f"[{a}, [{b}, {c}]]", f"[[{a}, {b}, {c}]]"),
        *(f"[[{a}], [{b}, {c}]]", f"[[{a}, {b}], [{c}]]", f"[[{a}], {b}, {c}]"),
        *(f"[{a}, {b}, {c}, []]", f"[{a}]", f"[[{a}]]", a),
    )


def _dict_groups(a: str, b: str, c: str, gaps: Sequence[str]) -> Iterator[Group]:
    def group(aspect: str, *values: str) -> Group:
        return Group("dicts", aspect, values)

    two = (f"{{'a': {x}, 'b': {y}}}" for x, y in ((a, b), (a, c), (c, b), (a, a), (b, b)))
    yield group("content", f"{{'a': {a}}}", *two)
    names = (f"{{{name!r}: {a}}}" for name in ("a", "b", "A", "a" * 99 + "b", "a" * 99 + "c"))
    yield group("names", *names)
    yield group("names", f"{{'a': {a}, 'b': {b}}}", f"{{'a': {b}, 'b': {a}}}")
    joined = (f"{{{f'a{gap}b'!r}: {a}}}" for gap in gaps)
    nested = f"{{'a': {{'b': {a}}}}}"
    for flat in (*joined, f"{{'a[b]': {a}}}", f"{{'b': {a}}}", f"{{'a': ['b', {a}]}}"):
        yield group("nesting", nested, flat)
    for flat in ("{{'a.0': {}}}", "{{'a[0]': {}}}", "{{'a': {{'0': {}}}}}", "{{'a': {}}}"):
        yield group("nesting", f"{{'a': [{a}]}}", flat.format(a))
    yield group("nesting", f"{{'a': {{'b': {a}}}, 'c': {b}}}", f"{{'a': {{'b': {a}, 'c': {b}}}}}")
    yield group("nesting", f"{{'a': {a}}}", f"{{'a': {a}, 'b': {{}}}}", f"{{'a': {a}, 'b': []}}")
    yield group("nesting", f"{{'a': {a}}}", f"[['a', {a}]]", f"['a', {a}]")


def _boundary_groups(gaps: Sequence[str]) -> Iterator[Group]:
    spellings: tuple[Callable[[str], str | bytes], ...] = (str.encode, str)
    for gap, item in product(gaps, spellings):
        left, right, a, c = map(item, (f"a{gap}b", f"b{gap}c", "a", "c"))
        lists = [left, c], [a, right], [item(f"a{gap}b{gap}c")]
        yield Group("lists", "boundary", list(map(repr, lists)))
        yield Group("dicts", "boundary", [repr({f"a{gap}b": c}), repr({"a": right})])
        for sign in dict.fromkeys((gap, "", "=", ":")):
            run_on = {"a": item(f"a{gap}b{sign}c")}
            yield Group("dicts", "boundary", [repr({"a": a, "b": c}), repr(run_on)])
    yield Group("lists", "boundary", ["[12, 3]", "[1, 23]", "[123]"])
    yield Group("lists", "boundary", ["[b'ab', b'']", "[b'a', b'b']", "[b'ab']"])
    yield Group("dicts", "boundary", ["{'a1': 2}", "{'a': 12}"])
    for dtype, shape in product(_DTYPES, _SHAPES):
        frames = f"np.arange({3 * prod(shape)}, dtype={dtype!r}).reshape{_call((-1, *shape[1:]))}"
        cuts = (f"np.split({frames}, [{cut}])" for cut in (shape[0], 2 * shape[0]))
        yield Group("lists", "boundary", list(cuts))
