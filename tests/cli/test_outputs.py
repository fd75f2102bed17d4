"""No output replaces an input, or another output."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import kvaudit as api
from tests.captures import store_and_log
from tests.migration.power import picture

STORE, _, LOG = store_and_log("vllm-0.30-store")
MIGRATE = "migrate", STORE, "--requests", "logs", "--to", "vllm@0.31", "--dry-run"
INPUTS = {
    "config.json": {"like": "config.json"},
    "template": {"tokenizer": "model", "chat_template": "template"},
    "model/tokenizer.json": {"tokenizer": "model"},
    "blob": {"tokenizer": "model"},
    "model/weights": {"model": "model"},
    "adapter/weights": {"model": "model", "adapter_paths": {"acme": "adapter"}},
    "requests.jsonl": {},
    "logs/today": {},
}


@pytest.fixture(autouse=True)
def unchanged(tmp_path, monkeypatch):
    """A project whose files are all as they were after the test."""
    monkeypatch.chdir(tmp_path)
    for folder in ("model", "adapter", "logs"):
        Path(folder).mkdir()
    for name in ("config.json", "template", "blob", "model/weights", "adapter/weights", "keys.py"):
        Path(name).touch()
    Path("pyproject.toml").write_text("[tool.kvaudit]\n")
    shutil.copy(LOG, "requests.jsonl")
    Path("logs/today").symlink_to("../requests.jsonl")
    Path("model/tokenizer.json").symlink_to("../blob")  # as in Hugging Face's cache
    before = picture(tmp_path)
    yield
    assert picture(tmp_path) == before


def flags(keywords):
    for name, value in keywords.items():
        if name == "adapter_paths":
            yield from (f"--adapter-path={adapter}={path}" for adapter, path in value.items())
        else:
            yield f"--{name.replace('_', '-')}={value}"


@pytest.mark.parametrize("flag", ["-o", "--entries"])
@pytest.mark.parametrize("file", [*INPUTS, "pyproject.toml"])
def test_a_command_overwrites_no_input(kvaudit, flag, file):
    run = kvaudit(*MIGRATE, *flags(INPUTS.get(file, {})), flag, file)
    assert (run.code, "would overwrite" in run.err) == (2, True)


@pytest.mark.parametrize("file", INPUTS)
def test_a_function_overwrites_no_input(file):
    options = {"requests": "logs", "to_scheme": "vllm@0.31", "dry_run": True} | INPUTS[file]
    with pytest.raises(api.InputError, match="would overwrite"):
        api.migrate(STORE, entries=file, **options)


@pytest.mark.parametrize(
    "output", [("-o", "keys.py"), ("--update-lock", "--lock", "keys.py"), ("-o", "pyproject.toml")]
)
def test_check_overwrites_no_input(kvaudit, output):
    run = kvaudit("check", "--hasher", "keys.py:keys", "--fields", "salt", *output)
    assert (run.code, "would overwrite" in run.err) == (2, True)


def test_record_overwrites_no_project_file(kvaudit):
    run = kvaudit("record", "ipc://absent", "--duration", "0.01", "-o", "pyproject.toml")
    assert (run.code, "would overwrite" in run.err) == (2, True)


def test_a_log_on_standard_input_is_an_input():
    command = sys.executable, "-m", "kvaudit", "scan", STORE, "--requests", "-"
    with open("requests.jsonl") as log:
        assert subprocess.run([*command, "-o", "requests.jsonl"], stdin=log).returncode == 2


@pytest.mark.parametrize(
    "arguments",
    [
        (*MIGRATE, "-o", "new", "--entries", "model/../new"),
        (*MIGRATE[:-1], "-o", "new", "--out", "new"),
        (*MIGRATE[:-1], "--entries", "new", "--out", "new/store"),
        ("check", "vllm@0.31", "--update-lock", "--lock", "new", "-o", "new"),
    ],
)
def test_two_outputs_are_not_one_file(kvaudit, arguments):
    run = kvaudit(*arguments)
    assert (run.code, "would both write" in run.err) == (2, True)


def test_nor_are_they_in_a_function():
    with pytest.raises(api.InputError, match="--entries and --out"):
        api.invalidate(STORE, requests=LOG, adapters="acme", entries="new", out="new")


def test_nor_is_a_redirected_report_the_plan(tmp_path_factory):
    plan = tmp_path_factory.mktemp("elsewhere") / "plan"
    command = sys.executable, "-m", "kvaudit", *MIGRATE, "--entries", plan
    with plan.open("w") as report:
        assert subprocess.run(command, stdout=report).returncode == 2


def test_a_device_may_take_both(kvaudit):
    assert kvaudit(*MIGRATE, "-o", "/dev/null", "--entries", "/dev/null").code == 0
