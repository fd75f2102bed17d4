from collections.abc import Callable
from typing import Any, TypeAlias

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]

def sha256_chain(root: bytes, data: _Array, step: int, parent_in_hex: bool, /) -> bytes: ...
def tuple_chain(
    root: bytes,
    tokens: _Array,
    block_size: int,
    tail: bytes,
    is_cbor: bool,
    is_integer: bool,
    skip: int,
    hash: Callable[[bytes], bytes] | None,
    /,
) -> bytes: ...
def parse_tokens(text: bytes | memoryview, /) -> bytes: ...
def line_ends(text: bytes, /) -> bytes: ...
def fingerprints(keys: _Array, width: int, key_size: int, prints: _Array, /) -> None: ...
def read_names(
    data: bytes,
    starts: _Array,
    text: _Array,
    digit: _Array,
    at: int,
    key_size: int,
    keys: _Array,
    fits: _Array,
    /,
) -> None: ...
def number(
    slots: _Array,
    rows: _Array,
    row_count: int,
    words: int,
    values: _Array,
    adds: bool,
    numbers: _Array,
    /,
) -> int: ...
