"""llm-d's short names, made from the keys of a store that vLLM wrote."""

from pathlib import Path

import pytest

from tests.captures import CAPTURES, read_lines
from tests.stores.support import having, plan, write_store

CAPTURE = CAPTURES / "vllm-0.30-store"
FOLDER = "org/m/block_size_16_blocks_per_file_1/tp_1_pp_size_1_pcp_size_1/rank_0/bfloat16"


@pytest.mark.parametrize("options", [(), ("--from", "vllm@0.30", "--block-size", 16)])
@pytest.mark.parametrize("is_reversed", [False, True])
def test_both_spellings_get_the_plan_of_the_full_names(kvaudit, tmp_path, is_reversed, options):
    def short(name):
        key = bytes.fromhex(Path(name).stem)
        digits = (key[:8][::-1] if is_reversed else key[-8:]).hex()
        return f"{FOLDER}/{digits[:3]}/{digits[3:5]}/{digits}.bin"

    files = {short(path): b"kv" for path in CAPTURE.rglob("*.bin")}
    store, log = write_store(tmp_path, files, read_lines(CAPTURE / "requests.jsonl"))
    _, full = plan(kvaudit, tmp_path, CAPTURE / "store", *log)
    run, lines = plan(kvaudit, tmp_path, store, *log, *options)
    assert having("shared", lines)
    assert {name: (each["status"], each["new_name"]) for name, each in lines.items()} == {
        short(name): (each["status"], each["new_name"] and short(each["new_name"]))
        for name, each in full.items()
    }
    assert ("reversed" in run.words) == is_reversed

    ledger = tmp_path / "ledger.jsonl"
    assert kvaudit("ledger", "vllm@0.30", *log, "--block-size", 16, "-o", ledger).code == 0
    assert plan(kvaudit, tmp_path, store, "--requests", ledger, *options)[1] == lines
