import pytest
import torch

from kvaudit.runtime import ReuseScope
from tests.runtime.support import BLOCK, new_cache, store

TOKENS = list(range(64))


def started(cache, capacity, scope=None, tokens=()):
    sequence = cache.create_kv_cache(scope, tokens)
    assert sequence.resume()
    assert sequence.resize(capacity)
    return sequence


def block_lengths(cache):
    return [len(block.tokens) for block in cache.tree]


class TestMatching:
    def test_all_three_lengths_start_at_the_match(self):
        cache = new_cache()
        store(cache, None, TOKENS[:20])
        sequence = cache.create_kv_cache(None, [*TOKENS[:11], 99])
        lengths = sequence.num_committed_tokens, sequence.history_length, sequence.capacity
        assert lengths == (11, 11, 11)

    def test_the_sibling_with_the_longest_prefix_wins_and_the_first_wins_a_tie(self):
        cache = new_cache()
        for tokens in ([1, 9], [1, 2, 8], [1, 2, 7]):
            store(cache, None, tokens)
        page_of = {block.tokens: block.page for block in cache.tree}
        assert cache.create_kv_cache(None, [1, 2, 3]).page_table == [page_of[1, 2, 8]]

    @pytest.mark.parametrize(("siblings", "reused"), [(31, 1), (32, 0)])
    def test_among_many_siblings_only_a_key_matches(self, siblings, reused):
        cache = new_cache()
        for token in range(siblings):
            store(cache, None, [token, 1])
        assert cache.probe_reuse(None, [0, 2]) == reused
        assert cache.probe_reuse(None, [0, 1]) == 2

    @pytest.mark.parametrize(
        ("options", "reused"),
        [
            ({}, 11),
            ({"enable_partial_reuse": False}, 8),
            ({"scheme": "vllm@0.31"}, 8),
            ({"enable_block_reuse": False}, 0),
        ],
    )
    def test_how_far_a_match_goes(self, options, reused):
        cache = new_cache(**options)
        store(cache, None, TOKENS[:16])
        assert cache.probe_reuse(None, TOKENS[:11]) == reused
        assert cache.usage.held == 0

    def test_resume_copies_only_the_matched_slots_to_a_private_page(self, device):
        cache = new_cache(device=device)
        with started(cache, BLOCK) as writer:
            writer.write(0, torch.ones(BLOCK, 2, 1, 2, device=device))
            writer.commit(TOKENS[:BLOCK])
            (shared,) = writer.page_table
        reader = started(cache, BLOCK, tokens=TOKENS[:3])
        assert reader.read(0, BLOCK)[:, 0, 0, 0].tolist() == [1, 1, 1, 0, 0, 0, 0, 0]
        reader.write(0, torch.full((5, 2, 1, 2), 2.0, device=device))
        assert cache.pool.tensor[shared].eq(1).all()


class TestLifeCycle:
    def test_resize_holds_whole_pages_or_changes_nothing(self):
        cache = new_cache(pages=4)
        store(cache, ReuseScope(salt=1), TOKENS[:8])
        sequence = started(cache, 17)
        assert cache.usage == (0, 3, 1)
        assert not sequence.resize(33)
        assert (sequence.capacity, cache.usage) == (17, (0, 3, 1))
        assert sequence.resize(8)
        assert cache.usage == (2, 1, 1)

    @pytest.mark.parametrize(("capacity", "history"), [(16, 9), (16, 17), (9, None)])
    def test_history_neither_shrinks_nor_exceeds_capacity(self, capacity, history):
        sequence = started(new_cache(), 16)
        sequence.resize(16, 10)
        with pytest.raises(ValueError, match="history"):
            sequence.resize(capacity, history)

    def test_only_an_active_sequence_can_change(self):
        sequence = new_cache().create_kv_cache()
        with pytest.raises(RuntimeError, match="resume"):
            sequence.resize(8)
        sequence.close()
        for call in (sequence.resume, lambda: sequence.commit([1])):
            with pytest.raises(RuntimeError, match="closed"):
                call()

    def test_resume_waits_while_the_pool_is_nearly_full(self):
        cache = new_cache(pages=100)
        running = started(cache, 98 * BLOCK)
        waiting = cache.create_kv_cache()
        assert not waiting.resume()
        running.resize(97 * BLOCK)
        assert waiting.resume()

    def test_commit_publishes_each_block_as_it_fills(self):
        cache = new_cache()
        sequence = started(cache, 20)
        sequence.commit(TOKENS[:7])
        assert block_lengths(cache) == []
        sequence.commit(TOKENS[7:20])
        assert (block_lengths(cache), sequence.history_length) == ([8, 8], 20)

    @pytest.mark.parametrize("tokens", [TOKENS[:9], [-1]])
    def test_a_refused_commit_changes_nothing(self, tokens):
        sequence = started(new_cache(), 8)
        with pytest.raises(ValueError, match=r"capacity|token"):
            sequence.commit(tokens)
        assert sequence.num_committed_tokens == sequence.history_length == 0

    def test_a_sequence_switches_to_a_block_that_already_exists(self):
        cache = new_cache()
        first, second = started(cache, 8), started(cache, 8)
        first.commit(TOKENS[:8])
        second.commit(TOKENS[:8])
        assert second.page_table == first.page_table
        first.close()
        assert cache.usage == (63, 1, 0)

    def test_stop_committing_publishes_the_tail_once(self):
        cache = new_cache()
        sequence = started(cache, 16)
        sequence.commit(TOKENS[:11])
        sequence.stop_committing()
        sequence.stop_committing()
        sequence.commit([])
        with pytest.raises(RuntimeError, match="stopped"):
            sequence.commit([1])
        sequence.close()
        sequence.close()
        assert (block_lengths(cache), cache.usage) == ([8, 3], (62, 0, 2))

    @pytest.mark.parametrize("lengths", [(3, 5), (5, 3), (3, 8), (8, 3)])
    def test_a_block_stands_for_the_shorter_ones_that_it_extends(self, lengths):
        cache = new_cache()
        for length in lengths:
            store(cache, None, TOKENS[:length])
        assert (block_lengths(cache), cache.usage) == ([max(lengths)], (63, 0, 1))

    def test_clearing_empties_the_tree_once_nothing_is_open(self):
        cache = new_cache()
        store(cache, None, TOKENS)
        with cache.create_kv_cache(), pytest.raises(RuntimeError, match="close"):
            cache.clear_reusable_blocks()
        cache.clear_reusable_blocks()
        assert (cache.tree.roots, cache.usage) == ({}, (64, 0, 0))


class TestEviction:
    A, B, C = (ReuseScope(salt=salt) for salt in range(3))

    def cached(self, cache):
        return [cache.probe_reuse(scope, TOKENS) for scope in (self.A, self.B, self.C)]

    def test_the_least_recently_used_goes_first_from_its_end(self):
        cache = new_cache(pages=6)
        for scope, length in ((self.A, 16), (self.B, 24), (self.A, 16), (self.C, 16)):
            store(cache, scope, TOKENS[:length])
        assert self.cached(cache) == [16, 16, 16]

    def test_priority_outranks_recency_and_a_root_goes_with_its_last_child(self):
        cache = new_cache(pages=4)
        store(cache, self.A, TOKENS[:16], priority=36)
        store(cache, self.B, TOKENS[:16])
        store(cache, self.C, TOKENS[:16])
        assert (self.cached(cache), len(cache.tree.roots)) == ([16, 0, 16], 2)

    def test_losing_a_page_removes_what_was_built_on_it(self):
        cache = new_cache(pages=3)
        store(cache, self.A, TOKENS[:8], priority=0)
        store(cache, self.A, TOKENS[:24], priority=100)
        store(cache, self.B, TOKENS[:8])
        assert (self.cached(cache), cache.usage) == ([0, 8, 0], (2, 0, 1))

    def test_held_pages_stay(self):
        cache = new_cache(pages=4)
        store(cache, self.A, TOKENS[:16], priority=0)
        store(cache, self.B, TOKENS[:16])
        with cache.create_kv_cache(self.A, TOKENS):
            store(cache, self.C, TOKENS[:16])
        assert self.cached(cache) == [16, 0, 16]

    def test_a_page_is_blank_for_its_next_owner(self, device):
        cache = new_cache(pages=1, device=device)
        with started(cache, 8, self.A) as sequence:
            sequence.write(0, torch.ones(8, 2, 1, 2, device=device))
            sequence.commit(TOKENS[:8])
        assert not started(cache, 8, self.B).read(0, 8).any()


class TestForeign:
    """`trtllm-v2-lora` ignores salts, so these two share a root."""

    A, B = ReuseScope(salt=1), ReuseScope(salt=2)

    @pytest.fixture
    def cache(self):
        cache = new_cache("trtllm-v2-lora")
        store(cache, self.A, TOKENS[:8])
        return cache

    def flags(self, cache):
        return [block.foreign for block in cache.tree]

    def test_it_passes_down_even_to_the_first_writer(self, cache):
        store(cache, self.B, TOKENS[:16])
        store(cache, self.A, TOKENS[:24])
        assert self.flags(cache) == [False, True, True]

    def test_one_copied_token_is_enough(self, cache):
        store(cache, self.B, [0, *TOKENS[20:35]])
        assert self.flags(cache) == [False, True, True]

    def test_a_switch_affects_only_what_is_computed_after_it(self, cache):
        with started(cache, 16, self.B) as sequence:
            sequence.commit(TOKENS[:16])
            sequence.resize(24)
            sequence.commit(TOKENS[16:24])
        assert self.flags(cache) == [False, False, True]

    def test_room_that_was_open_during_a_switch_counts_as_computed_after_it(self, cache):
        with started(cache, 16, self.B) as sequence:
            sequence.commit(TOKENS[:8])
            sequence.commit(TOKENS[8:16])
        assert self.flags(cache) == [False, True]

    def test_another_spelling_of_one_namespace_is_not_foreign(self):
        cache = new_cache()
        store(cache, ReuseScope(lora_id=1, salt=2), TOKENS[:12])
        store(cache, ReuseScope(salt=2, lora_id=1), TOKENS[:24])
        assert self.flags(cache) == [False, False, False]
