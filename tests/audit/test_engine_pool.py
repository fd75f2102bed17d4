"""vLLM's own pool passes foreign KV into LMCache's chunks."""

import pytest

import kvaudit
from tests.audit.caches import SQL_ADAPTER, SQL_SALT, audit, write_l2, write_store

CHUNK = 64
BYSTANDER = {"tokens": [7] * 2 * CHUNK, "salt": "other"}


def prompt(scope, common, filler, length=2 * CHUNK):
    return {"tokens": [1] * common + [filler] * (length - common), **scope}


@pytest.fixture
def statuses(tmp_path):
    def scan(*log, **options):
        """The scan, and the statuses of each request's chunks."""
        chains = write_l2(tmp_path / "store", [*log, BYSTANDER], chunk=CHUNK)
        found = audit(tmp_path / "store", [*log, BYSTANDER], **options)
        status = {line["name"]: line["status"] for line in found.entries}
        *theirs, bystander = [{status[path.name] for path in chain} for chain in chains]
        assert bystander == {"sound"}
        return found.result, theirs

    return scan


@pytest.mark.parametrize("engine", [None, "vllm@0.30", "vllm-0.19:algo=xxhash", "vllm@0.10.0"])
def test_a_collision_in_the_pool_taints_both_sides(statuses, engine):
    result, theirs = statuses(prompt(SQL_ADAPTER, 16, 2), prompt(SQL_SALT, 16, 3), engine=engine)
    assert theirs == [{"tainted"}, {"tainted"}]
    (finding,) = (each for each in result.findings if each.scheme == "vllm-0.29")
    assert (finding.rule, finding.entries) == ("namespace-collision", 4)
    assert [place.line for place in finding.locations] == [1, 2]
    assert ("--engine" in " ".join(result.notes)) == (engine is None)


@pytest.mark.parametrize(("engine", "common"), [("vllm@0.31", 16), ("none", 16), (None, 15)])
def test_no_common_block_in_the_pool_taints_nothing(statuses, engine, common):
    log = prompt(SQL_ADAPTER, common, 2), prompt(SQL_SALT, common, 3)
    result, theirs = statuses(*log, engine=engine)
    assert (result.verdict, theirs) == ("clean", [{"sound"}, {"sound"}])


def test_a_request_too_short_for_a_chunk_still_poisons_the_pool(statuses):
    _, theirs = statuses(prompt(SQL_ADAPTER, 16, 2, length=20), prompt(SQL_SALT, 16, 3))
    assert theirs == [set(), {"tainted"}]


@pytest.mark.parametrize(("engine", "later"), [("vllm@0.31", "tainted"), ("none", "sound")])
@pytest.mark.parametrize("adapter", [SQL_ADAPTER, {"lora_name": "sql"}], ids=["path", "no path"])
def test_a_shared_chunk_is_loaded_into_the_pool(statuses, engine, later, adapter):
    log = prompt({}, 16, 2), prompt(adapter, 16, 2), prompt(adapter, 16, 3)
    assert statuses(*log, engine=engine)[1] == [{"shared"}, {"shared"}, {later}]


def test_a_named_release_needs_the_field_that_it_hashed(statuses):
    log = prompt({"lora_name": "a", "salt": "a1"}, 16, 2), prompt({"salt": "b1"}, 16, 3)
    assert "has no lora_id" in statuses(*log, engine="vllm@0.10.2")[0].doubts[0]
    assert statuses(*log, engine="vllm@0.30")[0].verdict == "clean"


def test_removing_an_adapter_takes_what_was_computed_from_its_blocks(statuses, tmp_path):
    log = prompt(SQL_ADAPTER, 16, 2, length=20), prompt(SQL_SALT, 16, 3), prompt(SQL_SALT, 0, 4)
    options = {"command": kvaudit.invalidate, "adapters": "sql", "dry_run": True}
    assert statuses(*log, **options)[0].actions["invalidate"] == 2
    assert statuses(*log, **options, engine="vllm@0.31")[0].actions["invalidate"] == 0


@pytest.mark.parametrize("engine", ["sglang@0.5.23", "vllm", "vllm@x", "vllm-example", ""])
def test_an_engine_that_is_no_vllm_is_refused(statuses, engine):
    with pytest.raises(kvaudit.InputError, match="--engine"):
        statuses(engine=engine)


def test_the_option_says_so_where_it_does_not_apply(tmp_path):
    store = write_store(tmp_path / "store", "vllm-0.31", [BYSTANDER])
    result = audit(store, [BYSTANDER], engine="vllm@0.30").result
    assert (result.verdict, "--engine has no effect" in result.notes[0]) == ("clean", True)
