import json
import random

import pytest
import torch

from kvaudit import migrate
from kvaudit.core.errors import InputError
from kvaudit.runtime import PageShape, ReuseScope, TinyTransformer, generate
from kvaudit.stores.snapshot import Snapshot, write_snapshot
from tests.runtime.support import (
    BLOCK,
    contents,
    edit_index,
    new_cache,
    serve,
    store,
    without_foreign,
    workload,
)

TOKENS = list(range(1, 21))


def index_of(snapshot):
    return [json.loads(line) for line in (snapshot / "index.jsonl").read_text().splitlines()]


@pytest.fixture
def snapshot(tmp_path):
    """One chain of 8, 8 and 4 tokens."""
    cache = new_cache()
    store(cache, None, TOKENS)
    cache.save(tmp_path / "snapshot")
    return tmp_path / "snapshot"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_round_trip_keeps_everything_in_any_line_order(tmp_path, device, dtype):
    model = TinyTransformer(device=device)
    options = {"scheme": "untagged", "shape": model.page_shape, "dtype": dtype}
    original = new_cache(device=device, **options)
    serve(model, original, workload(0, requests=20))
    generate(model, original, ReuseScope(salt=1), [b"\x01" * 32, *TOKENS])
    original.save(tmp_path / "snapshot")
    edit_index(tmp_path / "snapshot", lambda lines: random.Random(0).sample(lines, len(lines)))
    for target in {device, "cpu"}:
        restored = new_cache(device=target, **options)
        assert restored.restore(tmp_path / "snapshot") == original.usage.cached
        assert contents(restored) == contents(original)


@pytest.mark.parametrize("old", ["trtllm-v2-scope", "untagged"])
def test_a_restored_or_migrated_cache_gives_the_same_logits(tmp_path, device, old):
    model, new = TinyTransformer(device=device), "trtllm-v2-scope"
    original, restored = (new_cache(s, shape=model.page_shape, device=device) for s in (old, new))
    before = generate(model, original, ReuseScope(1, 2), TOKENS, 4)
    original.save(tmp_path / "snapshot")
    if old != new:
        migrate(tmp_path / "snapshot", to_scheme=new, in_place=True)
    restored.restore(tmp_path / "snapshot")
    after = generate(model, restored, ReuseScope(1, 2), TOKENS, 4)
    assert after.cached_tokens == len(TOKENS) - 1
    torch.testing.assert_close(after.logits, before.logits, atol=1e-4, rtol=0)


def test_an_empty_cache_makes_a_round_trip(tmp_path):
    new_cache().save(tmp_path / "snapshot")
    assert new_cache().restore(tmp_path / "snapshot") == 0


@pytest.mark.parametrize("order", [1, -1])
def test_a_short_block_beside_one_that_covers_it_takes_no_page(snapshot, tmp_path, order):
    shorter = new_cache()
    store(shorter, None, TOKENS[:10])
    shorter.save(tmp_path / "shorter")
    lines = [*index_of(snapshot), index_of(tmp_path / "shorter")[1]][::order]
    index = [{**line, "page": page, "digest": None} for page, line in enumerate(lines)]
    pool = shorter.pool.tensor
    write_snapshot(tmp_path / "both", pool, index, scheme="trtllm-v2-scope", block_size=BLOCK)
    cache = new_cache(pages=3)
    assert cache.restore(tmp_path / "both") == 3
    assert cache.probe_reuse(None, TOKENS) == 20


def test_a_block_whose_parent_is_gone_is_left_out(snapshot):
    edit_index(snapshot, lambda lines: [lines[0], lines[2]])
    cache = new_cache()
    assert cache.restore(snapshot) == 1
    assert cache.probe_reuse(None, TOKENS) == 8


def test_unknown_writers_stay_unknown_in_the_next_snapshot(snapshot, tmp_path):
    edit_index(snapshot, without_foreign)
    cache = new_cache()
    cache.restore(snapshot)
    store(cache, ReuseScope(salt=1), TOKENS[:8])
    cache.save(tmp_path / "next")
    assert [line.foreign for line in Snapshot.open(tmp_path / "next").lines()] == [None] * 4


def test_a_restored_chain_is_evicted_from_its_end(snapshot):
    cache = new_cache(pages=3)
    cache.restore(snapshot)
    store(cache, ReuseScope(salt=1), TOKENS[:8])
    assert cache.probe_reuse(None, TOKENS) == 16


def assert_refused(cache, snapshot, cause):
    with pytest.raises(InputError, match=cause):
        cache.restore(snapshot)
    assert cache.usage.free == sum(cache.usage)
    assert cache.probe_reuse(None, TOKENS) == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"scheme": "trtllm-v2-scope-u32"}, "kvaudit migrate --to trtllm-v2-scope-u32"),
        ({"block_size": 16}, "block size is 8"),
        ({"shape": PageShape(1, 2, 1)}, "page shape"),
        ({"dtype": torch.bfloat16}, "dtype"),
        ({"pages": 2}, "the pool's 2 pages"),
    ],
)
def test_a_snapshot_that_does_not_fit_is_refused(snapshot, options, cause):
    assert_refused(new_cache(**options), snapshot, cause)


def test_a_changed_page_is_refused(snapshot):
    (shard,) = snapshot.glob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x01")
    assert_refused(new_cache(), snapshot, "digest")


def test_a_line_that_does_not_hash_to_its_key_is_refused(snapshot):
    edit_index(snapshot, lambda lines: [*lines[:2], {**lines[2], "tokens": [5]}])
    assert_refused(new_cache(), snapshot, "does not match the hash")


def test_an_index_alone_is_refused(snapshot):
    manifest = snapshot / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"shards": []}))
    assert_refused(new_cache(), snapshot, "only an index")


def test_a_cache_in_use_is_left_alone(snapshot):
    cache = new_cache()
    store(cache, None, [9, 9])
    with pytest.raises(RuntimeError, match="empty"):
        cache.restore(snapshot)
    assert cache.probe_reuse(None, [9, 9]) == 2
