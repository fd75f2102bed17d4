"""SGLang 1.0.1 puts the KV dtype in every name, so kvaudit has to take names apart."""

import pytest

from kvaudit.engines.sglang.store import SglangLayout
from kvaudit.stores.layout import Rank
from kvaudit.stores.names import KnownLayouts, NameSorter
from tests.captures import CAPTURES, MIGRATIONS, store_and_log
from tests.stores.support import having, names_in, plan, vectors, write_store

OLD, NEW = "sglang-0.5.19-file", "sglang-1.0.1-file"
NAMES = vectors("sglang-1.0.1-names")
CASES = [case for case in vectors("sglang-1.0.1") if case["scheme"].endswith("=bfloat16")]
PLAIN = CASES[0]
BF16 = "sglang@1.0.1:dtype=bfloat16"
LAYOUT = SglangLayout()


def files(tails, case=PLAIN):
    return {f"{key}{tail}.bin": b"12345678" for key in case["keys"] for tail in tails}


def store_of(tmp_path, tails):
    store, evidence = write_store(tmp_path, files(tails), [PLAIN["request"]])
    return store, *evidence


def site_of(*tails):
    sorter = NameSorter(LAYOUT, KnownLayouts([]), None)
    for tail in tails:
        assert sorter.add(f"{'a' * 64}{tail}.bin") is None
    return sorter.entries()


@pytest.fixture
def migrate(kvaudit, tmp_path, no_syncs):
    """Returns the run, and the names in its result."""

    def run(*arguments):
        out = tmp_path / "new"
        return kvaudit("migrate", *arguments, "--trust-log", "--out", out), names_in(out)

    return run


def test_carried_pages_get_the_names_that_the_engine_gave_them(migrate):
    run, names = migrate(*store_and_log(OLD), "--from", "sglang@0.5.19", "--to", BF16)
    assert (run.code, len(names)) == (0, len(MIGRATIONS[OLD]["result"]))
    assert names <= names_in(CAPTURES / NEW / "store")


@pytest.mark.parametrize("case", NAMES, ids=lambda case: case["old_name"][64:])
def test_every_topology(migrate, tmp_path, case):
    old, new = (case[name][64:-4] for name in ("old_name", "new_name"))
    _, names = migrate(*store_of(tmp_path, [old]), "--to", f"sglang@1.0.1:dtype={case['dtype']}")
    assert names == files([new]).keys()

    config = case["config"]
    has_rank = case["pool"] == "mamba" or not config.get("is_mla_model")
    rank = Rank(config.get("tp_rank", 0), config.get("tp_size", 1)) if has_rank else None
    for site in (site_of(old), site_of(new)):
        (form,) = site.forms
        assert LAYOUT.model(form) == case["model"].replace("/", "-")
        assert LAYOUT.rank(site, form) == rank


def test_only_migrate_needs_the_dtype(kvaudit, migrate):
    run, names = migrate(*store_and_log(OLD), "--to", "sglang@1.0.1")
    assert (run.code, names) == (2, set())
    assert ":dtype=bfloat16" in run.err

    scan = kvaudit("scan", *store_and_log(OLD), "--to", "sglang@1.0.1")
    assert scan.code == 1
    assert ":dtype=bfloat16" in scan.words
    assert "kvaudit migrate" not in scan.words


def test_the_dtype_of_other_files_is_not_assumed(migrate, tmp_path):
    store = store_of(tmp_path, ["_m_0_1", "_m-dtype_float16_0_1"])
    assert migrate(*store, "--to", "sglang@1.0.1")[0].code == 2


def test_a_page_that_is_left_behind_needs_no_dtype(migrate, tmp_path):
    store, *evidence = store_of(tmp_path, ["_m-dtype_float16_0_1"])
    (store / f"{'a' * 64}_m_0_1.bin").write_bytes(b"12345678")
    run, names = migrate(store, *evidence, "--to", "sglang@1.0.1", "--min-coverage", 0.5)
    assert (run.code, names) == (0, files(["_m-dtype_float16_0_1"]).keys())


def test_a_name_keeps_its_dtype(migrate, tmp_path):
    with_dtype = ["_m-dtype_bfloat16_0_1", "_m-dtype_float16_0_1", "_ukv1-0123456789abcdef_L0-4"]
    run, names = migrate(*store_of(tmp_path, ["_m_0_1", *with_dtype]), "--to", BF16)
    assert names == files(with_dtype).keys()
    assert "already hold float16 keep it" in run.words


def test_a_name_of_1_0_1_shows_where_a_model_that_ends_in_numbers_ends(migrate, tmp_path):
    tails = ["_llm_1_2", ".indexer_llm_1_2", "_llm_1_2-dtype_bfloat16"]
    _, names = migrate(*store_of(tmp_path, tails), "--to", BF16)
    assert names == files(["_llm_1_2-dtype_bfloat16", ".indexer_llm_1_2-dtype_bfloat16"]).keys()


def test_a_reserved_salt_is_rekeyed(migrate, tmp_path):
    case = next(c for c in CASES if c["request"].get("salt") == "sglang-mm-v1:tenant-a")
    store, evidence = write_store(tmp_path, files(["_m_0_1"]), [case["request"]])
    _, names = migrate(store, *evidence, "--from", "sglang@0.5.19", "--to", BF16)
    assert names == files(["_m-dtype_bfloat16_0_1"], case).keys()


def test_pages_of_a_prompt_with_a_token_from_a_million_up_are_not_carried(migrate, tmp_path):
    request = {"tokens": [*PLAIN["request"]["tokens"], 1_000_000]}
    store, evidence = write_store(tmp_path, files(["_m_0_1"]), [request])
    run, names = migrate(store, *evidence, "--from", "sglang@0.5.23", "--to", BF16)
    assert (run.code, names) == (0, set())
    assert "cannot give them a key: 2" in run.words


def test_such_a_prompt_does_not_stop_a_scan(kvaudit, tmp_path):
    requests = [{"tokens": [*PLAIN["request"]["tokens"], 1_000_000]}, PLAIN["request"]]
    store, evidence = write_store(tmp_path, files(["_m-dtype_bfloat16_0_1"]), requests)
    run, lines = plan(kvaudit, tmp_path, store, *evidence)
    assert (run.code, run.json["actions"]["keep"], len(having("sound", lines))) == (0, 2, 2)


@pytest.mark.parametrize(
    ("tails", "options", "schemes"),
    [
        (["_m_0_1"], (), "0.5.20 0.5.20"),
        (["_m-dtype_float16_0_1"], (), "1.0.1 1.0.1"),
        (["_m-dtype_float16_0_1"], ("--to", "sglang-0.5.20"), "1.0.1 1.0.1"),
        (["_m-dtype_float16_0_1"], ("--from", "sglang-0.5.20"), "0.5.20 1.0.1"),
        (["_m_0_1", "_m-dtype_float16_0_1"], (), "0.5.20 1.0.1"),
        (["_m_0_1", "_m-dtype_float16_0_1"], ("--to", "sglang-0.5.20"), "0.5.20 0.5.20"),
    ],
)
def test_names_decide_between_schemes_with_equal_keys(kvaudit, tmp_path, tails, options, schemes):
    run, _ = plan(kvaudit, tmp_path, *store_of(tmp_path, tails), *options)
    assert [run.json["from"], run.json["to"]] == [f"sglang-{each}" for each in schemes.split()]
    assert run.code == 0


def test_an_older_release_gets_no_name_with_a_dtype(migrate, tmp_path):
    run, _ = migrate(*store_and_log(NEW), "--to", "sglang@0.5.23")
    assert (run.code, "Pass --to sglang@1.0.1" in run.words) == (2, True)

    store = store_of(tmp_path, ["_m_0_1", "_m-dtype_float16_0_1"])
    assert migrate(*store, "--to", "sglang@0.5.23")[1] == files(["_m_0_1"]).keys()


@pytest.mark.parametrize("model", ["org-llm", "org-my_llm.v2", "state_llm", "llm_1_2"])
def test_one_model_has_one_spelling(model):
    pools = "", ".swa", ".draft_swa", ".deepseek_v4_c4_indexer_state", ".a_later_pool"
    formats = "", "-unified-token-major", "-hnd-dtype_float16", f"-declared-{'0' * 24}-dtype_int8"
    tails = [f"{pool}_{model}{each}_1_2_2_0" for pool in pools for each in formats]
    site = site_of(*tails, f"_other_{model}_0_1", f".swa_other_{model}_0_1")
    assert list(map(LAYOUT.model, site.forms)) == [model] * len(tails) + [f"other_{model}"] * 2
    assert [form.name(b"") for form in site.forms[: len(tails)]] == [f"{t}.bin" for t in tails]


@pytest.mark.parametrize("tail", ["", "_0_2", "_ukv1-0123456789abcdef_L0-4_H0"])
def test_some_names_show_no_model(tail):
    assert LAYOUT.model(site_of(tail).forms[0]) is None


def test_a_temporary_name_shows_its_page_up_to_0_5_19():
    name = f"{'a' * 64}_m_0_1.bin"
    assert LAYOUT.unfinished(f"{name}.tmp.41.1407.{'b' * 32}") == name
    assert LAYOUT.unfinished(f".{'b' * 32}.tmp") is None
    assert LAYOUT.unfinished(name) is None
