"""Small caches, built from request records. Only keys and sizes matter, so no model runs."""

import json
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import kvaudit

BLOCK = 4
PAGE_BYTES = 64
STORE = "demo_model_0123456789ab"

# vLLM up to 0.30 gives these two the same first block.
SQL_ADAPTER = {"lora_id": 1, "lora_name": "sql", "lora_path": "/adapters/sql"}
SQL_SALT = {"salt": "sql"}


def request(scope, *blocks, **fields):
    """A log record with one block for each number. Equal numbers give equal tokens."""
    tokens = [100 * number + slot for number in blocks for slot in range(BLOCK)]
    return {"tokens": tokens, **scope, **fields}


def keys(scheme, record, block_size=BLOCK, parent=None):
    parent = parent and bytes.fromhex(parent)
    chain = kvaudit.get_scheme(scheme).keys(kvaudit.Request.of(record), block_size, parent)
    return [key.hex() for key in chain]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def vllm_name(key, rank=0):
    return f"{STORE}_r{rank}/{key[:3]}/{key[3:5]}_g0/{key}.bin"


def write_page(store, key, rank=0, size=PAGE_BYTES):
    """The page begins with its key, so a test can tell where a migration put it."""
    path = store / vllm_name(key, rank)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes.fromhex(key).ljust(size, b"\0")[:size])


def write_store(store, scheme, requests, *, ranks=1, block_size=BLOCK, evicted=()):
    """Adds what vLLM stores for the requests. There is no config.json to give the block size."""
    store.mkdir(exist_ok=True)
    for key in {key for record in requests for key in keys(scheme, record, block_size)}:
        for rank in range(0 if key in evicted else ranks):
            write_page(store, key, rank)
    return store


def write_l2(store, requests, *, chunk=BLOCK, model="m", scheme="lmcache-mp-0.4.7"):
    """Adds what LMCache's L2 stores for the requests. Returns each request's files."""
    store.mkdir(exist_ok=True)
    chains = []
    for record in requests:
        salt = f"@{record['salt']}" if record.get("salt") else ""
        chain = keys(scheme, record, chunk)
        chains.append([store / f"{model}@0x01000100@0@{key}{salt}.data" for key in chain])
        for path in chains[-1]:
            path.write_bytes(path.name.encode()[:PAGE_BYTES])
    return chains


def stored_pages(store):
    """By each file's key, the key that its page was written under."""
    return {path.stem: path.read_bytes().hex()[: len(path.stem)] for path in store.rglob("*.bin")}


def index_lines(scheme, requests, *, foreign=False):
    """The index after serving the requests in order: a key's first writer keeps it.

    With `foreign`, lines record their writers, and none is flagged.
    """
    lines = {}
    for record in requests:
        scope = {name: value for name, value in record.items() if name != "tokens"}
        chain = keys(scheme, record)
        for depth, key in enumerate(chain):
            line = {
                "key": key,
                "parent": chain[depth - 1] if depth else None,
                "tokens": record["tokens"][depth * BLOCK :][:BLOCK],
                "scope": scope,
            }
            lines.setdefault(key, line | ({"foreign": False} if foreign else {}))
    return list(lines.values())


def write_index(snapshot, scheme, lines):
    """A snapshot without shards."""
    snapshot.mkdir()
    manifest = {"format": "kvaudit-snapshot", "version": 1, "layout": "HND", "shards": []}
    manifest |= {"scheme": scheme, "block_size": BLOCK}
    (snapshot / "manifest.json").write_text(json.dumps(manifest))
    write_lines(snapshot / "index.jsonl", lines)
    return snapshot


def flipped(key, digit):
    return f"{key[:digit]}{int(key[digit], 16) ^ 1:x}{key[digit + 1 :]}"


@dataclass
class Audit:
    result: kvaudit.ScanResult
    entries: list
    """The lines of `--entries`."""

    def of(self, field, chain):
        """A field of the entries with these keys, on which those of one key must agree."""
        found = [{line[field] for line in self.entries if line["key"] == key} for key in chain]
        assert all(len(values) == 1 for values in found), found
        return [values.pop() for values in found]


def audit(target, log=None, *, command=kvaudit.scan, **options):
    """Runs a command with the records of `log` as its evidence."""
    with TemporaryDirectory() as scratch:
        if log is not None:
            options["requests"] = write_lines(Path(scratch, "requests.jsonl"), log)
        entries = Path(scratch, "entries.jsonl")
        result = command(target, entries=entries, **options)
        return Audit(result, [json.loads(line) for line in entries.read_text().splitlines()])


def migrate(target, log, to_scheme, **options):
    """Migrates to a folder beside the target, whose path is the result's `written`."""
    options.setdefault("out", None if options.get("dry_run") else target.with_name("migrated"))
    return audit(target, log, command=kvaudit.migrate, to_scheme=to_scheme, **options)
