"""Two colliding requests, served again and again while any block may be evicted."""

import random
from itertools import count, starmap
from typing import NamedTuple

from kvaudit import get_scheme, write_snapshot
from kvaudit.engines.vllm.history import History, LeftOut, choose_lines, index_line
from kvaudit.evidence.events.wire import Removed, Stored
from tests.captures import CAPTURES, read_lines, truth
from tests.engines.vllm.export.scans import keys_by_status

CAPTURE = "vllm-0.30-collision"
REQUESTS = read_lines(CAPTURES / CAPTURE / "requests.jsonl")[:2]
KEYS = [list(map(bytes.fromhex, r["block_hashes"])) for r in truth(CAPTURE)["requests"][:2]]
SCHEME = get_scheme("vllm@0.30.0:seed=0")


class Page(NamedTuple):
    key: bytes
    writer: int
    poisoned: bool


def serve(who, pool, rows, history, rng):
    request, keys = REQUESTS[who], KEYS[who]
    hits, poisoned = 0, False
    for key in keys[: rng.randrange(len(keys))]:  # It may compute a block that is there.
        if not (copies := [page for page in pool.values() if page.key == key]):
            break
        page = rng.choice(copies)
        hits, poisoned = hits + 1, poisoned or page.poisoned or page.writer != who
    end, name = rng.randint(hits + 1, len(keys)), request["lora_name"]
    pool.update((next(rows), Page(key, who, poisoned)) for key in keys[hits:end])
    event = Stored(
        keys[hits:end],
        keys[hits - 1] if hits else None,
        request["tokens"][16 * hits : 16 * end],
        block_size=16,
        lora_id=request["lora_id"],
        lora_name=name,
        extra_keys=[["acme"] if name or block == 0 else None for block in range(hits, end)],
    )
    history.apply(event, request["lora_path"])


def test_no_poisoned_or_misattributed_page_is_sound(tmp_path):
    seen = set()
    for seed in range(120):
        rng, pool, rows, history = random.Random(seed), {}, count(), History(SCHEME, 16)
        for _ in range(rng.randint(2, 8)):
            for row in [row for row in pool if rng.random() < 0.4]:
                history.apply(Removed([pool.pop(row).key]))
            serve(rng.randrange(2), pool, rows, history, rng)
        live = {}
        for row, page in pool.items():
            live.setdefault(page.key, []).append(row)

        lines, left_out = choose_lines(live, history)

        assert len(lines) + left_out.total() == len(pool)
        out, index = tmp_path / str(seed), starmap(index_line, lines.items())
        write_snapshot(out, None, index, scheme=SCHEME, block_size=16)
        found = keys_by_status(out) if lines else {}
        for row, line in lines.items():
            assert line.scope.get("salt") == REQUESTS[pool[row].writer]["salt"]
            assert not (pool[row].poisoned and line.key.hex() in found.get("sound", ()))
        seen |= {*found, *left_out}
    assert seen == {"sound", "shared", "tainted", "unknown", LeftOut.AMBIGUOUS, LeftOut.POISONED}
