"""Imports point one way, and heavy ones wait."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import kvaudit
from tests.captures import CAPTURES

SOURCE = Path(kvaudit.__file__).parent
LAYERS = [
    *("core", "files", "schemes", "evidence", "stores", "audit", "probes", "migration"),
    *("recompute", "engines", "runtime", "pipeline", "api", "report", "testing", "demo"),
    *("integrations", "cli"),
]
ON_CORE_ALONE = {"files", "schemes", "audit", "recompute"}
STORE = CAPTURES / "vllm-0.30-store"


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = path.relative_to(SOURCE.parent).parts[: -node.level] if node.level else ()
            module = ".".join(filter(None, (*above, node.module)))
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_every_package_has_a_layer():
    assert {path.stem for path in SOURCE.glob("[!_.]*") if path.name != "py.typed"} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_package_imports_only_the_packages_listed_before_it(layer):
    below = ["core"] if layer in ON_CORE_ALONE else LAYERS[: LAYERS.index(layer)]
    modules = [*SOURCE.glob(f"{layer}.py"), *SOURCE.glob(f"{layer}/**/*.py")]
    upward = [
        (str(path.relative_to(SOURCE)), name)
        for path in modules
        for name in imported_by(path)
        if name.startswith("kvaudit.") and name.split(".")[1] not in (layer, *below)
    ]
    assert modules
    assert upward == []


def test_no_modules_import_each_other():
    """The top package is left out: it imports each name on first use."""
    files = {
        ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in SOURCE.rglob("*.py")
    }
    del files["kvaudit"]
    graph = {
        module: {name if name in files else name.rpartition(".")[0] for name in imported_by(path)}
        for module, path in files.items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("kvaudit.pipeline.judge") < order.index("kvaudit.api")


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], {"numpy", "msgspec"}),
        (
            ["scan", STORE / "store", "--requests", STORE / "requests.jsonl"],
            {"torch", "transformers", "distributed", "zmq", "loky"},
        ),
    ],
    ids=["help", "scan"],
)
def test_a_command_imports_nothing_heavy_that_it_does_not_need(arguments, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "kvaudit", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in imported
    assert imported & unwanted == set()
