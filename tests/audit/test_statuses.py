"""Statuses, migration and `--trust-log`. Each test covers one way to carry a poisoned page."""

from pathlib import Path

import pytest

from kvaudit import NotEnoughEvidence
from tests.audit.caches import (
    SQL_ADAPTER,
    SQL_SALT,
    audit,
    flipped,
    index_lines,
    keys,
    migrate,
    request,
    stored_pages,
    write_index,
    write_page,
    write_store,
)

OLD, NEW = "vllm-0.29", "vllm-0.31"
LORA, TASKID, SCOPE = "trtllm-v2-lora", "trtllm-v2-taskid", "trtllm-v2-scope"

BASE = request({}, 1, 2, 3)
TENANT = request({"salt": "tenant"}, 1, 2, 3)
ADAPTER = request(SQL_ADAPTER, 1, 2, 3)
SALTED = request(SQL_SALT, 1, 2, 3)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def snapshot(tmp_path):
    return tmp_path / "snapshot"


def statuses(found, scheme, record):
    return found.of("status", keys(scheme, record))


# Claims


def test_a_block_claims_its_key_under_every_generation_from_old_to_new(store):
    oldest, between = "vllm-0.10.2:seed=0", "vllm-0.19:seed=0"
    write_store(store, oldest, [ADAPTER])
    write_store(store, between, [ADAPTER, SALTED])
    found = audit(store, [ADAPTER, SALTED], from_scheme=oldest, to_scheme=NEW)
    assert statuses(found, oldest, ADAPTER) == ["sound"] * 3
    assert statuses(found, between, ADAPTER) == ["shared", "tainted", "tainted"]


def test_an_index_line_claims_its_whole_chain_for_its_own_namespace(snapshot):
    lines = index_lines(OLD, [request(SQL_ADAPTER, 1), SALTED])
    assert lines[0]["scope"] == SQL_ADAPTER
    found = audit(write_index(snapshot, OLD, lines))
    assert statuses(found, OLD, SALTED) == ["shared", "tainted", "tainted"]


def test_an_adapter_whose_name_is_not_logged_may_be_any_salt(store):
    oldest, between = "vllm-0.10.2:seed=0", "vllm-0.19:seed=0"
    nameless = request({"lora_id": 1}, 1)
    write_store(store, oldest, [nameless])
    write_store(store, between, [request(SQL_ADAPTER, 1), SALTED])
    with pytest.raises(NotEnoughEvidence, match="lora_name"):
        migrate(store, [nameless, SALTED], NEW, from_scheme=oldest, trust_log=True)


# Statuses


@pytest.mark.parametrize("size", [0, 10])
def test_a_short_page_is_damaged_and_taints_what_rests_on_it(store, size):
    write_page(write_store(store, NEW, [BASE]), keys(NEW, BASE)[1], size=size)
    assert statuses(audit(store, [BASE]), NEW, BASE) == ["sound", "damaged", "tainted"]


def test_entries_with_one_key_get_one_status(store):
    write_page(write_store(store, NEW, [BASE], ranks=2), keys(NEW, BASE)[2], rank=1, size=10)
    found = audit(store, [BASE])
    assert found.result.entries["damaged"] == 2
    assert found.of("action", keys(NEW, BASE)) == ["keep", "keep", "invalidate"]


@pytest.mark.parametrize("foreign", [False, True])
@pytest.mark.parametrize("digit", [0, 20, 40, 63])
def test_a_key_that_its_record_does_not_hash_to_is_damaged(snapshot, digit, foreign):
    lines = index_lines(SCOPE, [BASE], foreign=foreign)
    lines[2]["key"] = flipped(lines[2]["key"], digit)
    found = audit(write_index(snapshot, SCOPE, lines))
    assert [line["status"] for line in found.entries] == ["sound", "sound", "damaged"]
    assert found.result.verdict == "findings"


@pytest.mark.parametrize("size", [1, 8, 20])
def test_a_key_of_the_wrong_length_is_damaged(snapshot, size):
    (line,) = index_lines(SCOPE, [request({}, 1)])
    found = audit(write_index(snapshot, SCOPE, [line | {"key": line["key"][: 2 * size]}]))
    assert found.result.entries["damaged"] == 1


def test_lines_that_cut_the_right_tokens_in_the_wrong_place_are_not_sound(snapshot):
    lines = index_lines(SCOPE, [{"tokens": list(range(7))}], foreign=True)
    lines[0]["tokens"], lines[1]["tokens"] = [0, 1, 2], [3, 4, 5, 6]
    found = audit(write_index(snapshot, SCOPE, lines))
    assert found.result.entries["damaged"]
    assert not found.result.entries["sound"]


@pytest.mark.parametrize("digit", [5, 20, 40, 63])
def test_a_key_that_no_block_claims_is_unknown_and_never_carried(store, digit):
    stray = flipped(keys(NEW, BASE)[2], digit)
    write_page(write_store(store, NEW, [BASE]), stray)
    found = migrate(store, [BASE], NEW, min_coverage=0.5)
    assert found.of("status", [stray]) == ["unknown"]
    assert stored_pages(Path(found.result.written)).keys() == set(keys(NEW, BASE))


@pytest.mark.parametrize("foreign", [False, True])
def test_a_chain_that_cannot_be_followed_to_the_start_is_unknown(snapshot, foreign):
    lines = index_lines(SCOPE, [BASE], foreign=foreign)[1:]
    found = audit(write_index(snapshot, SCOPE, lines), [BASE])
    assert [line["status"] for line in found.entries] == ["unknown", "unknown"]
    assert found.result.verdict == "inconclusive"


def test_two_paths_under_one_name_are_two_blocks(store):
    retrained = ADAPTER | {"lora_path": "/adapters/sql-v2"}
    found = audit(write_store(store, OLD, [ADAPTER]), [ADAPTER, retrained])
    assert statuses(found, OLD, ADAPTER) == ["shared"] * 3


def test_one_adapter_loaded_under_two_ids_is_one_block(store):
    found = audit(write_store(store, OLD, [ADAPTER]), [ADAPTER, ADAPTER | {"lora_id": 2}])
    assert statuses(found, OLD, ADAPTER) == ["sound"] * 3


def test_other_media_under_one_key_are_two_blocks(store):
    scheme = "vllm-0.11.1:seed=0"
    log = [BASE | {"mm": [{"id": "cat", "offset": at, "length": 2}]} for at in (4, 5)]
    found = audit(write_store(store, scheme, log), log, from_scheme=scheme)
    assert statuses(found, scheme, log[0]) == ["sound", "shared", "shared"]


def test_a_shared_ancestor_taints_even_when_it_is_not_stored(store):
    first, *rest = keys(OLD, SALTED)
    found = audit(write_store(store, OLD, [SALTED], evicted={first}), [SALTED, ADAPTER])
    assert found.of("status", rest) == ["tainted", "tainted"]


def test_only_an_ancestor_under_the_entrys_own_scheme_taints(store):
    log = [ADAPTER, SALTED]
    found = audit(write_store(write_store(store, OLD, log), NEW, log), log)
    assert statuses(found, OLD, SALTED) == ["shared", "tainted", "tainted"]
    assert statuses(found, NEW, SALTED) == ["sound"] * 3


def test_an_entry_gets_the_first_status_that_fits(store, snapshot):
    write_page(write_store(store, OLD, [SALTED]), keys(OLD, SALTED)[0], size=0)
    found = audit(store, [ADAPTER, SALTED])
    assert statuses(found, OLD, SALTED) == ["damaged", "tainted", "tainted"]

    orphans = index_lines(LORA, [BASE])[1:]
    orphans[1]["tokens"] = [9] * 4
    found = audit(write_index(snapshot, LORA, orphans), [BASE, TENANT])
    assert [line["status"] for line in found.entries] == ["unknown", "damaged"]


# Writers


@pytest.mark.parametrize("log", [[ADAPTER, SALTED], [SALTED, ADAPTER]])
def test_arrival_order_does_not_prove_who_wrote_a_page(store, log):
    assert audit(write_store(store, OLD, log), log).result.entries["sound"] == 0


def test_where_writers_are_recorded_the_first_writers_chain_stays_sound(snapshot):
    first, second = request({"salt": 1}, 1, 2), request({"salt": 2}, 1, 2, 3, 4)
    back = request({"salt": 1}, 1, 2, 3, 4, 5)
    log = [first, second, back]
    found = audit(write_index(snapshot, LORA, index_lines(LORA, log, foreign=True)), log)
    assert statuses(found, LORA, back) == ["sound", "sound", "tainted", "tainted", "tainted"]


@pytest.mark.parametrize(
    ("change", "status"), [({"foreign": True}, "tainted"), ({"tokens": [9] * 4}, "damaged")]
)
def test_a_foreign_or_damaged_line_taints_the_lines_below(snapshot, change, status):
    lines = index_lines(SCOPE, [BASE], foreign=True)
    lines[1] |= change
    found = audit(write_index(snapshot, SCOPE, lines))
    assert statuses(found, SCOPE, BASE) == ["sound", status, "tainted"]


@pytest.mark.parametrize(
    ("scheme", "scopes", "foreign", "status"),
    [
        (LORA, ({"salt": 1}, {"salt": 2}), False, "tainted"),
        ("untagged", ({"lora_id": 7}, {"salt": 7}), False, "tainted"),
        (LORA, ({"salt": 1}, {"salt": 2}), True, "sound"),
        (OLD, (SQL_ADAPTER, SQL_SALT), False, "sound"),
    ],
)
def test_a_shared_root_taints_under_partial_reuse(snapshot, scheme, scopes, foreign, status):
    log = [{"tokens": [1, 2, 3, last], **scope} for last, scope in enumerate(scopes)]
    found = audit(write_index(snapshot, scheme, index_lines(scheme, log, foreign=foreign)))
    assert [line["status"] for line in found.entries] == [status, status]


# Migration


def test_only_sound_entries_are_carried_each_to_its_blocks_new_key(store):
    log = [BASE, TENANT, ADAPTER, SALTED]
    found = migrate(write_store(store, OLD, log), log, NEW, trust_log=True)
    assert found.result.actions == {"keep": 3, "rekey": 3, "invalidate": 5}
    assert stored_pages(Path(found.result.written)) == {
        new: old
        for record in (BASE, TENANT)
        for old, new in zip(keys(OLD, record), keys(NEW, record), strict=True)
    }


def test_an_unchanged_key_is_dropped_if_it_is_poisoned(snapshot):
    assert keys(LORA, BASE) == keys(TASKID, BASE)
    write_index(snapshot, LORA, index_lines(LORA, [BASE]))
    found = migrate(snapshot, [BASE, TENANT], TASKID, trust_log=True)
    assert found.of("action", keys(LORA, BASE)) == ["invalidate"] * 3


def test_the_new_key_is_the_writers_as_it_spelled_it(snapshot):
    writer, reader = request({"salt": 11, "lora_id": 7}, 1), request({"lora_id": 7, "salt": 11}, 1)
    write_index(snapshot, SCOPE, index_lines(SCOPE, [writer], foreign=True))
    found = migrate(snapshot, [reader, writer], "untagged")
    assert found.of("new_key", keys(SCOPE, writer)) == keys("untagged", writer)


def test_a_sound_entry_whose_new_key_two_blocks_claim_is_dropped(store):
    write_store(store, NEW, [ADAPTER])
    found = migrate(store, [ADAPTER, SALTED], OLD, from_scheme=NEW, trust_log=True)
    assert found.of("status", keys(NEW, ADAPTER)[:1]) == ["sound"]
    assert found.of("action", keys(NEW, ADAPTER)[:1]) == ["invalidate"]


def test_where_writers_are_recorded_only_the_new_scheme_can_share_a_new_key(snapshot):
    write_index(snapshot, LORA, index_lines(LORA, [BASE], foreign=True))
    for new, action in ((TASKID, "keep"), (LORA, "invalidate")):
        found = migrate(snapshot, [BASE, TENANT], new, dry_run=True)
        assert found.of("action", keys(LORA, BASE)) == [action] * 3


def test_of_several_entries_that_get_one_name_one_is_carried(store):
    write_store(write_store(store, OLD, [TENANT], ranks=2), NEW, [TENANT], ranks=2)
    found = migrate(store, [TENANT], NEW, trust_log=True)
    assert found.result.actions == {"keep": 6, "rekey": 0, "invalidate": 6}


def test_under_an_unchained_old_scheme_nothing_is_carried(snapshot):
    scheme = "trtllm-connector-pyhash"
    write_index(snapshot, scheme, index_lines(scheme, [BASE], foreign=True))
    found = migrate(snapshot, [BASE], SCOPE, dry_run=True)
    assert found.result.actions == {"keep": 0, "rekey": 0, "invalidate": 3}


# Trust


def test_a_log_without_the_writer_of_a_shared_page_still_explains_every_entry(store):
    write_store(store, OLD, [request(SQL_ADAPTER, 1), SALTED])
    found = audit(store, [SALTED])
    assert found.result.entries["sound"] == found.result.entries["total"] == 3
    with pytest.raises(NotEnoughEvidence, match="--trust-log"):
        migrate(store, [SALTED], NEW)
    assert list(store.parent.iterdir()) == [store]


def test_no_trust_is_needed_where_no_generation_merges_or_writers_are_recorded(tmp_path):
    for scheme, foreign in ((TASKID, False), (LORA, True)):
        lines = index_lines(scheme, [TENANT], foreign=foreign)
        source = write_index(tmp_path / scheme, scheme, lines)
        found = migrate(source, None, SCOPE, out=tmp_path / f"from-{scheme}")
        assert found.result.actions["rekey"] == 3


def test_a_new_scheme_that_merges_needs_trust_too(store):
    with pytest.raises(NotEnoughEvidence, match="--trust-log"):
        migrate(write_store(store, NEW, [TENANT]), [TENANT], OLD, from_scheme=NEW)


@pytest.mark.parametrize("log", [None, []])
def test_an_index_alone_is_never_a_complete_log(snapshot, log):
    write_index(snapshot, LORA, index_lines(LORA, [TENANT]))
    with pytest.raises(NotEnoughEvidence, match="--requests"):
        migrate(snapshot, log, SCOPE, trust_log=True)


def test_trust_does_not_make_up_for_low_coverage(store):
    with pytest.raises(NotEnoughEvidence, match="--min-coverage"):
        migrate(write_store(store, OLD, [BASE, TENANT]), [BASE], NEW, trust_log=True)


def test_a_dry_run_gives_its_plan_without_trust_or_coverage(store):
    found = migrate(write_store(store, OLD, [ADAPTER, TENANT]), [TENANT], NEW, dry_run=True)
    assert found.result.actions == {"keep": 0, "rekey": 3, "invalidate": 3}
    assert "--min-coverage" in found.result.obstacles[0]
    assert list(store.parent.iterdir()) == [store]
