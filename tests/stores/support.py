"""Stores to scan: copies of real ones, and small ones named by the engines' own vectors."""

import io
import json
import shutil
import zipfile

from tests.captures import CAPTURES, FIXTURES, read_lines


def copy_of(capture, tmp_path):
    """A store that may be changed, and the arguments that give its log."""
    store = shutil.copytree(CAPTURES / capture / "store", tmp_path / "store")
    return store, ("--requests", CAPTURES / capture / "requests.jsonl")


def vectors(file):
    return read_lines(FIXTURES / "vectors" / f"{file}.jsonl")


def write_store(tmp_path, files, requests):
    store, log = tmp_path / "store", tmp_path / "requests.jsonl"
    for name, data in files.items():
        (store / name).parent.mkdir(parents=True, exist_ok=True)
        (store / name).write_bytes(data)
    log.write_text("".join(json.dumps(request) + "\n" for request in requests))
    return store, ("--requests", log)


def plan(kvaudit, tmp_path, *arguments):
    """The run of a scan, and its line for each entry by name."""
    entries = tmp_path / "entries.jsonl"
    entries.unlink(missing_ok=True)
    run = kvaudit("scan", *arguments, "--format", "json", "--entries", entries)
    assert run.code != 2, run.err
    return run, {line["name"]: line for line in read_lines(entries)}


def having(status, lines):
    return {name for name, line in lines.items() if line["status"] == status}


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def cut(path, length):
    path.write_bytes(path.read_bytes()[:length])


def archive(size):
    """The shape of what `torch.save` writes."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as file:
        file.writestr("archive/data/0", bytes(size))
    return data.getvalue()
