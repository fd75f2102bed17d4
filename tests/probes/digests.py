"""Digest functions for `check --digest`: each is `encode` with one thing changed."""

import hashlib
import json
from functools import reduce
from operator import xor

import numpy as np


def sha(data):
    return hashlib.sha256(data).digest()


def encode(value, array=None, items=b"".join, names=sorted):
    def inner(each):
        return encode(each, array, items, names)

    if isinstance(value, np.ndarray):
        body = array(value) if array else f"{value.dtype}{value.shape}".encode() + value.tobytes()
    elif isinstance(value, dict):
        body = b"".join(inner(name) + inner(value[name]) for name in names(value))
    elif isinstance(value, list):
        body = items(map(inner, value))
    else:
        body = value if isinstance(value, bytes) else str(value).encode()
    return sha(type(value).__name__.encode() + b"\0" + body)


def pictures_alone(value):
    if value.dtype != np.uint8 or value.shape[2:] != (3,):
        raise TypeError("not a picture")
    return encode(value)[:16].hex()


def text_as_bytes(value):
    if not isinstance(value, bytes | str):
        raise TypeError("not a file")
    return sha(value.encode() if isinstance(value, str) else value)


def hashes_side_by_side(frames):
    if not isinstance(frames, list):
        raise TypeError("not a video")
    return b"list".join(map(encode, frames)) + encode(len(frames))


def as_json(value):
    return int.from_bytes(sha(json.dumps(value, sort_keys=True).encode()), "big")


def no_shape(value):
    return encode(value, array=lambda a: a.dtype.str.encode() + a.tobytes())


def no_dtype(value):
    return encode(value, array=lambda a: str(a.shape).encode() + a.tobytes())


def neither_shape_nor_dtype(value):
    return encode(value, array=lambda a: a.tobytes())


def shape_run_together(value):
    def array(a):
        return f"{a.dtype} {a.ndim} {''.join(map(str, a.shape))} ".encode() + a.tobytes()

    return encode(value, array=array)


def shortened_by_repr(value):
    return encode(value, array=lambda a: f"{a.dtype}{a.shape}{a!r}".encode())


def first_megabyte(value):
    return encode(value[: 2**20] if isinstance(value, bytes) else value)


def joined_by_a_separator_of_its_own(parts):
    if not isinstance(parts, list):
        raise TypeError("not a list")
    return sha("<frame>".join(parts).encode())


def concatenated_frames(frames):
    if not (isinstance(frames, list) and all(isinstance(each, np.ndarray) for each in frames)):
        raise TypeError("not a video")
    return encode(np.concatenate(frames))


def names_joined_by_slashes(value):
    def flat(options, above):
        for name, each in options.items():
            is_nested = isinstance(each, dict) and each
            yield from flat(each, f"{above}{name}/") if is_nested else [(above + name, each)]

    return encode(dict(flat(value, "")) if isinstance(value, dict) else value)


def sorted_items(value):
    return encode(value, items=lambda ids: b"".join(sorted(ids)))


def names_as_given(value):
    return encode(value, names=list)


def items_xored(value):
    if not isinstance(value, list):
        return encode(value)
    numbers = (int.from_bytes(encode([at, each]), "big") for at, each in enumerate(value))
    return reduce(xor, numbers, 0)


def short_for_arrays(value):
    return encode(value)[: 8 if isinstance(value, np.ndarray) else 32]


def salted_by_the_process(value):
    return encode([hash("x"), value])
