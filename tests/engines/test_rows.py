"""What each engine's row must keep to, and what the catalog makes of the rows."""

import subprocess
import sys
from pathlib import Path

import pytest

from kvaudit.core.errors import InputError
from kvaudit.engines import catalog

ROOT = Path(__file__).parents[2]
ROWS = [catalog.get_engine(name) for name in catalog.ENGINES]


def test_the_catalog_and_the_installed_programs_need_only_the_standard_library():
    modules = ["kvaudit.engines.catalog", *(row.installed.module for row in ROWS if row.installed)]
    command = [sys.executable, "-S", "-E", "-B", "-c", f"import {', '.join(modules)}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_names_agree_and_are_unique():
    assert [row.name for row in ROWS] == list(catalog.ENGINES)
    assert all(row.name in layout.engines for row in ROWS for layout in row.layouts)
    generations = [generation.name for row in ROWS for generation in row.generations]
    assert len(set(generations)) == len(generations)


@pytest.mark.parametrize(
    ("engine", "oldest", "names"),
    [
        ("lmcache", "vllm@0.30", ["vllm-0.29", "vllm-0.31"]),
        ("lmcache-mp", "vllm-0.31:algo=xxhash", ["vllm-0.31"]),
        (None, "vllm@0.36", ["vllm-0.31"]),
        ("sglang", None, []),
    ],
)
def test_the_generations_in_front_of_a_store(engine, oldest, names):
    assert [scheme.name for scheme in catalog.generations_in_front(engine, oldest)] == names


def test_without_a_release_every_generation_may_be_in_front():
    every = catalog.lineage(catalog.get_scheme("vllm-0.31:algo=sha256,seed=0"))
    assert catalog.generations_in_front("lmcache") == every


@pytest.mark.parametrize("oldest", ["sglang@0.5.20", "vllm-example", "vllm@0.1", ""])
def test_what_cannot_be_in_front(oldest):
    with pytest.raises(InputError, match="--engine"):
        catalog.generations_in_front(None, oldest)
