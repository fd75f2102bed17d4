"""`migrate --model` carries only the pages that pass."""

import shlex

import pytest

from tests.recompute.caches import (
    OTHER_TOKENS,
    TOKENS,
    audit,
    chain,
    sglang_files,
    snapshot,
    write_model,
)
from tests.stores.support import names_in, write_store

UPGRADE = "--to", "vllm-0.31"


@pytest.fixture
def cache(tmp_path, engine):
    """Four right pages, and an adapter's four, of which the third is another adapter's."""
    tokens, scope, pages = chain(engine, OTHER_TOKENS, "a")
    pages[2] = chain(engine, OTHER_TOKENS, "b")[2][2]
    chains = chain(engine, TOKENS), (tokens, scope, pages)
    return snapshot(tmp_path / "cache", *chains, scheme="vllm-0.29", foreign=False)


def test_a_wrong_page_and_its_child_stay_behind(kvaudit, tmp_path, cache, with_model):
    out = tmp_path / "out"
    run, lines = audit(
        kvaudit, tmp_path, cache, *UPGRADE, *with_model, "--out", out, command="migrate"
    )
    assert run.code == 0
    assert [line["action"] for line in lines] == ["keep"] * 4 + ["rekey"] * 2 + ["invalidate"] * 2
    run, _ = audit(kvaudit, tmp_path, out, *with_model)
    assert (run.code, run.json["recomputed"]["right"]) == (0, 6)


def test_the_command_that_verify_suggests_keeps_the_model(
    kvaudit, tmp_path, cache, with_model, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    _, *command = shlex.split(kvaudit("verify", cache, *with_model).out.splitlines()[-1])
    assert "6 of 8 entries carried to the folder migrated" in kvaudit(*command).words


def test_unchecked_pages_are_never_carried(kvaudit, tmp_path, cache, model):
    arguments = cache, *UPGRADE, "--model", model, "--out", tmp_path / "out"
    refused = kvaudit("migrate", *arguments)
    assert (refused.code, (tmp_path / "out").exists()) == (3, False)
    assert "Lower it to migrate without the others" in refused.words

    run, lines = audit(kvaudit, tmp_path, *arguments, "--min-coverage", 0.5, command="migrate")
    assert [line["action"] for line in lines] == ["keep"] * 4 + ["invalidate"] * 4
    assert (
        "Sound entries that a migration drops because the model has not checked them: 4."
        in run.json["notes"]
    )


def test_there_is_no_sampled_migration(kvaudit, cache, with_model):
    run = kvaudit("migrate", cache, *UPGRADE, *with_model, "--sample", 1, "--dry-run")
    assert (run.code, "--sample" in run.err) == (2, True)


@pytest.mark.parametrize("changes", [{"seed": 1}, {"rope_theta": 100.0}], ids=["other", "near"])
def test_the_wrong_model_does_not_empty_a_cache(kvaudit, tmp_path, cache, changes):
    before, other = names_in(cache), write_model(tmp_path / "other", **changes)
    run = kvaudit("migrate", cache, *UPGRADE, "--model", other, "--in-place", "--min-coverage", 0)
    assert (run.code, names_in(cache)) == (3, before)


def test_one_rank_s_wrong_page_takes_the_other_s_with_it(kvaudit, tmp_path, engine, with_model):
    files = dict(sglang_files(TOKENS, engine.kv(TOKENS), ranks=2))
    *kept, _, last = files
    files[last] = bytes(len(files[last]))
    store, log = write_store(tmp_path, files, [{"tokens": TOKENS}])
    options = "--to", "sglang-0.5.20", "--trust-log", "--out", tmp_path / "out"
    assert kvaudit("migrate", store, *log, *options, *with_model).code == 0
    assert names_in(tmp_path / "out") == set(kept)


def test_a_finished_run_is_not_taken_for_one_with_a_model(kvaudit, cache, with_model):
    arguments = "migrate", cache, *UPGRADE, "--in-place", "--format", "json"
    assert kvaudit(*arguments).json["actions"]["invalidate"] == 0
    checked = kvaudit(*arguments, *with_model).json
    assert checked["actions"]["invalidate"] == 2
    again = kvaudit(*arguments, *with_model).json
    assert (again["recomputed"], "already did this" in again["notes"][-1]) == (
        checked["recomputed"],
        True,
    )
