import json
from collections import defaultdict
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from kvaudit.cli.keys import hash_command
from kvaudit.cli.learn import schemes_command
from kvaudit.core.errors import InputError
from kvaudit.engines.catalog import ENGINES, candidates

ROOT = Path(__file__).parents[2]
NAMES = {scheme.name for engine in ENGINES for scheme in candidates(engine)}


def run(command, *arguments):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def run_hash(tmp_path, spec, *records, block_size=2):
    log = tmp_path / "requests.jsonl"
    log.write_text("".join(json.dumps(record) + "\n" for record in records))
    return run(hash_command, spec, "--requests", log, "--block-size", block_size)


@pytest.mark.parametrize("engine", ["vllm", "sglang", "lmcache"])
def test_hash_prints_the_engines_keys(tmp_path, engine):
    runs = defaultdict(list)
    for line in (ROOT / f"fixtures/vectors/{engine}.jsonl").read_bytes().splitlines():
        case = json.loads(line)
        runs[case["scheme"], case["block_size"]].append(case)
    for (spec, size), cases in runs.items():
        result = run_hash(tmp_path, spec, *(case["request"] for case in cases), block_size=size)
        expected = [{"keys": case["keys"], "suffix": case.get("suffix", "")} for case in cases]
        assert list(map(json.loads, result.stdout.splitlines())) == expected


def test_hash_warns_beside_its_output(tmp_path):
    result = run_hash(tmp_path, "vllm@9.0", {"tokens": [1]})
    assert "newest known" in result.stderr
    assert json.loads(result.stdout)["keys"] == []


def test_hash_refuses_a_random_root(tmp_path):
    with pytest.raises(InputError, match="seed="):
        run_hash(tmp_path, "vllm@0.28", {"tokens": [1, 2]})


def test_hash_names_the_line_that_it_cannot_hash(tmp_path):
    with pytest.raises(InputError, match=r"requests\.jsonl:2: .*lora_path"):
        run_hash(tmp_path, "vllm@0.31", {"tokens": [1, 2]}, {"tokens": [1, 2], "lora_name": "a"})


def test_schemes_lists_all_within_80_columns():
    text = run(schemes_command).stdout
    assert set(text.split()) >= NAMES
    assert "No engine shipped this" in text
    assert max(map(len, text.splitlines())) <= 80


def test_schemes_of_one_engine_as_json():
    (engine,) = json.loads(run(schemes_command, "vllm", "--format", "json").stdout)["engines"]
    assert {row["name"] for row in engine["schemes"]} == {s.name for s in candidates("vllm")}
