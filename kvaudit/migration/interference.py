"""Compares a cache with what its journal says that it should hold."""

from __future__ import annotations

import os
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kvaudit.core.changes import same_stamp
from kvaudit.stores.walk import walk

_UNSTAMPED = -1


class Interference(NamedTuple):
    """Files that something other than kvaudit has changed."""

    added: int = 0
    replaced: int = 0
    evicted: int = 0

    def __bool__(self) -> bool:
        return any(self)

    def __str__(self) -> str:
        return ", ".join(f"{count:,} {what}" for what, count in self._asdict().items() if count)


def compare(root: Path, expected: Iterable[tuple[str, int | None]], is_copy: bool) -> Interference:
    names, stamps = _columns(expected)
    found_names, found_stamps = _columns((file.name, file.stamp) for file in walk(root))
    _, ours, theirs = np.intersect1d(names, found_names, return_indices=True)
    same = same_stamp(stamps[ours], found_stamps[theirs], is_copy=is_copy)
    replaced = np.count_nonzero(~same & (stamps[ours] != _UNSTAMPED))
    return Interference(len(found_names) - len(ours), int(replaced), len(names) - len(ours))


def _columns(
    files: Iterable[tuple[str, int | None]],
) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
    names, stamps = array("Q"), array("q")
    for name, stamp in files:
        names.append(xxh3_64_intdigest(os.fsencode(name)))
        stamps.append(_UNSTAMPED if stamp is None else stamp)
    return np.asarray(names, np.uint64), np.asarray(stamps, np.int64)
