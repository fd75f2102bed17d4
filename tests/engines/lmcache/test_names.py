"""LMCache's names in every release, and the way from each to the next."""

import struct

import pytest

from kvaudit.engines.catalog import get_scheme, layouts
from kvaudit.stores.names import KnownLayouts
from tests.captures import store_and_log
from tests.stores.support import copy_of, having, names_in, plan, vectors, write_store

VECTORS = [case for case in vectors("lmcache") if case.get("first_name")]
PROMPT = {"tokens": VECTORS[0]["request"]["tokens"]}
"""One whole block of it has the hashes below, as in the vectors."""
BLOCK = {"tokens": PROMPT["tokens"][:4]}
HASH_0_3_4, HASH_0_4_6 = "59a39455cd632e32", "510c3a21bcca16d8"
DECIMAL = int(HASH_0_3_4, 16)
L2_HASH = next(case for case in VECTORS if case["scheme"] == "lmcache-mp-0.4.2")["keys"][0]


def chunk(dtype=3):
    return struct.pack("<7i", 64, 1, dtype, 2, 1, 4, 4) + bytes(64)


def file_names(case):
    name = case["first_name"]
    if name.endswith(".data"):
        return [name]
    slash = "-" if name.startswith("vllm@") else "-SEP-"
    return [name.replace("/", slash) + ".data", name.replace("/", "-") + ".pt"]


def migrated(kvaudit, tmp_path, files, *options, requests=(BLOCK,)):
    store, evidence = write_store(tmp_path, files, requests)
    run = kvaudit("migrate", store, *evidence, *options, "--trust-log", "--out", tmp_path / "new")
    return run, names_in(tmp_path / "new")


@pytest.mark.parametrize("case", VECTORS, ids=lambda case: case["scheme"])
def test_the_engine_s_name_is_read_and_written_back(case):
    scheme, key = get_scheme(case["scheme"]), bytes.fromhex(case["keys"][0])
    for name in file_names(case):
        form, parsed = KnownLayouts(layouts()).best_fit([name]).parse(name)
        assert (parsed, form.suffix, form.name(key)) == (key, case["suffix"], name)
        assert form.allows(scheme)
        assert form.under(scheme, case["suffix"]).name(key) == name


def test_each_name_leads_to_that_of_every_other_generation_that_needs_no_more():
    for new in VECTORS:
        for old in VECTORS:
            same_engine = ("-mp-" in old["scheme"]) == ("-mp-" in new["scheme"])
            same_parts = old["first_name"][:5] == new["first_name"][:5]
            if old["request"] == new["request"] and same_engine and same_parts:
                for name, expected in zip(file_names(old), file_names(new), strict=True):
                    form, _ = KnownLayouts(layouts()).best_fit([name]).parse(name)
                    form = form.under(get_scheme(new["scheme"]), new["suffix"])
                    assert form.name(bytes.fromhex(new["keys"][0])) == expected


@pytest.mark.parametrize(
    ("old", "to", "new"),
    [
        (f"vllm@a-m@1@0@{DECIMAL}", "lmcache@0.3.9", f"vllm@a-m@1@0@{HASH_0_3_4}"),
        (f"vllm@a-m@1@0@{HASH_0_3_4}", "lmcache@0.3.5", f"vllm@a-m@1@0@{DECIMAL}"),
        (f"vllm@a-m@1@0@{DECIMAL}", "lmcache-0.3.4", f"vllm@a-m@1@0@{DECIMAL}"),
        (f"vllm@m@1@0@{HASH_0_3_4}", "lmcache@0.3.10", f"vllm@m@1@0@{HASH_0_3_4}@bfloat16"),
        (f"vllm@m@1@0@{DECIMAL}@7", "lmcache@0.5.6", f"m@1@0@{HASH_0_4_6}@bfloat16@7"),
        (f"sgl@a-SEP-m@2@1@{HASH_0_3_4}@half", "lmcache@0.3.13", f"a-SEP-m@2@1@{HASH_0_3_4}@half"),
        (f"m@v2@1@0@{HASH_0_3_4}@half@31", "lmcache@0.5.6", f"m@v2@1@0@{HASH_0_4_6}@half@31"),
        (f"m@0x01000100@{L2_HASH}", "lmcache-mp@0.5.6", f"m@0x01000100@0@{L2_HASH}"),
        (f"m@0x01000100@1a@{L2_HASH}", "lmcache-mp@0.5.6", f"m@0x01000100@1a@{L2_HASH}"),
    ],
)
def test_a_release_gets_its_own_spelling(kvaudit, tmp_path, old, to, new):
    run, names = migrated(kvaudit, tmp_path, {f"{old}.data": chunk()}, "--to", to)
    assert (run.code, names) == (0, {f"{new}.data"})


@pytest.mark.parametrize(
    ("name", "data", "to", "cause"),
    [
        (f"vllm@a-m@1@0@{DECIMAL}.data", chunk(), "0.5.6", "/ in a model's name"),
        (f"vllm@m@1@0@{DECIMAL}.data", bytes(64), "0.5.6", "hold the dtype"),
        (f"vllm@m@1@0@{DECIMAL}.data", chunk(dtype=6), "0.5.6", "hold the dtype"),
        (f"vllm@m@1@0@{DECIMAL}.pt", chunk(), "0.5.6", "hold the dtype"),
        (f"m@1@0@{HASH_0_3_4}@half.data", chunk(), "0.3.12", "start with a format"),
    ],
)
def test_a_name_that_cannot_be_known_is_refused(kvaudit, tmp_path, name, data, to, cause):
    run, names = migrated(kvaudit, tmp_path, {name: data}, "--to", f"lmcache@{to}")
    assert (run.code, names) == (2, set())
    assert cause in run.words


def test_a_later_file_shows_how_the_model_is_spelled(kvaudit, tmp_path):
    later = f"a-SEP-m-7b@2@0@{HASH_0_4_6}@bfloat16.data"
    files = {f"vllm@a-m-7b@2@1@{DECIMAL}.data": chunk(), later: chunk()}
    _, names = migrated(kvaudit, tmp_path, files, "--to", "lmcache@0.5.6")
    assert names == {later, later.replace("@2@0@", "@2@1@")}


def test_files_of_two_dtypes_under_one_old_name_are_not_given_either(kvaudit, tmp_path):
    files = {
        f"vllm@m@1@0@{HASH_0_3_4}.data": chunk(3),
        "vllm@m@1@0@2f316ec564ecb62.data": chunk(2),
    }
    run, _ = migrated(kvaudit, tmp_path, files, "--to", "lmcache@0.5.6", requests=[PROMPT])
    assert run.code == 2


def test_a_hex_hash_without_a_letter_is_read_like_its_neighbours(kvaudit, tmp_path):
    names = [f"vllm@m@1@0@{digits}.data" for digits in (HASH_0_3_4, "2f316ec564ecb62", "-1234")]
    store, evidence = write_store(tmp_path, dict.fromkeys(names, chunk()), [PROMPT])
    _, lines = plan(kvaudit, tmp_path, store, *evidence)
    assert lines[names[2]]["key"] == "ffffffffffffedcc"
    assert having("sound", lines) == set(names[:2])


@pytest.mark.parametrize("capture", ["lmcache-0.5.6-fs-sha256_cbor", "lmcache-0.5.6-disk"])
def test_a_name_that_stays_is_kept_whatever_its_sign(kvaudit, capture):
    report = kvaudit("scan", *store_and_log(capture), "--format", "json").json
    assert report["actions"] == {"keep": 8, "rekey": 0, "invalidate": 12}


@pytest.mark.parametrize("salt", ["v1.data", "a.b.tmp", "f" * 64, "0", "with space"])
def test_a_salt_in_a_four_field_name(kvaudit, tmp_path, salt):
    files, requests = {f"m@0x01000100@{L2_HASH}@{salt}.data": bytes(8)}, [BLOCK | {"salt": salt}]
    _, names = migrated(kvaudit, tmp_path, files, "--to", "lmcache-mp@0.4.7", requests=requests)
    assert names == {f"m@0x01000100@0@{L2_HASH}@{salt}.data"}


def test_unsalted_l2_names_may_be_from_before_salts_were_spelled(kvaudit, tmp_path):
    files = {f"m@0x01000100@{L2_HASH}{salt}.data": bytes(8) for salt in ("", "@red")}
    requests = [BLOCK, BLOCK | {"salt": "red"}]
    run, _ = migrated(kvaudit, tmp_path, files, "--to", "lmcache-mp@0.4.7", requests=requests)
    assert run.code == 3
    assert "some also match the older lmcache-mp-0.4.2" in run.words


def test_a_whole_chunk_is_not_named_as_one_group_of_several(kvaudit, tmp_path):
    files = {f"m@0x01000100{group}@{L2_HASH}.data": bytes(8) for group in ("", "@1")}
    _, names = migrated(kvaudit, tmp_path, files, "--to", "lmcache-mp@0.4.7")
    assert names == {f"m@0x01000100@1@{L2_HASH}.data"}


@pytest.mark.parametrize(("slash", "extension"), [("-", "pt"), ("-SEP-", "data")])
def test_tags_that_differ_by_the_spelling_of_a_slash_share_a_file(
    kvaudit, tmp_path, slash, extension
):
    name = f"m@1@0@{HASH_0_4_6}@half@team%a{slash}b.{extension}"
    requests = [BLOCK | {"tags": {"team": team}} for team in ("a/b", f"a{slash}b")]
    for logged, expected in ((requests[:1], ("sound", name)), (requests, ("shared", None))):
        store, evidence = write_store(tmp_path, {name: chunk()}, logged)
        line = plan(kvaudit, tmp_path, store, *evidence)[1][name]
        assert (line["status"], line["new_name"]) == expected


def test_the_caveats_of_each_backend(kvaudit, tmp_path):
    assert "never reads its .pt" in kvaudit("scan", *store_and_log("lmcache-0.5.6-disk")).words
    store, evidence = copy_of("lmcache-0.3.15-fs-sha256_cbor", tmp_path)
    words = kvaudit("migrate", store, *evidence, "--to", "lmcache@0.5.6", "--dry-run").words
    assert "several fs connector directories" in words
    assert "dead" not in words
