"""Install real engine releases under `.engines/`: `python -m tests.engines.real.install`.

Arguments such as `vllm-0.36.0` install only those releases, and only what they import.

The published wheels are CUDA builds, but their Python code runs on a CPU. So all releases share
one virtual environment, and each is a folder to put on `PYTHONPATH`.
"""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from tests.install_torch import RELEASE as TORCH
from tests.install_torch import install_torch

RELEASES = {
    "vllm": ("0.30.0", "0.31.0", "0.35.0", "0.36.0"),
    "sglang": ("0.5.19", "0.5.23", "1.0.1"),
    "lmcache": ("0.5.6",),
}
"""The releases of each distribution. What a new one imports goes in `requirements/`."""

LITELLM_RELEASE = "1.108.22"
WITHOUT_DEPENDENCIES = (  # Resolving theirs would bring in Triton and another torch.
    "apache-tvm-ffi==0.1.11",
    "compressed-tensors==0.20.1",
    "diskcache",
    "gguf",
    "loguru",
    "xgrammar==0.2.9",
)
UNPACKED_SUFFIXES = {"vllm": (".py", ".pyi", ".jinja", "/METADATA", "/entry_points.txt")}
"""Leaves out vLLM's kernels, which are most of its wheel. The other wheels are unpacked whole."""

REPOSITORY = Path(__file__).resolve().parents[3]
ENGINES = REPOSITORY / ".engines"
PYTHON = ENGINES / "venv/bin/python"
INSTALLED = ENGINES / "venv/installed.txt"
LITELLM = ENGINES / "litellm/bin/litellm"
"""It pins its dependencies, so it has an environment of its own."""
REQUIREMENTS = Path(__file__).with_name("requirements")


def release_folder(distribution, release):
    return ENGINES / f"{distribution}-{release}"


def pip(*arguments, python=PYTHON):
    options = ("--quiet", "--disable-pip-version-check")
    subprocess.run([python, "-m", "pip", *options, *arguments], check=True)


def install_environment(*, only_vllm):
    files = [REQUIREMENTS / "vllm.txt", *([] if only_vllm else [REQUIREMENTS / "all.txt"])]
    wanted = "\n".join(
        [f"torch=={TORCH}", *WITHOUT_DEPENDENCIES, *(file.read_text() for file in files)]
    )
    if INSTALLED.exists() and INSTALLED.read_text().startswith(wanted):
        return
    print("Installing the engines' environment", flush=True)
    subprocess.run([sys.executable, "-m", "venv", ENGINES / "venv"], check=True)
    install_torch(PYTHON)
    pip("install", "--no-compile", "--requirement", files[-1])
    pip("install", "--no-compile", "--no-deps", *WITHOUT_DEPENDENCIES)
    INSTALLED.write_text(wanted)


def install_release(distribution, release):
    folder = release_folder(distribution, release)
    if folder.exists():
        return
    print(f"Unpacking {distribution} {release}", flush=True)
    with tempfile.TemporaryDirectory(dir=ENGINES) as scratch:
        wheel_only = ("--no-deps", "--no-cache-dir", "--only-binary", ":all:")
        pip("download", *wheel_only, "--dest", scratch, f"{distribution}=={release}")
        (wheel,) = Path(scratch).glob("*.whl")
        unpacked = Path(scratch, "unpacked")
        with zipfile.ZipFile(wheel) as archive:
            suffixes = UNPACKED_SUFFIXES.get(distribution, "")
            names = [name for name in archive.namelist() if name.endswith(suffixes)]
            archive.extractall(unpacked, names)
        shutil.move(unpacked, folder)


def install_litellm():
    if not LITELLM.exists():
        print(f"Installing LiteLLM {LITELLM_RELEASE}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", LITELLM.parents[1]], check=True)
        wanted = f"litellm[proxy]=={LITELLM_RELEASE}"
        pip("install", "--no-compile", wanted, python=LITELLM.with_name("python"))


if __name__ == "__main__":
    every = [f"{name}-{release}" for name, releases in RELEASES.items() for release in releases]
    chosen = sys.argv[1:] or every
    install_environment(only_vllm=all(name.startswith("vllm-") for name in chosen))
    for name in chosen:
        install_release(*name.split("-"))
    if not sys.argv[1:]:
        install_litellm()
