"""What holds in every format."""

import json
import stat
import subprocess
import sys

import pytest

from kvaudit.cli.options import Format
from kvaudit.cli.output import emit
from tests.captures import store_and_log
from tests.report.results import awkward_results, checked

STORE, _, LOG = store_and_log("vllm-0.30-store")

every_format = pytest.mark.parametrize("form", Format, ids=lambda form: form.value)


@every_format
@pytest.mark.parametrize("result", awkward_results(), ids=["scan", "check"])
def test_any_result_can_be_written_to_a_file(form, result, tmp_path, capsys):
    emit(result, form, tmp_path / "report", fail_on="medium")
    assert result.findings[0].rule in (tmp_path / "report").read_text("utf-8")
    assert capsys.readouterr().out == ""


@every_format
def test_doubts_and_stale_waivers_reach_the_log_when_the_report_does_not(form, tmp_path, capsys):
    result = checked(doubts=("few keys",), stale_waivers=("weak-key",))
    emit(result, form, tmp_path / "report")
    for told in (capsys.readouterr().err, (tmp_path / "report").read_text()):
        assert "few keys" in told
        assert "stale" in told


@every_format
def test_salts_stay_out_unless_revealed_and_then_the_file_is_private(kvaudit, form, tmp_path):
    log, report = tmp_path / "requests.jsonl", tmp_path / "report"
    secret = {"tokens": [987654] * 16, "salt": "hunter2"}
    twins = [secret | {"lora_name": "x", "lora_path": path} for path in ("/a", "/b")]
    log.write_text(LOG.read_text() + "".join(json.dumps(record) + "\n" for record in twins))
    scan = ["scan", STORE, "--requests", log, "--format", form.value, "-o", report]
    run = kvaudit(*scan)
    assert run.code == 1
    assert not any(word in report.read_text() + run.err for word in ("hunter2", "987654"))
    kvaudit(*scan, "--reveal")
    assert "hunter2" in report.read_text()
    assert stat.S_IMODE(report.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["scan", "--help"], {"numpy", "kvaudit.report"}),
        (["scan", STORE, "--requests", LOG], {"jinja2"}),
    ],
    ids=["help", "text"],
)
def test_a_format_is_loaded_only_when_it_is_used(arguments, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "kvaudit", *arguments]
    run = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "kvaudit.cli.cache" in imported
    assert imported.isdisjoint(unwanted)
