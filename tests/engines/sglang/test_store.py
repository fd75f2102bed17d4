"""SGLang's HiCache files: ranks, side pools, early releases, and upgrades that change pages."""

import pytest

from tests.captures import MIGRATIONS, store_and_log
from tests.stores.support import archive, cut, having, names_in, plan, vectors, write_store

CAPTURE = "sglang-0.5.19-file"
OLD, NEW = (
    next(v for v in vectors("sglang") if v["scheme"] == name and v["request"].get("salt") == "sql")
    for name in ("sglang-0.4.10", "sglang-0.5.20")
)
TAILS = {
    "_org-My_Model.v2_0_2": 64,
    "_org-My_Model.v2_1_2": 64,
    "_org-My_Model.v2_0_2_2_1_cp0_2": 48,
    ".mamba_org-My_Model.v2_0_2": 200,
    ".deepseek_v4_c4_indexer_org-My_Model.v2": 16,
    "_org-My_Model.v2": 0,
}


def pages(case, tails):
    return {f"{key}{tail}.bin": data for key in case["keys"] for tail, data in tails.items()}


def store_of(tmp_path, sizes, case=OLD):
    files = pages(case, {tail: bytes(size) for tail, size in sizes.items()})
    store, evidence = write_store(tmp_path, files, [case["request"]])
    return store, *evidence


def test_every_rank_and_side_pool_is_renamed(kvaudit, tmp_path):
    options = "--to", "sglang@0.5.23", "--trust-log", "--out", tmp_path / "new"
    assert kvaudit("migrate", *store_of(tmp_path, TAILS), *options).code == 0
    assert names_in(tmp_path / "new") == pages(NEW, TAILS).keys()


@pytest.mark.parametrize("length", [0, 100])
def test_one_cut_file_takes_its_key_and_descendants_with_it(kvaudit, tmp_path, length):
    store, *evidence = store_of(tmp_path, TAILS)
    first, second = OLD["keys"]
    cut(store / f"{first}.mamba_org-My_Model.v2_0_2.bin", length)
    _, lines = plan(kvaudit, tmp_path, store, *evidence)
    assert {(line["key"], line["status"]) for line in lines.values()} == {
        (first, "damaged"),
        (second, "tainted"),
    }


def test_empty_files_are_damaged_where_no_side_pool_holds_the_page(kvaudit, tmp_path):
    run, _ = plan(kvaudit, tmp_path, *store_of(tmp_path, {"_m_0_1": 0}))
    assert run.json["entries"]["damaged"] == 2


def test_unified_names_hold_the_same_keys(kvaudit, tmp_path):
    tails = {
        "_ukv1-0123456789abcdef_L0-4_H0": 64,
        "_ukv1-0123456789abcdef_L4-6_H0": 32,
        "_udsv4v1-0123456789abcdef_marker": 0,
    }
    run = kvaudit("scan", *store_of(tmp_path, tails, NEW), "--to", "sglang@1.0.1", "--format=json")
    assert (run.code, run.json["from"], run.json["actions"]["keep"]) == (0, "sglang-1.0.1", 6)
    assert "dtype" not in run.out


def test_temporary_files_are_counted_and_are_not_entries(kvaudit, tmp_path):
    store, *evidence = store_of(tmp_path, {"_m_0_1": 8}, NEW)
    (store / f"{NEW['keys'][0]}_m_0_1.bin.tmp.41.1407.{'a' * 32}").write_bytes(b"x")
    (store / f".{'b' * 32}.tmp").write_bytes(b"x")
    run = kvaudit("scan", store, *evidence)
    assert run.code == 0
    assert "temporary files, which no engine reads: 2." in run.words


def test_torch_archives_vary_in_size_and_show_a_cut(kvaudit, tmp_path):
    first, second = (f"{key}_0_2.bin" for key in OLD["keys"])
    files = {first: archive(100), second: archive(164)}
    store, evidence = write_store(tmp_path, files, [OLD["request"]])
    assert having("sound", plan(kvaudit, tmp_path, store, *evidence)[1]) == {first, second}
    cut(store / second, len(files[first]))
    assert having("damaged", plan(kvaudit, tmp_path, store, *evidence)[1]) == {second}


@pytest.mark.parametrize(
    ("tail", "releases", "cause"),
    [
        ("", ("--to", "sglang-0.5.20"), "hold the model from 0.5.2"),
        ("_0_2", ("--to", "sglang@0.5.2"), "hold the model from 0.5.2"),
        ("_m_0_1", ("--to", "sglang@0.5.1"), "hold the model from 0.5.2"),
        ("", ("--from", "sglang@0.4.10", "--to", "sglang@0.5.1"), "torch archives to raw bytes"),
    ],
)
def test_early_files_that_the_new_release_cannot_use(kvaudit, tmp_path, tail, releases, cause):
    options = *releases, "--same-layout", "--trust-log", "--out", tmp_path / "new"
    run = kvaudit("migrate", *store_of(tmp_path, {tail: 8}), *options)
    assert (run.code, (tmp_path / "new").exists()) == (2, False)
    assert cause in run.words


def test_early_files_among_later_ones_are_left_behind(kvaudit, tmp_path):
    options = "--to", "sglang@0.5.23", "--trust-log", "--out", tmp_path / "new"
    run = kvaudit("migrate", *store_of(tmp_path, {"": 8, "_m_0_1": 8}), *options)
    assert names_in(tmp_path / "new") == pages(NEW, {"_m_0_1": b""}).keys()
    assert "their new name cannot be known: 2." in run.words


@pytest.mark.parametrize(
    ("old", "new", "outcome"),
    [
        ("sglang@0.5.13", "sglang@0.5.14", "crosses"),
        ("sglang@0.5.10", "sglang-0.5.20", "crosses"),
        ("sglang@0.5.17", "sglang@0.5.13", "crosses"),
        (None, "sglang@0.5.23", "may cross"),
        (None, "sglang@0.5.19", "may cross"),
        ("sglang-0.4.10", "sglang-0.5.20", "may cross"),
        ("sglang@0.5.14", "sglang@0.5.23", None),
        ("sglang@0.5.10", "sglang@0.5.13", None),
    ],
)
def test_the_page_layout_change(kvaudit, tmp_path, old, new, outcome):
    command = "migrate", *store_and_log(CAPTURE), *(("--from", old) if old else ()), "--to", new
    run = kvaudit(*command, "--trust-log", "--out", tmp_path / "new")
    assert run.code == (2 if outcome == "crosses" else 0)
    assert (tmp_path / "new").exists() == (run.code == 0)
    assert f"{outcome} SGLang 0.5.14" in run.words if outcome else "page_first" not in run.words

    run = kvaudit(*command, "--trust-log", "--same-layout", "--out", tmp_path / "same")
    assert (run.code, "page_first" in run.words) == (0, False)
    assert len(names_in(tmp_path / "same")) == len(MIGRATIONS[CAPTURE]["result"])
