"""The example connector can be scanned and invalidated, and has nowhere to migrate to."""

import pickle

from tests.stores.support import archive, having, names_in, plan, vectors, write_store

BLOCKS = next(case for case in vectors("trtllm") if case["scheme"] == "trtllm-connector-pyhash")
NAMES = [f"{int(key, 16)}.pt" for key in BLOCKS["keys"]]


def test_trtllm_s_blocks_are_shared_between_adapters(kvaudit, tmp_path):
    files = {name: archive(10 * number) for number, name in enumerate(NAMES)}
    requests = [BLOCKS["request"], BLOCKS["request"] | {"lora_id": 3}]
    store, evidence = write_store(tmp_path, files, requests)
    run, lines = plan(kvaudit, tmp_path, store, *evidence)
    assert (run.code, run.json["from"], run.json["block_size"]) == (1, BLOCKS["scheme"], 4)
    assert having("shared", lines) == set(NAMES)

    run = kvaudit("migrate", store, *evidence, "--to", "trtllm-v2-scope-u32", "--dry-run")
    assert (run.code, "kvaudit invalidate" in run.words) == (2, True)
    run = kvaudit("invalidate", store, *evidence, "--adapter", "3", "--out", tmp_path / "new")
    assert (run.code, names_in(tmp_path / "new")) == (0, set())


def test_trtllm_s_files_are_checked_without_being_unpickled(kvaudit, tmp_path, monkeypatch):
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    files = {NAMES[0]: archive(10), NAMES[1]: archive(10)[:-5]}
    store, evidence = write_store(tmp_path, files, [BLOCKS["request"]])
    _, lines = plan(kvaudit, tmp_path, store, *evidence)
    assert [lines[name]["status"] for name in NAMES] == ["sound", "damaged"]
