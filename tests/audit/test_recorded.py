"""Event streams that no capture has: keys with lookahead, and events as evidence for a store."""

import pytest

from tests.audit.announcers import write_sglang, write_sglang_store, write_trtllm, write_vllm
from tests.audit.caches import SQL_ADAPTER, audit, keys, request, write_store

ALICE, EXTRA = {"salt": "alice"}, {"extra_key": "x"}
EVENTS, PAGES, OLD_PAGES = "sglang-0.5.23-events", "sglang-0.5.20", "sglang-0.4.10"
BIGRAM = ":algo=sha256-bigram"


@pytest.mark.parametrize("lookahead", [1, 5])
@pytest.mark.parametrize("logged", [False, True])
def test_events_show_the_lookahead_of_a_pool_and_of_its_store(tmp_path, lookahead, logged):
    scheme = f"vllm-0.31:lookahead={lookahead}"
    served = [request({}, 1, 2, 3, 4), request({}, 1, 2, 5, 6), request(ALICE, 1, 2, 3)]
    stream = write_vllm(tmp_path / "events", scheme, served, lookahead)
    store, log = write_store(tmp_path / "store", scheme, served), served if logged else None
    for result in (audit(stream, log).result, audit(store, log, events=stream).result):
        assert (result.from_scheme, result.verdict, result.coverage) == (scheme, "clean", 1)


def test_a_bigram_stream_is_detected(tmp_path):
    stream = write_sglang(tmp_path / "events", EVENTS + BIGRAM, [request(ALICE, 1, 2, 3)])
    result = audit(stream).result
    assert (result.from_scheme, result.entries["sound"]) == (EVENTS + BIGRAM, 2)


def test_a_logged_block_does_not_stand_for_one_with_another_next_token(tmp_path):
    logged = request(ALICE, 1, 2)
    served = [logged, logged | {"tokens": [*request({}, 1)["tokens"], 9]}]
    stream = write_sglang(tmp_path / "events", EVENTS + BIGRAM, served)
    store = write_sglang_store(tmp_path / "store", PAGES + BIGRAM, served)
    assert audit(store, [logged], events=stream).result.entries["sound"] == 2


def test_two_blocks_with_one_event_hash_may_have_two_files(tmp_path):
    served = [request({}, 1, 2), request(EXTRA, 1, 2)]
    stream = write_sglang(tmp_path / "events", EVENTS, served)
    store = write_sglang_store(tmp_path / "store", PAGES, served)
    result = audit(store, served, events=stream, from_scheme=PAGES).result
    assert (result.verdict, result.actions["keep"]) == ("clean", 4)
    assert audit(stream, served).result.entries["shared"] == 2


def test_one_file_of_two_blocks_is_shared_even_if_the_log_lacks_one_block(tmp_path):
    served = [request({}, 1, 2), request(EXTRA, 1, 2)]
    stream = write_sglang(tmp_path / "events", "sglang-0.5.18-events", served, arrays=True)
    store = write_sglang_store(tmp_path / "store", OLD_PAGES, served)
    assert audit(store, served[:1], events=stream).result.entries["shared"] == 2


def test_a_guessed_scope_does_not_make_the_store_look_older(tmp_path):
    served = [request(EXTRA, 1), request({}, 2)]
    stream = write_sglang(tmp_path / "events", EVENTS, served)
    store = write_sglang_store(tmp_path / "store", PAGES, served)
    result = audit(store, served[:1], events=stream).result
    assert (result.from_scheme, result.findings) == (PAGES, ())


def test_a_store_is_not_clean_if_its_events_are_of_a_release_that_shares_it(tmp_path):
    served = [request(ALICE, 1, 2), request({}, 1, 2)]
    stream = write_sglang(tmp_path / "events", "sglang-0.5.18-events", served, arrays=True)
    store = write_sglang_store(tmp_path / "store", OLD_PAGES, served)
    result = audit(store, served, events=stream).result
    assert result.verdict == "inconclusive"
    assert f"--from {OLD_PAGES}" in result.doubts[0]


def test_guessed_adapters_are_not_one_adapter_loaded_twice(tmp_path):
    log = [request({"lora_id": 7}, 1, 2), request({"lora_id": 8}, 1, 2)]
    unlogged = [request({"lora_id": 7}, 3), request({"lora_id": 8}, 3)]
    stream = write_trtllm(tmp_path / "events", "trtllm-v2-scope", log + unlogged)
    result = audit(stream, log).result
    assert (result.findings, result.coverage) == ((), 1)


def test_a_note_says_that_events_do_not_show_hits_if_keys_can_collide(tmp_path):
    served = [request(SQL_ADAPTER, 1, 2)]
    stream = write_vllm(tmp_path / "events", "vllm-0.29", served)
    assert any("hits" in note for note in audit(stream).result.notes)
    assert not any("hits" in note for note in audit(stream, served).result.notes)


def test_a_restart_across_an_upgrade_keeps_what_the_old_release_shared(tmp_path):
    old = [request(SQL_ADAPTER, 1, 2), request({"salt": "sql"}, 1, 3)]
    store = write_store(write_store(tmp_path / "store", "vllm-0.29", old), "vllm-0.31", old)
    streams = [write_vllm(tmp_path / name, name, old) for name in ("vllm-0.29", "vllm-0.31")]
    scanned = audit(store, events=streams, adapter_paths={"sql": SQL_ADAPTER["lora_path"]})
    assert scanned.of("status", keys("vllm-0.29", old[1])) == ["shared", "tainted"]
    assert scanned.of("action", keys("vllm-0.31", old[1])) == ["keep", "keep"]
