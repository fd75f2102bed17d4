"""Empty stand-ins for the GPU packages that SGLang imports, which weigh several gigabytes.

Python runs this at start-up when its folder is on `PYTHONPATH`. None of them takes part in a key.
"""

import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import orjson

# These choose their code by what is installed, so they have to look before the stand-ins exist.
import torch._inductor.compile_fx  # noqa: F401
import transformers

PACKAGES = {"decord", "flashinfer", "sgl_kernel", "torchvision", "triton"}


class StandIns:
    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if name.split(".")[0] in PACKAGES else None

    def create_module(self, spec):
        return MagicMock(name=spec.name, __version__="3.7.0")

    def exec_module(self, module):
        pass


def register_again(name, config, exist_ok=False, register=transformers.AutoConfig.register):
    """Each release pins its transformers. A later one already has models that the release adds."""
    register(name, config, exist_ok=True)


transformers.AutoConfig.register = register_again
sys.modules["meteorjson"] = orjson  # SGLang 1.0.1 imports this name, and orjson does the job.
sys.meta_path.append(StandIns())
