"""A new engine is one folder and one line in the catalog. Every command then works on it."""

import json
import os
from pathlib import Path

import pytest

from kvaudit.engines import catalog
from tests.engines.toy import toyserve
from tests.stores.support import having, plan

ROW = "tests.engines.toy.engine:ENGINE"
REQUESTS = [
    {"tokens": [1, 2, 3, 4], "salt": "alice"},
    {"tokens": [1, 2, 3, 4, 5, 6, 7, 8], "salt": "bob"},
    {"tokens": [9, 9, 9, 9, 8, 8, 8, 8], "salt": "bob"},
]


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(catalog.ENGINES, "toy", ROW)


@pytest.fixture
def store(tmp_path):
    """What release 1 stored, and the arguments that give its log. Its events are beside it."""
    (tmp_path / "events").write_text(toyserve.serve(1, REQUESTS, 4, tmp_path / "store"))
    (tmp_path / "log").write_text("".join(json.dumps(request) + "\n" for request in REQUESTS))
    return tmp_path / "store", "--requests", tmp_path / "log"


def keys(release, request):
    return list(toyserve.page_keys(release, request["tokens"], request["salt"], 4))


@pytest.mark.parametrize("target", ["store", "listing", "events"])
def test_scan(kvaudit, tmp_path, store, target):
    (tmp_path / "listing").write_text("\n".join(map(str, store[0].iterdir())))
    run, lines = plan(kvaudit, tmp_path, tmp_path / target, *store[1:])
    assert (run.code, run.json["from"], run.json["to"]) == (1, "toy-1", "toy-2")
    status = {line["key"]: line["status"] for line in lines.values()}
    assert [status[key] for key in keys(1, REQUESTS[1])] == ["shared", "tainted"]
    assert len(having("sound", lines)) == 2


def test_migrate(kvaudit, tmp_path, store):
    run = kvaudit("migrate", *store, "--to", "toy@2.0", "--trust-log", "--out", tmp_path / "new")
    assert run.code == 0
    toyserve.serve(2, REQUESTS[2:], 4, tmp_path / "cold")
    new, cold = ({f.name: f.read_text() for f in (tmp_path / n).iterdir()} for n in ("new", "cold"))
    assert new == cold


def test_hash(kvaudit, store):
    run = kvaudit("hash", "toy@2.0", *store[1:], "--block-size", 4)
    printed = [json.loads(line)["keys"] for line in run.out.splitlines()]
    assert printed == [keys(2, request) for request in REQUESTS]


def test_schemes(kvaudit):
    *_, toy = kvaudit("schemes", "--format", "json").json["engines"]
    assert [scheme["name"] for scheme in toy["schemes"]] == ["toy-2", "toy-1"]
    assert catalog.scheme_label("toy-1") == "toy-1 (Toy 1.0)"


def test_check(kvaudit, tmp_path, monkeypatch):
    # `check` also starts fresh processes. They need the line that the catalog has for real engines.
    line = f"from kvaudit.engines.catalog import ENGINES; ENGINES['toy'] = {ROW!r}"
    (tmp_path / "sitecustomize.py").write_text(line)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{Path(__file__).parents[3]}")
    run = kvaudit("check", "toy-1", "--format", "json")
    rules = {finding["rule"] for finding in run.json["findings"]}
    assert (run.code, rules) == (1, {"namespace-collision"})


def test_check_installed(kvaudit):
    run = kvaudit("check", "--installed", "toy", "--format", "json")
    assert (run.code, run.json["equals"]) == (0, ["toy-2"])
