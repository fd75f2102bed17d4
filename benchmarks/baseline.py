"""The script that an operator would write: `python baseline.py LISTING LOG [STATUSES]`.

It audits a vLLM store from 0.30 to 0.31 on one core, and shares no code with kvaudit.
"""

import hashlib
import json
import pickle
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

BLOCK = 16
ROOT = hashlib.sha256(pickle.dumps("vllm-none-hash", 5)).digest()


def chain(request: dict[str, Any], *, tagged: bool) -> Iterator[bytes]:
    tokens, name, salt = request["tokens"], request.get("lora_name"), request.get("salt")
    adapter: tuple[object, ...] = ()
    if name:
        adapter = (("lora", name, request["lora_path"]) if tagged else name,)
    first = (*adapter, ("cache_salt", salt) if tagged else salt) if salt else adapter
    key = ROOT
    for start in range(0, len(tokens) - BLOCK + 1, BLOCK):
        block = key, tuple(tokens[start : start + BLOCK]), (adapter if start else first) or None
        key = hashlib.sha256(pickle.dumps(block, 5)).digest()
        yield key


def statuses(listing: str, log: str) -> Iterator[str]:
    new_key: dict[bytes, bytes] = {}  # A tagged key stands for its block.
    parent: dict[bytes, bytes | None] = {}
    shared = set()
    with open(log) as lines:
        for request in map(json.loads, lines):
            before = None
            for old, new in zip(
                chain(request, tagged=False), chain(request, tagged=True), strict=True
            ):
                if new_key.setdefault(old, new) != new:
                    shared.add(old)
                parent[old], before = before, old
    tainted = set()
    for key, before in parent.items():  # parents come first
        if before in shared or before in tainted:
            tainted.add(key)
    with open(listing) as names:
        for name in names:
            key = bytes.fromhex(name[-69:-5])
            if key not in new_key:
                yield "unknown"
            else:
                yield "shared" if key in shared else "tainted" if key in tainted else "sound"


if __name__ == "__main__":
    if len(sys.argv) > 3:
        with open(sys.argv[3], "w") as output:
            output.writelines(f"{status}\n" for status in statuses(*sys.argv[1:3]))
    else:
        print(json.dumps(Counter(statuses(*sys.argv[1:3]))))
