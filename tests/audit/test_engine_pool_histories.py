"""Simulated histories of vLLM's pool in front of LMCache, in which every page's origin is known."""

import random

import pytest

from tests.audit.caches import audit, keys

STORE, CHUNK, POOL_BLOCK = "lmcache-mp-0.4.7", 32, 16
ENGINES = [f"vllm-{release}:seed=0" for release in ("0.10.2", "0.29", "0.31")]
SEEDS = [*range(15), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(15, 60))]
ACME = {"lora_id": 1, "lora_name": "acme", "lora_path": "/adapters/acme"}
SCOPES = [
    {},
    {"salt": "acme"},
    {"salt": "other"},
    ACME,
    ACME | {"salt": "other"},
    ACME | {"lora_id": 2, "lora_path": "/adapters/acme-v2"},
    {"lora_id": 1, "lora_name": "sql", "lora_path": "/adapters/sql"},
]


class Deployment:
    """A page is the set of namespaces whose KV went into it."""

    def __init__(self, rng, engines):
        self.rng, self.engines = rng, list(engines)
        self.pool, self.store = {}, {}

    def serve(self, request):
        salt = f"@{request['salt']}" if "salt" in request else ""
        names = [f"m@0x01000100@0@{key}{salt}.data" for key in keys(STORE, request, CHUNK)]
        blocks = keys(self.engines[0], request, POOL_BLOCK)
        pages, origins = [], {(request.get("lora_path"), request.get("salt"))}
        hits = True
        for number, key in enumerate(blocks):
            chunk = names[number // 2] if number // 2 < len(names) else None
            page = (self.pool.get(key) or self.store.get(chunk)) if hits else None
            hits = hits and page
            origins |= page or set()
            pages.append(self.pool.setdefault(key, page or frozenset(origins)))
            origins |= pages[-1]
        for number, name in enumerate(names):
            self.store.setdefault(name, frozenset().union(*pages[: 2 * number + 2]))

    def age(self):
        for tier, share in (self.pool, 0.15), (self.store, 0.05):
            for key in [key for key in tier if self.rng.random() < share]:
                del tier[key]
        if self.rng.random() < 0.1:
            self.pool.clear()
            self.engines = self.engines[1:] or self.engines


def history(seed):
    """The log, the oldest engine, and by stored name whether the chunk is poisoned."""
    rng = random.Random(seed)
    engines = ENGINES[rng.randrange(len(ENGINES)) :]
    deployment, scopes = Deployment(rng, engines), rng.sample(SCOPES, 3)
    prompts, log = [[1] * 2 * CHUNK], []
    for _ in range(rng.randint(8, 16)):
        stem = rng.choice(prompts)[: rng.choice([15, 16, 24, CHUNK, 48])]
        prompts.append(stem + rng.choices(range(1000), k=rng.choice([4, CHUNK, 2 * CHUNK])))
        log.append({"tokens": prompts[-1], **rng.choice(scopes)})
        deployment.serve(log[-1])
        deployment.age()
    log.append({"tokens": [2] * CHUNK})  # so that no store is empty
    deployment.serve(log[-1])
    return log, engines[0], {name: len(page) > 1 for name, page in deployment.store.items()}


def carried_poison(tmp_path, seed, engine):
    log, oldest, poisoned = history(seed)
    listing = tmp_path / "names.txt"
    listing.write_text("".join(f"{name}\n" for name in poisoned))
    options = {"engine": oldest if engine == "named" else engine, "block_size": CHUNK}
    found = audit(listing, log, from_scheme=f"{STORE}:connector=vllm", **options)
    carried = {line["name"] for line in found.entries if line["action"] != "invalidate"}
    return found.result, poisoned, {name for name in carried if poisoned[name]}


@pytest.mark.parametrize("engine", [None, "named"])
@pytest.mark.parametrize("seed", SEEDS)
def test_no_poisoned_chunk_is_carried_or_called_clean(tmp_path, seed, engine):
    result, poisoned, carried = carried_poison(tmp_path, seed, engine)
    assert carried == set()
    assert result.verdict == "findings" or not any(poisoned.values())


def test_the_histories_do_poison_chunks_whose_keys_are_sound(tmp_path):
    assert sum(bool(carried_poison(tmp_path, seed, "none")[2]) for seed in range(60)) >= 5
