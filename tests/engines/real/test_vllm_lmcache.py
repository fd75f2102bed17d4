"""vLLM's own pool passes foreign KV to LMCache, which stores it in chunks with sound keys."""

import json

import pytest

from tests.captures import read_lines
from tests.engines.real.vllm_lmcache import CAPTURE, capture
from tests.migration.folders import contents

POISONED_REQUESTS = [1, 3, 6]
CONTROL_SALTS = "@tenant-z.data", "@support.data"


@pytest.fixture(scope="module", params=["saved", pytest.param("run", marks=pytest.mark.engines)])
def folder(request, tmp_path_factory):
    if request.param == "saved":
        return CAPTURE
    folder = tmp_path_factory.mktemp("capture")
    capture(request.getfixturevalue("models"), folder)
    return folder


@pytest.fixture
def truth(folder):
    return json.loads((folder / "truth.json").read_text())


def test_a_hit_on_one_foreign_block_changes_both_chunks_and_the_output(folder, truth):
    outputs = [request["output_tokens"] for request in read_lines(folder / "requests.jsonl")]
    pairs = zip(outputs, truth["output_tokens_without_prefix_cache"], strict=True)
    assert [n for n, (cached, right) in enumerate(pairs) if cached != right] == POISONED_REQUESTS
    assert [truth["cached_tokens"][n] for n in POISONED_REQUESTS] == [16, 16, 16]
    assert len(truth["other_bytes_without_prefix_cache"]) == 2 * len(POISONED_REQUESTS)


def test_no_poisoned_chunk_is_carried(kvaudit, folder, truth, tmp_path, no_syncs):
    evidence = "--requests", folder / "requests.jsonl", "--engine", "vllm@0.30", "--trust-log"
    out = tmp_path / "migrated"
    run = kvaudit("migrate", folder / "store", *evidence, "--to", "lmcache-mp@0.5.6", "--out", out)
    assert run.code == 0, run.err

    stored, carried = contents(folder / "store"), contents(out)
    poisoned = {stored[name] for name in truth["other_bytes_without_prefix_cache"]}
    assert not poisoned & set(carried.values())
    controls = {name for name in stored if name.endswith(CONTROL_SALTS)}
    assert len(controls) == 6
    assert controls <= carried.keys()
