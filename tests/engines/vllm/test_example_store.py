"""The example connector can be scanned and invalidated, and has nowhere to migrate to."""

import shutil
from hashlib import md5
from struct import pack

import pytest

from tests.captures import store_and_log
from tests.stores.support import copy_of, cut, having, names_in, plan, write_store

EXAMPLE = "vllm-0.35-example-connector"


@pytest.mark.parametrize("to", ["vllm-example", "vllm@0.35"])
def test_migration_is_refused_with_the_remedy(kvaudit, tmp_path, to):
    options = "--to", to, "--trust-log", "--out", tmp_path / "new"
    run = kvaudit("migrate", *store_and_log(EXAMPLE), *options)
    assert (run.code, list(tmp_path.iterdir())) == (2, [])
    assert "No later scheme exists" in run.words
    assert "kvaudit invalidate" in run.words


def test_a_scan_advises_no_migration(kvaudit):
    words = kvaudit("scan", *store_and_log(EXAMPLE)).words
    assert "kvaudit invalidate" in words
    assert "kvaudit migrate" not in words


def test_a_filesystem_store_is_not_given_the_example_s_keys(kvaudit):
    run = kvaudit("migrate", *store_and_log("vllm-0.30-store"), "--to", "vllm-example", "--dry-run")
    assert run.code == 2


def test_one_cut_layer_damages_its_whole_folder(kvaudit, tmp_path):
    store, evidence = copy_of(EXAMPLE, tmp_path)
    first, second = sorted(names_in(store))[:2]
    cut(store / first, -2)
    assert having("damaged", plan(kvaudit, tmp_path, store, *evidence)[1]) == {first, second}


def test_the_folder_of_short_prompts_is_counted_and_is_no_entry(kvaudit, tmp_path):
    store, evidence = copy_of(EXAMPLE, tmp_path)
    shutil.copytree(min(store.iterdir()), store / "d41d8cd98f00b204e9800998ecf8427e")
    run, lines = plan(kvaudit, tmp_path, store, *evidence)
    assert (len(lines), having("unknown", lines)) == (16, set())
    assert "which hold no token: 2." in run.out


def test_the_block_size_is_found_from_long_prompts(kvaudit, tmp_path):
    prompts = [list(range(first, first + 3000 + 16 * first)) for first in range(8)]
    stored = (prompt[: (len(prompt) - 1) // 16 * 16] for prompt in prompts)
    listing = tmp_path / "listing"
    folders = (md5(pack(f"<{len(tokens)}q", *tokens)).hexdigest() for tokens in stored)
    listing.write_text("".join(f"{folder}/layer.safetensors\n" for folder in folders))
    _, evidence = write_store(tmp_path, {}, [{"tokens": prompt} for prompt in prompts])
    report = kvaudit("scan", listing, *evidence, "--format", "json").json
    assert (report["block_size"], report["entries"]["sound"]) == (16, 8)
