"""What an exported snapshot holds, and what a scan makes of it."""

import tempfile
from pathlib import Path

import kvaudit
from tests.captures import read_lines


def keys_by_status(snapshot, command=kvaudit.verify, **options):
    found = {}
    with tempfile.TemporaryDirectory() as scratch:
        entries = Path(scratch, "entries.jsonl")
        command(snapshot, entries=entries, **options)
        for entry in read_lines(entries):
            found.setdefault(entry["status"], set()).add(entry["key"])
    return found


def pages_of(snapshot):
    """Each line of the index with its page."""
    from safetensors.torch import load_file

    shards = sorted(snapshot.glob("pages-*.safetensors"))
    pages = [page for shard in shards for page in load_file(shard)["kv"]]
    return [(line, pages[line["page"]]) for line in read_lines(snapshot / "index.jsonl")]
