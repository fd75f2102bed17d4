"""`verify --model` on stores that real vLLM has just written."""

import pytest

from tests.captures import CAPTURES, read_lines, truth
from tests.engines.real.launch import serve_with_vllm

pytestmark = pytest.mark.engines

LOG = CAPTURES / "vllm-0.30-store" / "requests.jsonl"


def keys_by_status(kvaudit, tmp_path, *arguments):
    entries = tmp_path / f"{arguments[0]}.jsonl"
    run = kvaudit(*arguments, "--entries", entries, "--format", "json")
    found = {status: set() for status in run.json["entries"]}
    for line in read_lines(entries):
        found[line["status"]].add(line["key"])
    return run, found


def test_wrong_content_is_in_the_tainted_blocks_and_no_sound_one(kvaudit, models, tmp_path):
    store = tmp_path / "store"
    serve_with_vllm("0.30.0", read_lines(LOG), cwd=models, model="demo/tiny-llama", store=store)
    paths = [f"--adapter-path={each.name}={each}" for each in (models / "adapters").iterdir()]

    _, by_rule = keys_by_status(kvaudit, tmp_path, "scan", store, "--requests", LOG)
    model = "--model", models / "demo/tiny-llama", *paths
    run, by_model = keys_by_status(kvaudit, tmp_path, "verify", store, "--requests", LOG, *model)

    assert (run.code, run.json["recomputed"]["checked"]) == (1, 33)
    wrong = [each["entries"] for each in run.json["findings"] if each["rule"] == "wrong-content"]
    assert sum(wrong) == len(by_model["damaged"]) == 5
    assert by_model["damaged"] == set(truth("vllm-0.30-store")["tainted_hashes"])
    assert by_model["damaged"] <= by_rule["tainted"]
    assert by_model["sound"] == by_rule["sound"]
    assert len(by_rule["sound"]) == 17


def test_pages_of_several_heads_are_read_as_vllm_orders_them(kvaudit, tmp_path):
    """The captures' model has one KV head, which cannot show where that axis lies."""
    from tests.recompute.caches import TOKENS, write_model
    from tests.stores.support import write_store

    write_model(tmp_path / "model")
    store, log = write_store(tmp_path, {}, [{"tokens": TOKENS}])
    options = {"model": "model", "store": store, "enable_lora": False}
    serve_with_vllm("0.30.0", [{"tokens": TOKENS}], cwd=tmp_path, **options)

    run = kvaudit("verify", store, *log, "--model", tmp_path / "model", "--format", "json")
    assert (run.code, run.json["recomputed"]["right"]) == (0, 4)
