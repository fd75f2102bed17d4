"""Installs torch for the tests: `python -m tests.install_torch`.

On Linux, PyPI's torch is a CUDA build of several gigabytes. Without a GPU, this takes the CPU one.
"""

import shutil
import subprocess
import sys

RELEASE = "2.13.0"
CPU_BUILDS = "https://download.pytorch.org/whl/cpu"


def install_torch(python=sys.executable, *, for_gpu=False):
    pip = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
    if for_gpu or sys.platform != "linux":
        subprocess.run([*pip, f"torch=={RELEASE}"], check=True)
    # pip may have the CPU build already, from a mirror or a folder of wheels.
    elif subprocess.run([*pip, f"torch=={RELEASE}+cpu"], capture_output=True).returncode:
        subprocess.run([*pip, f"torch=={RELEASE}+cpu", "--index-url", CPU_BUILDS], check=True)


if __name__ == "__main__":
    install_torch(for_gpu=shutil.which("nvidia-smi") is not None)
