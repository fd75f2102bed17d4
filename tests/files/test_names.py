"""A name from a user's files prints as text."""

import os
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import msgspec
import pytest

from tests.captures import read_lines, store_and_log
from tests.files.forms import jsonl

STORE, _, LOG = store_and_log("vllm-0.30-store")
NAME = "[bold]:smile:<b>&\x1b[2J\x07\x9b\u202e\nforged é"
FILE_NAME = NAME + os.fsdecode(b"\xff")


def is_inert(text):
    return text.replace("\n", "").isprintable() and "u202e\nforged" not in text


@pytest.fixture
def command(tmp_path):
    named = {"tokens": [1] * 32, "lora_id": 9, "lora_name": NAME, "lora_path": "/" + NAME}
    log = tmp_path / f"{FILE_NAME}.jsonl"
    log.write_text(jsonl([*read_lines(LOG), named, {"tokens": [1] * 32, "salt": NAME}]))
    return "scan", shutil.copytree(STORE, tmp_path / FILE_NAME), "--requests", log


@pytest.mark.parametrize("form", ["text", "json", "sarif", "junit"])
@pytest.mark.parametrize("to_file", [False, True])
def test_in_a_report(kvaudit, tmp_path, command, form, to_file):
    run = kvaudit(*command, "--format", form, *["-o", tmp_path / "report"] * to_file)
    report = (tmp_path / "report").read_text() if to_file else run.out
    assert run.code == 1, run.err
    assert is_inert(report + run.err)
    assert "[bold]:smile:" in report
    if form != "text":  # Both parsers refuse a lone surrogate.
        (ElementTree.fromstring if form == "junit" else msgspec.json.decode)(report)


@pytest.mark.parametrize("role", ["target", "log", "events", "output"])
def test_in_an_error(kvaudit, tmp_path, role):
    (file := tmp_path / FILE_NAME).write_text("nonsense")
    arguments = {
        "target": [file],
        "log": [STORE, "--requests", file],
        "events": [STORE, "--events", file],
        "output": [STORE, "-o", file / "report"],
    }
    run = kvaudit("scan", *arguments[role])
    assert (run.code, is_inert(run.err), "[bold]:smile:" in run.err) == (2, True, True)


def test_on_a_terminal_that_has_only_ascii(command):
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    run = subprocess.run(
        [sys.executable, "-m", "kvaudit", *command], env=environment, capture_output=True
    )
    assert (run.returncode, run.stderr, b"\\xe9" in run.stdout) == (1, b"", True)
