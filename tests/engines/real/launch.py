"""Run code against an installed engine release, in a process of its own."""

import json
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.engines.real.install import ENGINES, INSTALLED, PYTHON, REPOSITORY, release_folder

TIMEOUT_SECONDS = 900
PRIVATE = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
"""Keeps an engine on the loopback interface, and from reporting its use."""
KEEP_BYTECODE = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(ENGINES / "bytecode")}
"""Compiling an engine's modules takes longer than running a test on it."""


def require(distribution, release):
    """Skip the test unless this release is installed."""
    if not (INSTALLED.exists() and release_folder(distribution, release).exists()):
        pytest.skip(f"{distribution} {release} is not under .engines/: run `make test-engines`")


def python_with(folder, *releases):
    """Write a program in `folder` that acts as the Python of an environment with these releases.

    Each is `DISTRIBUTION-RELEASE`. Bytecode and SGLang's compiled hash are kept in `.engines/`.
    """
    path = []
    for name in releases:
        distribution, release = name.split("-")
        require(distribution, release)
        path.append(release_folder(distribution, release))
        if distribution == "sglang":
            path.append(Path(__file__).with_name("without_gpu_packages"))
    environment = PRIVATE | KEEP_BYTECODE
    environment |= {
        "PATH": f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(map(str, [*path, REPOSITORY])),
        "TORCH_EXTENSIONS_DIR": ENGINES / "extensions" / releases[0],
    }
    command = ["env", *(f"{name}={value}" for name, value in environment.items()), str(PYTHON)]
    program = folder / "python"
    program.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    program.chmod(0o755)
    return str(program)


def run_python(distribution, release, *arguments, cwd=None, environment=None, beside=()):
    """Run Python where the release, those `beside` it and `tests` can be imported.

    Returns what it printed.
    """
    releases = [(distribution, release), *(name.split("-") for name in beside)]
    for each in releases:
        require(*each)
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
    folders = [release_folder(*each) for each in releases]
    search_path = os.pathsep.join(map(str, [*folders, REPOSITORY]))
    with tempfile.TemporaryDirectory() as scratch:
        own = {"PYTHONPATH": search_path, "TMPDIR": scratch, "XDG_CACHE_HOME": scratch}
        # vLLM inspects a model's class in a second process, unless it has the answer here.
        own["VLLM_CACHE_ROOT"] = str(ENGINES / "cache" / f"{distribution}-{release}")
        finished = subprocess.run(
            [PYTHON, *arguments],
            cwd=cwd,
            env=inherited | KEEP_BYTECODE | own | (environment or {}) | PRIVATE,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
    if finished.returncode != 0:
        output = finished.stdout + finished.stderr
        pytest.fail(f"{distribution} {release} exited {finished.returncode}:\n{output}", False)
    return finished.stdout


def serve_with_vllm(release, requests, *, cwd, environment=None, beside=(), **options):
    """Start vLLM, serve request-log records in order, and stop it.

    Model and adapter paths are relative to `cwd`, and `options` are those of `vllm_engine.Engine`.
    Returns `{"cached_tokens", "output_tokens"}` for each request.
    """
    with tempfile.TemporaryDirectory() as scratch:
        job, answers = Path(scratch, "job.json"), Path(scratch, "answers.json")
        job.write_text(json.dumps({"options": options, "requests": requests}, default=os.fspath))
        arguments = ("-m", "tests.engines.real.vllm_engine", job, answers)
        run_python("vllm", release, *arguments, cwd=cwd, environment=environment, beside=beside)
        return json.loads(answers.read_text())
