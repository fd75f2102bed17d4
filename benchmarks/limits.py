"""What the machine needs for the bare work, with no audit around it."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Iterable
from pathlib import Path

from benchmarks.baseline import BLOCK, ROOT
from benchmarks.measure import seconds_of
from benchmarks.workload import read_log


def bare_sha256(log: Path) -> float:
    """Seconds on one core for two hashes a block, of messages that are ready."""
    seconds = 0.0
    for request in read_log(log):
        tokens = request["tokens"]
        starts = range(0, len(tokens) - BLOCK + 1, BLOCK)
        ready = [pickle.dumps((ROOT, tuple(tokens[at : at + BLOCK]), None), 5) for at in starts] * 2
        seconds += seconds_of(lambda ready=ready: [hashlib.sha256(each).digest() for each in ready])
    return seconds


def reading(paths: Iterable[Path]) -> float:
    """Seconds on one core."""

    def read() -> None:
        buffer = bytearray(1 << 20)
        for path in paths:
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass

    return seconds_of(read)
