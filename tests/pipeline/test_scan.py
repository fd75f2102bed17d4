import json
import re
import subprocess
import sys

import pytest

from tests.captures import FIXTURES, read_lines, store_and_log

STORE, _, LOG = AUDIT = store_and_log("vllm-0.30-store")
SNAPSHOT = FIXTURES / "snapshots/untagged"


def test_the_report_answers_on_one_screen(kvaudit, monkeypatch):
    monkeypatch.chdir(STORE.parent)  # long paths would wrap
    run = kvaudit("scan", STORE.name, "--requests", LOG.name)
    (exposures,) = re.findall(r"(?m)^Who was served.*\n(?:.+\n)+\n", run.out)
    assert exposures.count("\n") <= 5
    assert run.out.replace(exposures, "").count("\n") <= 24
    for answer in (
        "16 of 33 entries must not be served",
        "adapter acme and salt #1 (requests.jsonl:4)",
        "treats an adapter name and an equal salt as the same",
        "wrong output",
        "coverage 100%",
        "vllm-0.29 (vLLM 0.29 to 0.30) 6 0",
        "--to vllm-0.31 --trust-log",
    ):
        assert answer in run.words


def test_every_rule_that_fires_is_shown(kvaudit):
    fired = {f["rule"] for f in kvaudit("scan", SNAPSHOT, "--format", "json").json["findings"]}
    assert fired == {"namespace-collision", "foreign-prefix", "order-blind", "order-sensitive"}
    text = kvaudit("scan", SNAPSHOT).out
    assert all(rule in text for rule in fired)


def test_a_store_without_evidence_is_inconclusive(kvaudit):
    run = kvaudit("scan", STORE, "--format", "json")
    assert (run.code, run.json["verdict"]) == (3, "inconclusive")
    assert run.json["entries"]["unknown"] == 33
    assert "--requests" in run.err


def test_an_empty_folder_is_inconclusive(kvaudit, tmp_path):
    assert kvaudit("scan", tmp_path, "--requests", LOG).code == 3


@pytest.mark.parametrize("form", ["text", "json"])
def test_salts_and_tokens_stay_out_unless_revealed(kvaudit, tmp_path, form):
    records = read_lines(LOG)
    records += [{"tokens": [987654] * 16, "salt": "hunter2", "lora_name": None}]
    records += [{"tokens": [987654] * 16, "lora_name": "x", "lora_path": "/x", "salt": "hunter2"}]
    log = tmp_path / "requests.jsonl"
    log.write_text("".join(json.dumps(record) + "\n" for record in records))
    hidden = kvaudit("scan", STORE, "--requests", log, "--format", form).words
    assert not any(secret in hidden for secret in ("hunter2", "987654", "salt 'acme'"))
    revealed = kvaudit("scan", STORE, "--requests", log, "--format", form, "--reveal").words
    assert "salt 'acme'" in revealed


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere"], "nowhere: no such file or folder"),
        ([STORE, "--requests", "nowhere"], "nowhere: cannot be read"),
        ([*AUDIT, "--from", "vllm-0.30"], "Did you mean the release vllm@0.30?"),
        ([*AUDIT, "--to", "trtllm-v2-scope"], "was written by vllm"),
        ([*AUDIT, "--block-size", "32"], "says 16"),
        ([*AUDIT, "--min-coverage", "95"], "between 0 and 1"),
        ([*AUDIT, "--adapter-path", "acme"], "NAME=PATH"),
        ([*AUDIT, "-o", LOG], "would overwrite"),
    ],
)
def test_bad_input_gets_one_line(kvaudit, arguments, cause):
    run = kvaudit("scan", *arguments)
    assert (run.code, run.out, len(run.err.splitlines())) == (2, "", 1)
    assert cause in run.err


def test_a_bad_line_is_named_and_not_quoted(kvaudit, tmp_path):
    log = tmp_path / "log"
    log.write_text(LOG.read_text() + '{"tokens": [1, "hunter2"]}\n')
    run = kvaudit("scan", STORE, "--requests", log)
    assert run.code == 2
    assert f"{log}:16: tokens[1]" in run.err
    assert "hunter2" not in run.err


@pytest.mark.parametrize(
    "arguments",
    [["--help"], ["scan", *AUDIT], ["migrate", SNAPSHOT, "--to", "trtllm-v2-scope", "--out", "a"]],
    ids=lambda arguments: arguments[0],
)
def test_torch_is_never_imported(arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "kvaudit", *arguments]
    run = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert run.returncode in (0, 1)
    assert "typer" in imported
    assert "torch" not in imported


def test_two_spellings_of_a_namespace_are_one_finding(kvaudit):
    run = kvaudit("scan", FIXTURES / "snapshots/trtllm-v2-lora", "--format", "json")
    foreign = [finding for finding in run.json["findings"] if finding["rule"] == "foreign-prefix"]
    assert [len(finding["locations"]) for finding in foreign] == [2, 1]
