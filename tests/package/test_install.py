"""A wheel and a git install do the main job away from the checkout, with no extra.

They do so with and without a compiler. So does a wheel with the lowest version of each
dependency that `pyproject.toml` allows.
"""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from email import message_from_bytes

import pytest
import zstandard
from packaging.requirements import Requirement

from kvaudit.pipeline.workers import WORTH_A_POOL
from tests.captures import CAPTURES, FIXTURES, MIGRATIONS, store_and_log
from tests.engines.vllm.tap import stand_in
from tests.probes.server.deployment import Deployment, listening

pytestmark = pytest.mark.package

ROOT = FIXTURES.parent
CAPTURE = CAPTURES / "vllm-0.30-store"
EVIDENCE = "--requests", CAPTURE / "requests.jsonl"


def call(*command, cwd):
    subprocess.run(command, cwd=cwd, check=True)


def source(folder):
    """A copy with nothing built in it."""
    copy, built = folder / "source", shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "kvaudit", copy / "kvaudit", ignore=built)
    for name in ("LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, copy)
    return copy


def wheel(folder):
    call(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", source(folder), cwd=folder)
    return list(folder.glob("*.whl"))


def lowest_versions(folder):
    """pip refuses a bound that does not exist, or that another dependency rules out."""
    (built,) = wheel(folder)
    with zipfile.ZipFile(built) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
        declared = message_from_bytes(archive.read(name)).get_all("Requires-Dist")
    pins = []
    for requirement in map(Requirement, declared):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            (lowest,) = (each.version for each in requirement.specifier if each.operator == ">=")
            pins.append(f"{requirement.name}=={lowest}")
    return [built, *pins]


def git_url(folder):
    repository = source(folder)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-q", "--no-gpg-sign", "-m", "."]):
        call(*git, *arguments, cwd=repository)
    return [f"git+{repository.as_uri()}"]


WAYS = [(way, compiler) for way in (wheel, git_url) for compiler in (True, False)]


@pytest.fixture(
    scope="module",
    params=[*WAYS, (lowest_versions, True)],
    ids=lambda each: each[0].__name__ + ("" if each[1] else " without a compiler"),
)
def way(request):
    return request.param


@pytest.fixture(scope="module")
def environment(way, tmp_path_factory):
    (what, has_compiler), folder = way, tmp_path_factory.mktemp("install")
    call(sys.executable, "-m", "venv", "env", cwd=folder)
    with pytest.MonkeyPatch.context() as patch:
        if not has_compiler:
            patch.setenv("CC", "/no/compiler")
        call("env/bin/pip", "install", "--quiet", *what(folder), cwd=folder)
    return folder / "env"


@pytest.fixture
def installed(environment, tmp_path):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*arguments):
        command = environment / "bin/kvaudit", *arguments
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)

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


def test_the_version_says_whether_the_extension_was_built(installed, way):
    assert ("with the C extension" if way[1] else "plain Python") in installed("--version").stdout


def test_it_checks_a_server(installed):
    with listening(Deployment(namespace=lambda call, _: call.model)) as url:
        run = installed("check", "--server", url)
    assert (run.returncode, "field-dropped" in run.stdout) == (1, True)


TAP = """
import json, sys
from importlib.metadata import entry_points
import stand_in

sys.modules.update(stand_in.modules())
entry_points(group="vllm.general_plugins")["kvaudit"].load()()
scheduler = sys.modules["vllm.v1.core.sched.scheduler"].Scheduler()
for line in sys.stdin:
    scheduler.add_request(request := stand_in.request(json.loads(line)))
    scheduler._free_request(request)
scheduler.shutdown()
"""


def test_vllm_can_find_the_tap_and_its_ledger_explains_the_store(environment, installed, tmp_path):
    shutil.copy(stand_in.__file__, tmp_path)
    command, log = [environment / "bin/python", "-c", TAP], EVIDENCE[1].read_bytes()
    subprocess.run(command, cwd=tmp_path, env={"KVAUDIT_TAP": "ledgers"}, input=log, check=True)
    scan = installed("scan", CAPTURE / "store", "--requests", "ledgers", "--format", "json")
    assert json.loads(scan.stdout)["entries"].items() >= MIGRATIONS[CAPTURE.name]["entries"].items()


def test_help_and_usage_errors(installed):
    for command in ((), ("scan",), ("migrate",), ("check",), ("record",)):
        run = installed(*command, "--help")
        assert (run.returncode, "Usage" in run.stdout) == (0, True), run.stderr
    for mistake in (("migrate",), ("scan", "--nothing"), ("scan", ".", "--format", "nothing")):
        assert installed(*mistake).returncode == 2


def test_each_dependency_does_its_job(installed, tmp_path):
    """An L2 store needs blake3, and a log of this size starts the workers."""
    store, _, log = store_and_log("lmcache-0.4.3-l2")
    lines = log.read_bytes().replace(b"\n", b" " * (WORTH_A_POOL // 8) + b"\n")
    (tmp_path / "log").write_bytes(lines)
    (tmp_path / "log.zst").write_bytes(zstandard.compress(log.read_bytes()))
    (tmp_path / "short").write_bytes(b" \n" * 1000 + lines)  # which goes to processes, not threads
    for name in ("log", "short", "log.zst"):
        run = installed("scan", store, "--requests", name, "--jobs", "2", "--format", "json")
        assert json.loads(run.stdout)["entries"]["unknown"] == 0
    recording = installed("scan", FIXTURES / "recordings/version-1.kvrec", "--format", "json")
    assert json.loads(recording.stdout)["entries"]["total"]
    assert installed("check", "vllm@0.31:algo=xxhash_cbor,seed=0").returncode == 0


@pytest.mark.parametrize(
    ("option", "extra"), [("--model", "model"), ("--tokenizer", "model"), ("--scheduler", "dask")]
)
def test_a_missing_extra_is_named_in_one_line(installed, option, extra):
    run = installed("verify", CAPTURE / "store", *EVIDENCE, option, "absent")
    (line,) = run.stderr.splitlines()
    assert (run.returncode, f"`{extra}` extra" in line) == (2, True)
