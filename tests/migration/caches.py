"""Small caches of each shape, with the arguments of a command that changes each."""

import itertools
import random
import shutil
from contextlib import contextmanager

import numpy as np
import pytest

from kvaudit import write_snapshot
from kvaudit.migration.journal import runs_of
from tests.captures import CAPTURES, FIXTURES, MIGRATIONS, read_lines
from tests.migration.folders import before_each_write, contents, fill
from tests.migration.power import picture

SALTS = ("tenant-a", "tenant-b")
"""They are spelled out in LMCache's names."""


def snapshot(path, pages_per_shard=12):
    """The poisoned pages come last, so that a migration keeps some shards as they are."""
    lines = read_lines(FIXTURES / "snapshots/untagged/index.jsonl")
    lines.sort(key=lambda line: line["foreign"])
    index = [line | {"page": page, "digest": None} for page, line in enumerate(lines)]
    pool = np.arange(len(lines) * 4, dtype=np.float32).reshape(-1, 4)
    shape = {"block_size": 8, "layout": "opaque", "pages_per_shard": pages_per_shard}
    write_snapshot(path, pool, index, scheme="untagged", **shape)
    return path


def migrated_snapshot(path):
    return "migrate", snapshot(path), "--to", "trtllm-v2-scope"


def invalidated_snapshot(path):
    return "invalidate", snapshot(path, 17), "--adapter", "7"


def migrated_store(path, capture="vllm-0.30-store", each=2):
    """`each` is how many entries are kept, how many rekeyed and how many invalidated."""
    case, files = MIGRATIONS[capture], contents(CAPTURES / capture / "store")
    metadata = {name: files.pop(name) for name in list(files) if name.endswith("config.json")}
    sources = {old: new for new, olds in case["result"].items() for old in olds}
    fates = {name: sources.get(name) and sources[name] == name for name in sorted(files)}
    names = [
        n for fate in (True, False, None) for n in [n for n in fates if fates[n] is fate][:each]
    ]
    pages = {name: random.Random(name).randbytes(len(files[name])) for name in names}
    _vary_modes(fill(path, metadata | pages))
    log = CAPTURES / capture / "requests.jsonl"
    schemes = "--from", case["from"], "--to", case["to"]
    return "migrate", path, "--requests", log, *schemes, "--trust-log"


def store_in_new_folders(path):
    (config,) = (CAPTURES / "vllm-0.35-store/store").glob("*/config.json")
    return *migrated_store(path, each=1), "--to", "vllm@0.35", "--like", config


def salted_store(path):
    capture = CAPTURES / "lmcache-0.5.6-l2"
    shutil.copytree(capture / "store", path)
    salts = path.with_name("salts.txt")
    salts.write_text(f"{SALTS[0]}\n")
    return "invalidate", path, "--requests", capture / "requests.jsonl", "--salt-file", salts


def connector(path):
    """A folder is an entry to this engine, so one that is emptied must go."""
    capture = CAPTURES / "vllm-0.35-example-connector"
    files = contents(capture / "store")
    for folder in sorted({name.partition("/")[0] for name in files})[1:3]:
        shutil.copytree(capture / "store" / folder, path / folder)
    _vary_modes(path)
    return "invalidate", path, "--requests", capture / "requests.jsonl", "--adapter", "sql"


def _vary_modes(root):
    for number, path in enumerate(sorted(root.rglob("*"))):
        path.chmod((0o750, 0o2775, 0o700)[number % 3] if path.is_dir() else 0o640)


def visible(root):
    """What an engine can reach: each path's mode and contents."""
    return {path: value for path, value in picture(root).items() if ".kvaudit" not in path}


def phases(root):
    return [run.phase.value for run in runs_of(root)]


@contextmanager
def interrupted_in(phase, root, after=1):
    """Ctrl-C, once that many files have been moved in that phase."""
    renames = itertools.count()

    def interrupt(operation, *_):
        if operation == "rename" and phase in phases(root) and next(renames) == after:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        before_each_write(patch, interrupt)
        yield
    assert phase in phases(root)
