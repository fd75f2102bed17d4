"""Real SGLang 1.0.1's file backend, on a store that 0.5.19 wrote."""

import json
import subprocess

import pytest

from tests.captures import read_lines, store_and_log, truth
from tests.engines.real.launch import TIMEOUT_SECONDS, python_with

pytestmark = pytest.mark.engines

CAPTURE = "sglang-0.5.19-file"
STORE, _, LOG = store_and_log(CAPTURE)
TRUTH = truth(CAPTURE)
OLD_PAGES = {file["sha256"]: file for file in TRUTH["files"].values()}


def loaded_by_backend(store, tmp_path):
    """By request: the digest of each page that it loads, by key."""
    python = python_with(tmp_path, "sglang-1.0.1")
    settings = (str(TRUTH["parameters"][name]) for name in ("model", "dtype", "block_size"))
    (size,) = {file["bytes"] for file in OLD_PAGES.values()}
    command = python, "-m", "tests.engines.real.sglang_backend", store, LOG, *settings, str(size)
    printed = subprocess.check_output(command, text=True, timeout=TIMEOUT_SECONDS)
    return json.loads(printed.splitlines()[-1])


def test_every_carried_page_is_found_by_the_namespace_that_wrote_it(kvaudit, tmp_path):
    releases = "--from", "sglang@0.5.19", "--to", "sglang@1.0.1:dtype=bfloat16"
    out = tmp_path / "migrated"
    run = kvaudit("migrate", STORE, "--requests", LOG, *releases, "--trust-log", "--out", out)
    assert run.code == 0

    loaded = loaded_by_backend(out, tmp_path)

    found = {key for pages in loaded for key in pages}
    assert found == {path.name[:64] for path in out.iterdir()} != set()
    for request, pages in zip(read_lines(LOG), loaded, strict=True):
        for block, digest in enumerate(pages.values()):
            assert OLD_PAGES[digest]["owner"].items() <= request.items()
            assert OLD_PAGES[digest]["block"] == block


def test_without_a_migration_it_finds_nothing(tmp_path):
    assert not any(loaded_by_backend(STORE, tmp_path))
