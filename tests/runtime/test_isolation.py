"""The isolation that TensorRT-LLM promises, and the faults of schemes that lack it."""

from itertools import permutations

import pytest

from kvaudit.runtime import ReuseScope
from tests.runtime.support import new_cache, store

TOKENS = list(range(64))
SALTED_SCHEMES = ["trtllm-v2-taskid", "trtllm-v2-tagged", "trtllm-v2-scope", "trtllm-v2-scope-u32"]
DISTINCT = [
    *[(None, None), (0, None), (None, 0), (0, 0), (7, None), (None, 7), (None, 11), (None, 12)],
    *[(7, 11), (7, 12), (8, 11), (11, 7), (None, 2**63), (None, 2**64 - 1)],
]


@pytest.fixture(params=SALTED_SCHEMES)
def cache(request):
    return new_cache(request.param, pages=128)


@pytest.mark.parametrize("values", DISTINCT)
def test_only_the_scope_that_stored_a_prefix_reuses_any_of_it(cache, values):
    store(cache, ReuseScope(*values), TOKENS)
    for other in DISTINCT:
        expected = 63 if other == values else 0
        assert cache.probe_reuse(ReuseScope(*other), TOKENS[:63]) == expected
        with cache.create_kv_cache(ReuseScope(*other), TOKENS[:63]) as sequence:
            assert sequence.num_committed_tokens == expected


def test_no_scope_is_the_empty_scope(cache):
    store(cache, None, TOKENS)
    assert cache.probe_reuse(None, TOKENS[:63]) == 63
    assert cache.probe_reuse(ReuseScope(), TOKENS[:63]) == 63


def test_each_salt_builds_its_own_branch(cache):
    scopes = [ReuseScope(), ReuseScope(salt=1), ReuseScope(salt=2)]
    assert [store(cache, scope, TOKENS) for scope in scopes] == [0, 0, 0]
    assert [store(cache, scope, TOKENS) for scope in scopes] == [63, 63, 63]
    assert len(cache.tree.roots) == 3
    assert cache.usage._asdict() == {"free": 104, "held": 0, "cached": 24}


def test_isolation_holds_with_a_digest_token(cache):
    tokens = [1, 2, b"\x01" * 32, *TOKENS]
    store(cache, ReuseScope(salt=1), tokens)
    assert cache.probe_reuse(ReuseScope(salt=1), tokens) == len(tokens)
    assert cache.probe_reuse(ReuseScope(salt=2), tokens) == 0
    assert cache.probe_reuse(ReuseScope(salt=1), [1, 2, b"\x02" * 32, *TOKENS]) == 2


def test_a_second_manager_sees_nothing(cache):
    store(cache, ReuseScope(salt=1), TOKENS)
    assert new_cache(cache.scheme).probe_reuse(ReuseScope(salt=1), TOKENS) == 0


def test_the_order_of_spelling_means_nothing(cache):
    for first, second in permutations([ReuseScope(7, 11), ReuseScope(salt=11, lora_id=7)]):
        cache.clear_reusable_blocks()
        store(cache, first, TOKENS)
        assert cache.probe_reuse(second, TOKENS) == 64


@pytest.mark.parametrize(
    ("scheme", "writer", "reader", "reused"),
    [
        ("trtllm-v2-lora", ReuseScope(7, 11), ReuseScope(7, 12), 64),
        ("trtllm-v2-lora", ReuseScope(7, 11), ReuseScope(8, 11), 0),
        ("untagged", ReuseScope(lora_id=7), ReuseScope(salt=7), 64),
        ("untagged", ReuseScope(lora_id=3, salt=5), ReuseScope(salt=3, lora_id=5), 64),
        ("untagged", ReuseScope(lora_id=3, salt=5), ReuseScope(salt=5, lora_id=3), 0),
    ],
)
def test_a_faulty_scheme_shows_its_fault(scheme, writer, reader, reused):
    cache = new_cache(scheme)
    store(cache, writer, TOKENS)
    assert cache.probe_reuse(reader, TOKENS) == reused


@pytest.mark.parametrize("values", [(-1, 1), (1, -1), (1, 2**64), ("sql", None), (True, None)])
def test_a_value_out_of_range_is_refused(values):
    with pytest.raises(ValueError, match="must be an integer"):
        ReuseScope(*values)


@pytest.mark.parametrize(
    ("values", "named"), [((1, 2, 3), {}), ((1,), {"lora_id": 1}), ((), {"tenant": 1})]
)
def test_a_scope_has_two_fields(values, named):
    with pytest.raises(TypeError):
        ReuseScope(*values, **named)


def test_a_scope_does_not_print_its_salt():
    assert "424242" not in repr(ReuseScope(salt=424242))
