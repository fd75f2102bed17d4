import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from kvaudit.api import scan
from kvaudit.cli.learn import demo_command
from kvaudit.core.errors import InputError
from kvaudit.demo.story import SHIPPED_SNAPSHOT

FIXTURES = Path(__file__).parents[2] / "fixtures" / "snapshots"
needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs the runtime extra")


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def one_line(text):
    return " ".join(text.split())


@needs_torch
def test_wrong_answers_become_right_and_hits_are_kept(tmp_path, capsys):
    demo_command(tmp_path / "new")
    output = capsys.readouterr().out
    before, after = output.split("4. Restore")
    assert re.findall(r"^ (\w) .*WRONG", before, re.MULTILINE) == ["C", "E"]
    assert "namespace-collision" in before
    assert "order-sensitive" in before
    assert "WRONG" not in after
    warm, cold = re.search(r"served (\d+) prompt .* serves (\d+)", one_line(after)).groups()
    assert int(warm) > int(cold)
    assert scan(tmp_path / "new" / "migrated").verdict == "clean"

    log = tmp_path / "new" / "requests.jsonl"
    assert log.stat().st_mode & 0o077 == 0
    last = read_lines(log)[-1]
    assert str(last["salt"]) not in output
    assert not re.search(r"\D+".join(map(str, last["tokens"][:3])), output)


@needs_torch
def test_without_a_folder_nothing_is_left_behind(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    demo_command()
    assert "7 of 7 answers are right" in capsys.readouterr().out
    assert not list(tmp_path.glob("kvaudit*"))


def test_without_torch_it_migrates_the_shipped_snapshot(tmp_path):
    program = (
        "import pathlib, sys; sys.modules['torch'] = None\n"
        "from kvaudit.cli.learn import demo_command\n"
        "demo_command(pathlib.Path(sys.argv[1]))"
    )
    run = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "namespace-collision" in run.stdout
    assert 'pip install ".[runtime]"' in run.stdout
    assert scan(tmp_path / "migrated").verdict == "clean"


@pytest.mark.parametrize("target", [".", "mine"])
def test_what_is_already_there_is_refused_and_untouched(tmp_path, target):
    (tmp_path / "mine").write_text("keep")
    with pytest.raises(InputError, match="not an empty folder"):
        demo_command(tmp_path / target)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["keep"]


@needs_torch
@pytest.mark.parametrize("scheme", ["untagged", "trtllm-v2-lora", "trtllm-v2-taskid"])
def test_the_fixtures_are_what_the_scenario_writes(tmp_path, scheme):
    from kvaudit.demo.scenario import Server

    def index(snapshot):
        return [line | {"digest": None} for line in read_lines(snapshot / "index.jsonl")]

    server = Server(scheme)
    server.serve_traffic()
    server.save(tmp_path / "snapshot", tmp_path / "log")
    assert index(FIXTURES / scheme) == index(tmp_path / "snapshot")
    assert read_lines(FIXTURES / f"{scheme}.requests.jsonl") == read_lines(tmp_path / "log")
    assert Server(scheme).cache.restore(FIXTURES / scheme) == server.cache.usage.cached


def test_the_shipped_snapshot_is_the_untagged_fixture():
    def files(folder):
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    assert files(SHIPPED_SNAPSHOT) == files(FIXTURES / "untagged")


@pytest.mark.parametrize(
    ("scheme", "collides"),
    [("untagged", True), ("trtllm-v2-lora", True), ("trtllm-v2-taskid", False)],
)
def test_a_fixture_has_the_faults_of_its_scheme(scheme, collides):
    result = scan(FIXTURES / scheme, requests=[FIXTURES / f"{scheme}.requests.jsonl"])
    assert any(finding.rule == "namespace-collision" for finding in result.findings) == collides
    assert bool(result.entries["tainted"]) == collides
    assert result.entries["sound"] + result.entries["tainted"] == result.entries["total"]
