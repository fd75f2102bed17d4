"""Random workloads, served, migrated and served again. The tracer is the judge of poison."""

import pytest

from kvaudit.api import migrate, scan
from kvaudit.runtime import ReuseScope
from tests.runtime.support import (
    REUSE_SCOPES,
    VLLM_SCOPES,
    Tracer,
    contents,
    edit_index,
    new_cache,
    serve,
    without_foreign,
    workload,
    write_lines,
)

pytestmark = pytest.mark.usefixtures("no_syncs")

UPGRADES = [
    ("untagged", "trtllm-v2-scope", REUSE_SCOPES),
    ("trtllm-v2-lora", "trtllm-v2-taskid", REUSE_SCOPES),
    ("trtllm-v2-lora", "trtllm-v2-scope", REUSE_SCOPES),
    ("trtllm-v2-lora", "trtllm-v2-scope-u32", REUSE_SCOPES),
    ("trtllm-v2-taskid", "trtllm-v2-scope", REUSE_SCOPES),
    ("trtllm-v2-tagged", "trtllm-v2-scope", REUSE_SCOPES),
    ("trtllm-v2-scope", "trtllm-v2-scope-u32", REUSE_SCOPES),
    ("vllm@0.30", "vllm@0.31", VLLM_SCOPES),
]
FAULTY = {"untagged", "trtllm-v2-lora", "vllm@0.30"}
SEEDS = range(5)
SAMPLED_SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SEEDS[1:])]
ROOMY, TIGHT = 256, 24


def tracer_cache(scheme, pages=ROOMY, snapshot=None):
    cache = new_cache(scheme, pages, Tracer.page_shape)
    if snapshot:
        cache.restore(snapshot)
    return cache


def rules(result):
    return {finding.rule for finding in result.findings}


@pytest.mark.parametrize("seeds", [[0], pytest.param(SEEDS, marks=pytest.mark.slow)], ids=len)
@pytest.mark.parametrize("records_writers", [True, False], ids=["writers", "trusted log"])
@pytest.mark.parametrize("pages", [ROOMY, TIGHT], ids=["roomy", "evicting"])
@pytest.mark.parametrize(
    ("old", "new", "scopes"), UPGRADES, ids=[f"{old} to {new}" for old, new, _ in UPGRADES]
)
def test_no_poison_survives_and_a_second_migration_changes_nothing(
    tmp_path, old, new, scopes, pages, records_writers, seeds
):
    foreign_reads = carried = 0
    for seed in seeds:
        before, once, twice = (tmp_path / f"{name}-{seed}" for name in ("old", "once", "twice"))
        tracer, requests = Tracer(), list(workload(seed, scopes))
        cache = tracer_cache(old, pages)
        log = [completion.log_record() for completion in serve(tracer, cache, requests)]
        cache.save(before)
        evidence = {}
        if not records_writers:
            edit_index(before, without_foreign)
            evidence = {"requests": [write_lines(tmp_path / "log", log)], "trust_log": True}
        foreign_reads, tracer.foreign_reads = foreign_reads + tracer.foreign_reads, 0

        first = migrate(before, to_scheme=new, out=once, **evidence)
        second = migrate(once, to_scheme=new, out=twice, **evidence)

        kept = first.actions["keep"] + first.actions["rekey"]
        assert second.actions == {"keep": kept, "rekey": 0, "invalidate": 0}
        restored = tracer_cache(new, pages, once)
        assert contents(tracer_cache(new, pages, twice)) == contents(restored)
        assert not any(tracer.is_poisoned(restored, block) for block in restored.tree)
        carried += restored.usage.cached
        serve(tracer, restored, [*requests[::-1], *workload(seed + 100, scopes)])
        assert tracer.foreign_reads == 0
    assert carried
    assert bool(foreign_reads) == (old in FAULTY)


@pytest.mark.parametrize("seed", SAMPLED_SEEDS)
def test_adding_salts_invalidates_what_was_built_across_them_and_keeps_the_rest(tmp_path, seed):
    scopes = [ReuseScope(), ReuseScope(salt=1), ReuseScope(7, 1), ReuseScope(7, 2), ReuseScope(8)]
    tracer, cache = Tracer(), tracer_cache("trtllm-v2-lora")
    serve(tracer, cache, workload(seed, scopes))
    cache.save(tmp_path / "old")

    def pure_chains(cache):
        """Each chain whose every page holds its one writer's KV alone."""
        chains = dict.fromkeys(cache.tree.roots.values(), (None, ()))
        for block in cache.tree:
            if block.parent in chains and not tracer.is_poisoned(cache, block):
                owner, tokens = chains[block.parent]
                if owner in (None, block.writer.namespace):
                    chains[block] = block.writer.namespace, tokens + block.tokens
        return {chain for chain in chains.values() if chain[1]}

    pure, total = pure_chains(cache), cache.usage.cached
    result = migrate(tmp_path / "old", to_scheme="trtllm-v2-scope", out=tmp_path / "new")
    assert 0 < len(pure) < total
    assert result.actions == {"keep": 0, "rekey": len(pure), "invalidate": total - len(pure)}
    assert pure_chains(tracer_cache("trtllm-v2-scope", snapshot=tmp_path / "new")) == pure


@pytest.mark.parametrize("seed", SAMPLED_SEEDS)
def test_a_refactor_rekeys_everything_and_reports_no_collision(tmp_path, seed):
    old, requests = "trtllm-v2-taskid", list(workload(seed))
    cache = tracer_cache(old)
    serve(Tracer(), cache, requests)
    cache.save(tmp_path / old)
    for new in ("trtllm-v2-scope", "trtllm-v2-scope-u32"):
        assert scan(tmp_path / old, to_scheme=new).verdict == "clean"
        result = migrate(tmp_path / old, to_scheme=new, out=tmp_path / new)
        assert result.actions == {"keep": 0, "rekey": cache.usage.cached, "invalidate": 0}
        assert not rules(result)
        native = tracer_cache(new)
        serve(Tracer(), native, requests)
        assert contents(tracer_cache(new, snapshot=tmp_path / new)) == contents(native)
        old = new
