"""Which scheme and block size wrote a cache, and what happens when that is in doubt."""

import pytest

from kvaudit import NotEnoughEvidence
from tests.audit.caches import (
    BLOCK,
    SQL_ADAPTER,
    SQL_SALT,
    audit,
    index_lines,
    keys,
    migrate,
    request,
    write_index,
    write_store,
)

OLD, NEW = "vllm-0.29", "vllm-0.31"
LORA, TASKID, SCOPE = "trtllm-v2-lora", "trtllm-v2-taskid", "trtllm-v2-scope"
BASE = request({}, 1, 2, 3)
TENANT = request({"salt": "tenant"}, 1, 2, 3)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.mark.parametrize(
    ("scheme", "block_size"),
    [
        (OLD, 1),
        (NEW, 1024),
        ("vllm-0.29:algo=sha256_cbor", 16),
        ("vllm-0.31:algo=xxhash,seed=0", 16),
        ("vllm-0.10.2:seed=0", 64),
    ],
)
def test_generation_algorithm_seed_and_block_size_are_found(cache, scheme, block_size):
    log = [{"tokens": list(range(2 * block_size)), **SQL_ADAPTER}]
    result = audit(write_store(cache, scheme, log, block_size=block_size), log).result
    assert (result.from_scheme, result.block_size) == (scheme, block_size)
    assert result.entries["sound"] == 2


def test_of_equal_fits_the_newest_is_taken(cache):
    result = audit(write_store(cache, OLD, [BASE]), [BASE]).result
    assert (result.from_scheme, result.verdict) == (NEW, "clean")


def test_one_old_entry_late_in_a_long_log_shows_the_older_generation(cache):
    log = [request({}, number) for number in range(400)]
    write_store(write_store(cache, NEW, log), OLD, [TENANT])
    assert audit(cache, [*log, TENANT]).result.from_scheme == OLD


def test_the_scheme_is_found_when_only_the_end_of_a_long_log_is_still_stored(cache):
    log = [request({"salt": "tenant"}, number) for number in range(3000)]
    result = audit(write_store(cache, OLD, log[-30:]), log).result
    assert (result.from_scheme, result.entries["sound"]) == (OLD, 30)


def test_an_older_generation_that_would_change_a_status_makes_migrate_ask(cache):
    # Up to 0.18 a media id is spelled like a salt. The salt's keys are the same up to 0.30.
    older, fitting = "vllm-0.11.1:seed=0", "vllm-0.29:seed=0"
    log = [TENANT, BASE | {"mm": [{"id": "tenant", "offset": 0, "length": 2}]}]
    result = audit(write_store(cache, older, log), log).result
    assert result.from_scheme == fitting
    assert any("--from" in doubt for doubt in result.doubts)
    with pytest.raises(NotEnoughEvidence, match="--from"):
        migrate(cache, log, NEW, trust_log=True)
    found = migrate(cache, log, NEW, trust_log=True, from_scheme=older)
    assert found.result.actions["invalidate"] == 3


def test_a_from_that_is_newer_than_the_entries_show_is_refused(cache):
    write_store(cache, OLD, [BASE, TENANT])
    options = {"from_scheme": NEW, "min_coverage": 0}
    assert audit(cache, [BASE, TENANT], **options).result.exit_code() == 3
    with pytest.raises(NotEnoughEvidence, match=f"--from {OLD}"):
        migrate(cache, [BASE, TENANT], NEW, trust_log=True, **options)


@pytest.mark.parametrize("stated", [TASKID, SCOPE, "untagged", NEW])
def test_a_from_that_cannot_have_led_to_the_manifests_scheme_is_refused(cache, stated):
    write_index(cache, LORA, index_lines(LORA, [BASE]))
    assert audit(cache, from_scheme=stated).result.exit_code() == 3
    with pytest.raises(NotEnoughEvidence, match=f"--from {LORA}"):
        migrate(cache, [BASE], SCOPE, from_scheme=stated, trust_log=True)


def test_a_manifest_that_is_newer_than_its_lines_show_is_refused(cache):
    log = [BASE, request({"salt": "tenant"}, 7)]
    write_index(cache, TASKID, index_lines(LORA, log))
    with pytest.raises(NotEnoughEvidence, match=f"--from {LORA}"):
        migrate(cache, log, SCOPE, trust_log=True)
    found = migrate(cache, log, SCOPE, trust_log=True, from_scheme=LORA)
    assert found.result.entries["tainted"] == 4


def test_from_takes_the_options_that_the_manifest_records(cache):
    scheme = f"{SCOPE}:salt_id=blake3"
    write_index(cache, scheme, index_lines(scheme, [TENANT]))
    assert audit(cache, from_scheme=TASKID).result.entries["sound"] == 3


@pytest.mark.parametrize(
    ("scheme", "log", "options", "advice"),
    [
        (OLD, None, {}, "--requests"),
        (OLD, [], {}, "--requests"),
        ("vllm-0.29:seed=1234", [TENANT], {}, "seed="),
        (OLD, [TENANT], {"block_size": 2}, f"--block-size {BLOCK}"),
        (OLD, [TENANT], {"from_scheme": "vllm-0.19"}, "seed="),
    ],
)
def test_when_nothing_fits_it_says_which_option_to_pass(cache, scheme, log, options, advice):
    result = audit(write_store(cache, scheme, [TENANT]), log, **options).result
    assert (result.verdict, result.exit_code()) == ("inconclusive", 3)
    with pytest.raises(NotEnoughEvidence, match=advice):
        migrate(cache, log, NEW, trust_log=True, min_coverage=0, **options)


def test_an_empty_cache_is_never_clean(cache):
    assert audit(write_index(cache, SCOPE, []), [BASE]).result.verdict == "inconclusive"


def test_findings_outrank_low_coverage(cache):
    log = [request(SQL_ADAPTER, 1), request(SQL_SALT, 1)]
    result = audit(write_store(cache, OLD, [*log, BASE]), log).result
    assert result.doubts
    assert result.exit_code() == 1


@pytest.mark.parametrize(
    ("scheme", "new"), [(LORA, f"{SCOPE}-u32"), ("untagged", SCOPE), (OLD, NEW)]
)
def test_to_defaults_to_the_engines_newest_scheme(cache, scheme, new):
    assert audit(write_index(cache, scheme, index_lines(scheme, [BASE]))).result.to_scheme == new


def test_to_inherits_the_options_that_were_detected(cache):
    found = audit(write_store(cache, "vllm-0.29:seed=0", [TENANT]), [TENANT], to_scheme=NEW)
    assert {line["new_key"] for line in found.entries} == set(keys("vllm-0.31:seed=0", TENANT))
