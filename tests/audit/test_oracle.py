"""Compares the audit with the naive implementation in `oracle.py`, on random workloads."""

import random
from collections import Counter

import pytest

from tests.audit import oracle
from tests.audit.caches import (
    BLOCK,
    SQL_ADAPTER,
    SQL_SALT,
    audit,
    flipped,
    index_lines,
    keys,
    write_index,
    write_page,
)

SEEDS = [*range(15), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(15, 40))]

VLLM = [f"vllm-{release}:seed=0" for release in ("0.10.2", "0.11.1", "0.19", "0.29", "0.31")]
VLLM_SCOPES = [
    {},
    {"salt": ""},
    {"salt": "other"},
    {"salt": "cat"},
    SQL_SALT,
    SQL_ADAPTER,
    SQL_ADAPTER | {"lora_id": 2},
    SQL_ADAPTER | {"lora_path": "/adapters/sql-v2"},
    SQL_ADAPTER | {"salt": "other"},
    {"lora_id": 1, "lora_name": "cat", "lora_path": "/adapters/cat"},
]
TRTLLM = [f"trtllm-v2-{name}" for name in ("lora", "taskid", "tagged", "scope", "scope-u32")]
UNTAGGED = ["untagged", *TRTLLM[-2:]]
TRTLLM_SCOPES = [
    {},
    {"lora_id": 0},
    {"lora_id": 7},
    {"salt": 7},
    {"salt": "7"},
    {"lora_id": 3, "salt": 5},
    {"salt": 3, "lora_id": 5},
    {"lora_id": 7, "salt": 11},
    {"salt": 11, "lora_id": 7},
]


def workload(rng, scopes):
    """Prompts that branch off earlier ones anywhere."""
    scopes = rng.sample(scopes, rng.randint(2, 5))
    prompts = [[0] * 2 * BLOCK]
    for _ in range(rng.randint(4, 16)):
        stem = rng.choice(prompts)[: rng.randrange(4 * BLOCK)]
        prompts.append(stem + [rng.randrange(2) for _ in range(rng.randint(BLOCK, 2 * BLOCK))])
        yield {"tokens": prompts[-1], **rng.choice(scopes)}


def with_media_and_output(rng, record):
    cut = rng.randint(BLOCK, len(record["tokens"]))
    record |= {"tokens": record["tokens"][:cut], "output_tokens": record["tokens"][cut:]}
    offsets = [at for at in (rng.randrange(2), 4, 6) if at + 2 <= cut and rng.random() < 0.2]
    media = [{"id": rng.choice(["cat", "sql"]), "offset": at, "length": 2} for at in offsets]
    return record | {"mm": media}


def through_gateway(rng, record):
    lost = rng.choices(["nothing", "salt", "lora"], [14, 1, 1])[0]
    return {name: value for name, value in record.items() if not name.startswith(lost)}


def span(rng, line):
    """From an old scheme to a new one. A few are downgrades, where new keys can collide."""
    old, new = sorted(rng.choices(range(len(line)), k=2))
    return [line[new], line[old]] if rng.random() < 0.15 else line[old : new + 1]


def check(found, fates):
    assert {line["key"] for line in found.entries} == fates.keys()
    names = Counter(line["new_name"] for line in found.entries if line["new_name"])
    assert set(names.values()) <= {1}
    for line in found.entries:
        fate = fates[line["key"]]
        assert line["status"] == fate.status
        if line["action"] != "invalidate":
            assert line["new_key"] in fate.new_keys
            assert (line["action"] == "keep") == (line["new_key"] == line["key"])
        elif fate.new_keys:
            rank = line["name"].rpartition("_g0")[0][:-7]
            taken = {e["new_key"] for e in found.entries if e["name"].startswith(rank)}
            assert fate.new_keys & taken, "dropped, and no other entry took its name"
    if {fate.status for fate in fates.values()} - {"sound", "unknown"}:
        assert any(finding.severity == "high" for finding in found.result.findings)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_vllm_store_gets_the_naive_rules_fates(tmp_path, seed):
    rng = random.Random(seed)
    generations = span(rng, VLLM)
    served = [with_media_and_output(rng, record) for record in workload(rng, VLLM_SCOPES)]
    arrived = [served[0], *(through_gateway(rng, record) for record in served[1:])]
    written = {key for record in arrived for key in keys(rng.choice(generations), record)}
    first, *rest = keys(generations[0], served[0])[0], *sorted(written)
    stored = {first, *(key for key in rest if rng.random() < 0.85)}
    damaged = {key for key in sorted(stored) if rng.random() < 0.04}
    ranks = rng.randint(1, 2)
    for key in stored:
        for rank in range(ranks):
            write_page(tmp_path, key, rank)
    for key in sorted(damaged):
        write_page(tmp_path, key, rng.randrange(ranks), size=0)
    log = [served[0], *(record for record in served[1:] if rng.random() < 0.9)]
    rng.shuffle(log)

    found = audit(
        tmp_path, log, from_scheme=generations[0], to_scheme=generations[-1], block_size=BLOCK
    )

    check(found, oracle.store_fates(stored, damaged, log, generations))


def spoil(rng, line):
    luck = rng.random()
    if luck < 0.03:
        return line | {"key": flipped(line["key"], rng.randrange(len(line["key"])))}
    if luck < 0.06:
        return line | {"tokens": [9, *line["tokens"][1:]]}
    if luck < 0.12 and "foreign" in line:
        return line | {"foreign": True}
    return line


@pytest.mark.parametrize("foreign", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_snapshot_gets_the_naive_rules_fates(tmp_path, seed, foreign):
    rng = random.Random(seed)
    line, scopes = rng.choice(
        [(TRTLLM, TRTLLM_SCOPES), (UNTAGGED, TRTLLM_SCOPES), (VLLM, VLLM_SCOPES)]
    )
    generations = span(rng, line)
    # Some snapshots were restored by the next generation, which then wrote the manifest.
    is_upgrade = line.index(generations[0]) < line.index(generations[-1])
    writers = generations[: rng.randint(1, 1 + is_upgrade)]
    served = list(workload(rng, scopes))
    halves = zip(writers, (served[: len(served) // len(writers)], served), strict=False)
    written = [line for half in halves for line in index_lines(*half, foreign=foreign)]
    lines = list({line["key"]: line for line in reversed(written)}.values())[::-1]
    lines = [lines[0], *(spoil(rng, line) for line in lines[1:] if rng.random() < 0.95)]
    rng.shuffle(lines)
    log = rng.choice([[], served])
    snapshot = write_index(tmp_path / "snapshot", writers[-1], lines)

    found = audit(snapshot, log, from_scheme=generations[0], to_scheme=generations[-1])

    check(found, oracle.snapshot_fates(lines, writers, log, generations))
