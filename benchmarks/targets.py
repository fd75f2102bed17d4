"""What an engine would hold after serving a log, as each kind of target."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import msgpack
import numpy as np

import kvaudit
from benchmarks.baseline import BLOCK, chain
from benchmarks.workload import Record, read_log
from kvaudit.engines.trtllm.hashes import SALT_IDS

OLD_TRTLLM = "trtllm-v2-lora"


def names(log: Path) -> Iterator[str]:
    """In the order that `find` would meet them, which is unrelated to the log's."""
    keys = {key for request in read_log(log) for key in chain(request, tagged=False)}
    for digits in map(bytes.hex, sorted(keys)):
        yield f"model_0123456789ab_r0/{digits[:3]}/{digits[3:5]}_g0/{digits}.bin"


def write_listing(path: Path, log: Path) -> None:
    with path.open("w") as file:
        file.writelines(f"./{name}\n" for name in names(log))


def write_folder(path: Path, log: Path, files: int) -> None:
    for name in islice(names(log), files):
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(b"page")


def l2_names(log: Path) -> Iterator[str]:
    """What LMCache 0.4.3's multiprocess server stores in Redis or S3."""
    scheme = kvaudit.get_scheme("lmcache-mp@0.4.3")
    for request in read_log(log):
        for key in scheme.keys(kvaudit.Request.of(request), BLOCK):
            yield f"model@01000100@{key.hex()}"


def write_events(path: Path, log: Path, blocks: int) -> None:
    """vLLM 0.30's events, with nothing evicted: one for the new blocks of each request."""
    stored: set[int] = set()
    with path.open("wb") as file:
        for request in read_log(log):
            hashes = [int.from_bytes(key[-8:], "big") for key in chain(request, tagged=False)]
            first = next((n for n, key in enumerate(hashes) if key not in stored), len(hashes))
            if first < len(hashes):
                file.write(msgpack.packb([0.0, [_stored_event(request, hashes, first)], 0]))
            stored.update(hashes)
            if len(stored) >= blocks:
                return


def _stored_event(request: Record, hashes: list[int], first: int) -> Record:
    name, salt = request.get("lora_name"), request.get("salt")
    extras = ([name] if name else [salt] if salt and not n else None for n in range(len(hashes)))
    return {
        "type": "BlockStored",
        "block_hashes": hashes[first:],
        "parent_block_hash": hashes[first - 1] if first else None,
        "token_ids": request["tokens"][first * BLOCK : len(hashes) * BLOCK],
        "block_size": BLOCK,
        "lora_id": request.get("lora_id"),
        "medium": "GPU",
        "lora_name": name,
        "extra_keys": list(extras)[first:],
        "group_idx": 0,
        "locality": "LOCAL",
    }


def write_snapshot(path: Path, log: Path, blocks: int, page_bytes: int) -> None:
    """Under a scheme that ignores salts. Last blocks are foreign, so a migration drops them."""
    lines = list(islice(_index_lines(log), blocks))
    has_child = {line["parent"] for line in lines}
    for number, line in enumerate(lines):
        line |= {"page": number, "foreign": line["key"] not in has_child}
    pool = np.random.default_rng(0).integers(256, size=(64, page_bytes), dtype=np.uint8)
    options = {"scheme": OLD_TRTLLM, "block_size": BLOCK, "layout": "opaque"}
    kvaudit.write_snapshot(path, _Repeating(pool, len(lines)), lines, **options)


class _Repeating:
    """A pool of any length, without the memory."""

    def __init__(self, pages: np.ndarray, length: int) -> None:
        self._pages, self._length = pages, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, rows: list[int]) -> np.ndarray:
        return self._pages[np.asarray(rows) % len(self._pages)]


def _index_lines(log: Path) -> Iterator[Record]:
    scheme, stored = kvaudit.get_scheme(OLD_TRTLLM), set()
    for request in read_log(log):
        salt = request.get("salt")
        scope = {
            "lora_id": request.get("lora_id"),
            "salt": salt and SALT_IDS["sha256"](salt.encode()),
        }
        keys = scheme.keys(kvaudit.Request.of({"tokens": request["tokens"]} | scope), BLOCK)
        for number, key in enumerate(keys):
            if key not in stored:
                stored.add(key)
                tokens = request["tokens"][number * BLOCK : (number + 1) * BLOCK]
                parent = keys[number - 1] if number else None
                yield {"key": key, "parent": parent, "tokens": tokens, "scope": scope}
