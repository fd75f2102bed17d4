"""A wheel and a git install do the main job away from the checkout, with no extra."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.captures import CAPTURES, FIXTURES, MIGRATIONS

pytestmark = pytest.mark.package

ROOT = FIXTURES.parent
CAPTURE = CAPTURES / "vllm-0.30-store"
EVIDENCE = "--requests", CAPTURE / "requests.jsonl"


def call(*command, cwd):
    subprocess.run(command, cwd=cwd, check=True)


def wheel(folder):
    call(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Of the files as they are now, less those that git ignores."""
    repository = folder / "repository"
    shutil.copytree(ROOT / "kvaudit", repository / "kvaudit")
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, repository)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "."]):
        call(*git, *arguments, cwd=repository)
    return f"git+{repository.as_uri()}"


@pytest.fixture(scope="module", params=[wheel, git_url])
def environment(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    call(sys.executable, "-m", "venv", "env", cwd=folder)
    call("env/bin/pip", "install", "--quiet", request.param(folder), cwd=folder)
    return folder / "env"


@pytest.fixture
def installed(environment, tmp_path):
    def run(*arguments):
        command = environment / "bin/kvaudit", *arguments
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run


def test_it_is_typed_and_licensed_and_brings_no_torch(environment):
    (packages,) = environment.glob("lib/*/site-packages")
    assert (packages / "kvaudit/py.typed").exists()
    assert list(packages.glob("kvaudit-*.dist-info/licenses/LICENSE"))
    assert not (packages / "torch").exists()


def test_it_scans_migrates_and_checks(installed, tmp_path):
    scan = installed("scan", CAPTURE / "store", *EVIDENCE, "--format", "json")
    assert (scan.returncode, json.loads(scan.stdout)["entries"]["shared"]) == (1, 4)
    page = installed("scan", CAPTURE / "store", *EVIDENCE, "--format", "html")
    assert "<svg" in page.stdout
    upgrade = "--to", "vllm@0.31", "--trust-log", "--out", "new"
    assert installed("migrate", CAPTURE / "store", *EVIDENCE, *upgrade).returncode == 0
    names = {str(path.relative_to(tmp_path / "new")) for path in tmp_path.rglob("*.bin")}
    assert names == set(MIGRATIONS[CAPTURE.name]["result"])
    assert installed("verify", "new", *EVIDENCE).returncode == 0
    assert installed("check", "vllm@0.31").returncode == 0
    assert installed("demo").returncode == 0


@pytest.mark.parametrize(
    ("option", "extra"), [("--model", "model"), ("--tokenizer", "model"), ("--scheduler", "dask")]
)
def test_a_missing_extra_is_named_in_one_line(installed, option, extra):
    run = installed("verify", CAPTURE / "store", *EVIDENCE, option, "absent")
    (line,) = run.stderr.splitlines()
    assert (run.returncode, f"`{extra}` extra" in line) == (2, True)
