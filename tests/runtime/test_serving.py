import random

import pytest
import torch

from kvaudit.runtime import ReuseScope, TinyTransformer, generate, generate_uncached
from tests.runtime.support import REUSE_SCOPES, Tracer, new_cache, serve, workload

PROMPT = list(range(20))


def is_right(model, completion):
    right = generate_uncached(model, completion.scope, completion.prompt, len(completion.output))
    return torch.allclose(completion.logits, right.logits, atol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_cached_logits_equal_uncached_under_reuse_scope(seed, device):
    model = TinyTransformer(seed, device=device)
    cache = new_cache(pages=24, shape=model.page_shape, device=device)
    completions = serve(model, cache, workload(seed))
    assert any(completion.cached_tokens % cache.block_size for completion in completions)
    assert all(is_right(model, completion) for completion in completions)


@pytest.mark.parametrize(
    ("scheme", "writer", "reader", "right"),
    [
        ("untagged", ReuseScope(lora_id=7), ReuseScope(salt=7), False),
        ("trtllm-v2-lora", ReuseScope(salt=1), ReuseScope(salt=2), True),
    ],
    ids=["another adapter's pages", "another tenant's pages"],
)
def test_a_wrong_hit_changes_the_logits_if_adapters_differ(scheme, writer, reader, right):
    model = TinyTransformer()
    cache = new_cache(scheme, shape=model.page_shape)
    generate(model, cache, writer, PROMPT)
    completion = generate(model, cache, reader, PROMPT)
    assert completion.cached_tokens == len(PROMPT) - 1
    assert is_right(model, completion) == right


def test_the_seed_and_the_adapter_decide_the_model():
    def logits(seed, **scope):
        return generate_uncached(TinyTransformer(seed), ReuseScope(**scope), PROMPT).logits

    assert torch.equal(logits(0, lora_id=1), logits(0, lora_id=1, salt=2))
    assert not torch.allclose(logits(0), logits(1))
    assert not torch.allclose(logits(0), logits(0, lora_id=0))
    assert not torch.allclose(logits(0, lora_id=1), logits(0, lora_id=2))


def test_a_request_too_large_for_the_pool_holds_nothing_afterwards():
    cache = new_cache(pages=2, shape=Tracer.page_shape)
    with pytest.raises(MemoryError):
        generate(Tracer(), cache, None, PROMPT)
    assert cache.usage == (2, 0, 0)


@pytest.mark.parametrize("scheme", ["untagged", "trtllm-v2-lora"])
@pytest.mark.parametrize("seed", range(8))
def test_interleaved_sequences_keep_the_pool_whole_and_foreign_exact(scheme, seed):
    rng, tracer = random.Random(seed), Tracer()
    cache = new_cache(scheme, pages=20, shape=tracer.page_shape)
    arrivals = list(workload(seed, REUSE_SCOPES[1:3] + REUSE_SCOPES[:1], requests=60))
    running, flags_seen = [], set()
    while arrivals or running:
        if arrivals and len(running) < 4:
            scope, tokens, _ = arrivals.pop()
            sequence = cache.create_kv_cache(scope, tokens[:-1], priority=rng.choice([0, 35, 90]))
            running.append((sequence, tokens))
        sequence, tokens = request = rng.choice(running)
        step = tokens[sequence.history_length :][: rng.randint(1, 20)]
        if step and sequence.resume() and sequence.resize(sequence.history_length + len(step)):
            tracer.forward(step, sequence)
            sequence.commit(step)
        else:
            sequence.close()
            running.remove(request)

        held = {page for sequence, _ in running for page in sequence.page_table}
        cached = {block.page for block in cache.tree} - held
        assert cache.usage == (20 - len(held) - len(cached), len(held), len(cached))
        for block in cache.tree:
            assert block.foreign == tracer.is_poisoned(cache, block)
            flags_seen.add(block.foreign)
    assert flags_seen == {False, True}
