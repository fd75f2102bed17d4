"""Requests from a trace of prefix structure. It has no tokens and no tenants: both are invented."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from itertools import count, islice
from pathlib import Path
from random import Random
from typing import Any

import msgspec
import numpy as np

Record = dict[str, Any]

TOKENS_PER_ID = 512
VOCABULARY = 128_000
TRACE_REQUESTS = 12_031

_ADAPTERS = [
    {"lora_name": f"adapter-{n}", "lora_path": f"/adapters/{n}", "lora_id": n + 1}
    for n in range(16)
]
_SALTS = [{"salt": f"adapter-{n}" if n < 3 else f"tenant-{n}"} for n in range(47)]
SCOPES: list[Record] = [{}, *_ADAPTERS, *_SALTS]


def requests(trace: Path | None, limit: int | None = None) -> Iterator[Record]:
    for row in islice(_read(trace) if trace else _generate(), limit):
        ids = row["hash_ids"]
        tokens = np.concatenate([_tokens(each) for each in ids])[: row["input_length"]]
        # All requests start with one system prompt, so the next id stands for the conversation.
        yield {"tokens": tokens.tolist(), **Random(ids[:2][-1]).choice(SCOPES)}


def many_namespaces(namespaces: int) -> Iterator[Record]:
    """One system prompt and one block of its own each. Every other salt is an adapter's name."""
    prompt = _tokens(0).tolist()
    for n in range(namespaces):
        name = f"name-{n // 2}"
        scope = {"salt": name} if n % 2 else {"lora_name": name, "lora_path": f"/{name}"}
        yield {"tokens": prompt + _tokens(n + 1)[:16].tolist(), **scope}


def one_chain(length: int) -> Iterator[Record]:
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=length).tolist()
    yield {"tokens": tokens, **SCOPES[1]}
    yield {"tokens": tokens[:32], "salt": SCOPES[1]["lora_name"]}


def unrelated(requests: int, length: int) -> Iterator[Record]:
    for n in range(requests):
        yield {"tokens": np.random.default_rng(n).integers(VOCABULARY, size=length).tolist()}


def write_log(path: Path, records: Iterable[Record]) -> Path:
    with path.open("wb") as file:
        file.writelines(msgspec.json.encode(record) + b"\n" for record in records)
    return path


def read_log(path: Path) -> Iterator[Record]:
    with path.open("rb") as file:
        yield from map(msgspec.json.decode, file)


def _tokens(hash_id: int) -> np.ndarray:
    return np.random.default_rng(hash_id).integers(VOCABULARY, size=TOKENS_PER_ID)


def _read(trace: Path) -> Iterator[Record]:
    with trace.open() as lines:
        yield from map(json.loads, lines)


def _generate() -> Iterator[Record]:
    """A prefix tree of about the trace's size: a third of the requests extend an earlier one."""
    random, fresh = Random(0), count(1)
    earlier: list[list[int]] = []
    for _ in range(TRACE_REQUESTS):
        ids = random.choice(earlier[-500:]) if earlier and random.random() < 0.35 else [0]
        ids = [*ids, *islice(fresh, random.randint(1, 29))]
        earlier.append(ids)
        yield {"hash_ids": ids, "input_length": len(ids) * TOKENS_PER_ID - random.randrange(512)}
