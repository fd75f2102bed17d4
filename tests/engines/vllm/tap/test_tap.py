"""The tap on a stand-in scheduler, which serves the requests that real vLLM wrote a store for."""

import errno
import json
import logging
import os
import subprocess
import sys
import threading
from array import array
from pathlib import Path
from types import SimpleNamespace

import pytest

import kvaudit
from kvaudit.core import kernel
from kvaudit.evidence.ledger import writer
from tests.captures import FIXTURES, MIGRATIONS, read_lines, store_and_log, truth
from tests.engines.vllm.tap import stand_in
from tests.engines.vllm.tap.stand_in import request, serve

STORE, _, LOG = store_and_log("vllm-0.30-store")
ROWS, WANTED = read_lines(LOG), MIGRATIONS["vllm-0.30-store"]
TRUTH = truth("vllm-0.30-store")
FOLDER = Path("tap")
TOKENS = list(range(900, 940))
ACME = next(row for row in ROWS if row["lora_name"] == "acme")


@pytest.fixture(autouse=True)
def engine(tmp_path, monkeypatch, no_syncs):
    """Starts a scheduler with the tap."""
    monkeypatch.chdir(tmp_path)
    for name in ("KVAUDIT_TAP_KEY", "KVAUDIT_TAP_TOKENS", "PYTHONHASHSEED"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("KVAUDIT_TAP", str(tmp_path / FOLDER))
    monkeypatch.setattr(os, "fsync", lambda _: None)

    def start(rows=(), **options):
        for name, module in stand_in.modules(**options).items():
            monkeypatch.setitem(sys.modules, name, module)
        scheduler = stand_in.start()
        for row in rows:
            serve(scheduler, request(row))
        assert scheduler.shutdown() == "stopped"
        return scheduler

    return start


def files():
    return sorted(FOLDER.glob("*.jsonl"))


def records():
    return [line for file in files() for line in read_lines(file) if "prompt_tokens" in line]


def scan(**options):
    return kvaudit.scan(STORE, requests=FOLDER, **options)


def migrate(out="new", to="vllm@0.31"):
    kvaudit.migrate(STORE, requests=FOLDER, to_scheme=to, trust_log=True, out=out)
    return {str(page.relative_to(out)) for page in Path(out).rglob("*.bin")}


def test_the_store_is_migrated_from_the_ledger_alone(engine):
    scheduler = engine()
    for row, fact in zip(ROWS, TRUTH["requests"], strict=True):
        serve(scheduler, request(row, fact["cached_tokens"]))
    scheduler.shutdown()
    assert WANTED["entries"].items() <= scan().entries.items()
    assert migrate() == set(WANTED["result"])
    observed = [each for each in scan().exposures if each.basis == "observed"]
    assert sum(each.requests for each in observed) == len(TRUTH["cross_namespace_requests"])
    (file,) = files()
    assert "tenant-red" not in file.read_text()
    assert not any("tokens" in record for record in records())
    assert not any(path.stat().st_mode & 0o077 for path in (FOLDER, *FOLDER.iterdir()))


def test_unset_it_patches_nothing_and_imports_only_the_standard_library():
    program = (
        "import sys; before = set(sys.modules)\n"
        "from kvaudit.engines.vllm.tap import register; register()\n"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    )
    environment = {"PYTHONPATH": str(FIXTURES.parent)}
    imported = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert set(imported.split()) - sys.stdlib_module_names == {"kvaudit"}


def test_loading_it_twice_counts_each_request_once(engine):
    engine()
    scheduler = stand_in.start()
    serve(scheduler, request(ROWS[0]))
    scheduler.shutdown()
    assert [len(read_lines(file)) for file in files()] == [3]


def test_processes_share_a_folder_and_are_killed_under_load():
    processes = []
    for number in range(3):
        Path(f"{number}").write_text("\n".join(map(json.dumps, ROWS[number::3])))
        command = [sys.executable, "-m", stand_in.__name__, f"{number}"]
        environment = os.environ | {"PYTHONPATH": str(FIXTURES.parent)}
        processes.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE))
    for process in processes:
        with process:
            said = process.stdout.readline()
            process.kill()
        assert said == b"under load\n"
    assert len(files()) == 3
    assert migrate() == set(WANTED["result"])


def test_abort_preemption_and_streamed_input(engine):
    scheduler = engine()
    aborted = request({"tokens": TOKENS[:5]})
    preempted = request({"tokens": TOKENS}, cached=16, num_preemptions=1)
    streamed = request({"tokens": TOKENS[::-1]}, resumable=True)
    scheduler.add_request(streamed)
    for each in (aborted, preempted, streamed):
        serve(scheduler, each)
    scheduler.shutdown()
    assert [(each["n"], each.get("cached_tokens")) for each in records()] == [
        (2, 0),
        (3, None),
        (1, None),
    ]
    result = kvaudit.scan(requests=FOLDER)
    assert (result.verdict, result.requests, result.entries["total"]) == ("clean", 3, 4)


def test_an_adapter_that_is_loaded_later(engine):
    late = {"lora_name": "late", "lora_path": "/late", "lora_id": 9}
    engine([{"tokens": TOKENS, "salt": "late"}, {"tokens": TOKENS, **late}])
    result = kvaudit.scan(requests=FOLDER)
    assert (result.entries["shared"], result.findings[0].namespaces[1]) == (1, "adapter late")


@pytest.mark.parametrize("end", [b"", b'{"n":16,"time":1', b'{"n'])
def test_an_unfinished_request_that_meets_no_other_costs_nothing(engine, end):
    engine(ROWS).add_request(request({"tokens": TOKENS, "salt": "tenant-red"}))
    with files()[0].open("ab") as file:
        file.write(end)
    assert any(note.startswith("Unfinished requests: 1 ") for note in scan().notes)
    assert migrate() == set(WANTED["result"])


def test_an_unfinished_request_that_meets_another_costs_both(engine):
    """The adapter's own requests look sound. The salt's may have poisoned any of them."""
    rows = [row for row in ROWS if row["lora_name"] in ("acme", None) and not row["salt"]]
    scheduler = engine(rows)
    before = scan(min_coverage=0, entries="before")
    scheduler.add_request(request({"tokens": TOKENS, "salt": "acme"}))
    after = scan(min_coverage=0, entries="after")
    assert (before.verdict, after.verdict) == ("clean", "findings")
    acmes = {key.hex() for row in rows if row["lora_name"] for key in request(row).block_hashes}
    pairs = zip(read_lines(Path("before")), read_lines(Path("after")), strict=True)
    changed = {new["key"]: new["action"] for old, new in pairs if old != new}
    assert changed == dict.fromkeys(acmes, "invalidate")

    Path("salts").write_text("acme\n")
    removal = kvaudit.invalidate(STORE, requests=FOLDER, salt_files="salts", dry_run=True)
    assert removal.actions["invalidate"] == len(acmes)


def test_an_unfinished_request_with_media_is_a_gap(engine):
    engine(ROWS).add_request(request({"tokens": TOKENS}, mm_features=["an image"]))
    with pytest.raises(kvaudit.NotEnoughEvidence, match="gap"):
        migrate()


@pytest.mark.parametrize("room", [0, 30], ids=["full", "almost full"])
def test_a_full_disk_fails_no_request_and_is_a_gap(engine, monkeypatch, caplog, room):
    scheduler, write = engine(ROWS[:5]), os.write

    def full(descriptor, data):
        if room:
            return write(descriptor, data[:room])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(writer, "os", SimpleNamespace(**vars(os) | {"write": full}))
        for row in ROWS[5:8]:
            serve(scheduler, request(row))
        scheduler.shutdown()
    for row in ROWS[8:]:
        serve(scheduler, request(row))
    scheduler.shutdown()
    assert scan().requests == len(ROWS) - 3
    with pytest.raises(kvaudit.NotEnoughEvidence, match=r"gap\. Requests without a record: 3,"):
        migrate()
    assert [each.levelno for each in caplog.records] == [logging.ERROR]


def test_a_stuck_writer_blocks_no_request_and_is_a_gap(engine, monkeypatch):
    scheduler, released = engine(ROWS), threading.Event()
    monkeypatch.setattr(writer, "MAX_QUEUED_TOKENS", 1000)
    monkeypatch.setattr(writer.Writer, "_write", lambda *_: released.wait())
    for _ in range(30):
        serve(scheduler, request({"tokens": TOKENS}))
    released.set()
    assert any("gap" in doubt for doubt in scan().doubts)


def test_a_request_that_it_cannot_read_is_a_gap(engine, caplog):
    serve(engine(ROWS), SimpleNamespace(request_id="of a later vLLM"))
    assert any("gap" in doubt for doubt in scan().doubts)
    assert "AttributeError" in caplog.text


def test_if_it_cannot_start_it_says_so_once(engine, caplog):
    FOLDER.write_text("a file")
    engine(ROWS)
    assert [each.levelno for each in caplog.records] == [logging.ERROR]


def test_files_roll_over_and_each_takes_its_own_records(engine, monkeypatch):
    monkeypatch.setenv("KVAUDIT_TAP_FILE_BYTES", "800")
    scheduler, running = engine(), list(map(request, ROWS))
    for each in running:
        scheduler.add_request(each)
    for each in reversed(running):
        scheduler._free_request(each)
    scheduler.shutdown()
    assert len(files()) > 2
    for header, *lines in map(read_lines, files()):
        assert sorted(line["n"] for line in lines) == sorted(
            [*range(1, header["requests"] + 1)] * 2
        )
    assert migrate() == set(WANTED["result"])


@pytest.mark.parametrize("to", ["vllm@0.30", "vllm@0.31"])
def test_keys_that_kvaudit_does_not_compute_are_never_carried(engine, to):
    """The tokens do not give the engine's keys, as with prompt embeddings."""
    scheduler = engine()
    for row in ROWS:
        each = request(row)
        if row["salt"] == "tenant-red":
            each.all_token_ids[:] = [0] * len(each.all_token_ids)
        serve(scheduler, each)
    scheduler.shutdown()
    reds = {key for row in ROWS if row["salt"] == "tenant-red" for key in request(row).block_hashes}
    assert scan().entries["unknown"] == 0
    assert len(migrate(to=to)) == WANTED["entries"]["sound"] - len(reds) < 17


def write_store(keys):
    for key in map(bytes.hex, keys):
        page = Path(f"store/model_0123456789ab_r0/{key[:3]}/{key[3:5]}_g0/{key}.bin")
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_bytes(b"page")


def test_random_roots(engine):
    """Two starts of a release without a fixed root. Only in the first do two requests collide."""
    rows = [{**ACME, "tokens": TOKENS, "output_tokens": []}, {"tokens": TOKENS, "salt": "acme"}]
    for root, served in ((b"a" * 32, rows), (b"b" * 32, rows[:1])):
        engine(served, release="0.28.0", root=root)
        write_store(key for row in served for key in request(row).block_hashes)
        assert not any(root.hex() in file.read_text() for file in files())
    result = kvaudit.migrate(
        "store", requests=FOLDER, to_scheme="vllm@0.31", trust_log=True, out="new"
    )
    assert (result.from_scheme, result.actions["rekey"]) == ("vllm-0.19", 2)
    assert [result.entries[name] for name in ("sound", "shared", "tainted")] == [2, 1, 2]
    with pytest.raises(kvaudit.NotEnoughEvidence, match="random root"):
        kvaudit.migrate("store", requests=FOLDER, to_scheme="vllm@0.28", dry_run=True)
    beside_a_log = kvaudit.scan("store", requests=[FOLDER, LOG])
    assert any("at random" in doubt for doubt in beside_a_log.doubts)


def test_tokens_in_an_array_are_copied(engine):
    scheduler, each = engine(), request({"tokens": TOKENS})
    each._all_token_ids = array("i", TOKENS)
    serve(scheduler, each)
    del each._all_token_ids[:]
    scheduler.shutdown()
    assert [record.get("unconfirmed") for record in records()] == [None]


def test_with_tokens_it_serves_as_a_log(with_tokens):
    with_tokens(ROWS)
    (FOLDER / "ledger.key").unlink()
    assert [(each["tokens"], each.get("salt")) for each in records()] == [
        (row["tokens"], row["salt"]) for row in ROWS
    ]
    other = "vllm@0.31:algo=sha256_cbor"
    for name, evidence in (("log", LOG), ("ledger", FOLDER)):
        kvaudit.scan(STORE, requests=evidence, to_scheme=other, entries=name)
    assert Path("ledger").read_text() == Path("log").read_text()
    converted = kvaudit.ledger("vllm@0.30", requests=FOLDER, block_size=16, output="converted")
    assert converted.requests == len(ROWS)


@pytest.fixture
def with_tokens(engine, monkeypatch):
    monkeypatch.setenv("KVAUDIT_TAP_TOKENS", "1")
    return engine


def test_with_tokens_it_can_be_hashed(with_tokens, kvaudit):
    scheduler, command = with_tokens(ROWS), ("hash", "vllm@0.30", "--block-size", 16, "--requests")
    wanted, got = kvaudit(*command, LOG), kvaudit(*command, FOLDER)
    assert (got.code, got.out, got.err) == (0, wanted.out, "")
    scheduler.add_request(request({"tokens": TOKENS}))
    got = kvaudit(*command, FOLDER)
    assert (got.code, got.out) == (3, wanted.out)


def test_with_tokens_it_selects_prompts(with_tokens):
    reds = [row for row in ROWS if row["salt"] == "tenant-red"]
    with_tokens(reds)
    Path("reds").write_text("\n".join(map(json.dumps, reds)))
    wanted, got = (
        kvaudit.invalidate(STORE, requests=LOG, prompts=each, dry_run=True)
        for each in ("reds", FOLDER)
    )
    assert (got.actions, got.prompts, got.doubts) == (wanted.actions, len(reds), ())


@pytest.mark.parametrize("deleted", ["tokens", "salt"])
def test_without_its_tokens_or_salts_it_is_a_plain_ledger(with_tokens, deleted):
    with_tokens(ROWS)
    header, *lines = read_lines(files()[0])
    for line in lines[len(lines) // 2 :] if deleted == "tokens" else lines:
        line.pop(deleted, None)
    files()[0].write_text("\n".join(map(json.dumps, [header, *lines])))
    assert WANTED["entries"].items() <= scan().entries.items()
    with pytest.raises(kvaudit.NotEnoughEvidence, match="has only keys of"):
        migrate(to="vllm@0.31:algo=sha256_cbor")


def test_streamed_input_is_unfinished_in_any_order_of_lines(engine):
    scheduler = engine()
    serve(scheduler, request({"tokens": TOKENS}, resumable=True))
    scheduler.shutdown()
    header, *lines = files()[0].read_text().splitlines()
    files()[0].write_text("\n".join([header, *lines[::-1]]))
    assert any("Unfinished requests: 1 " in note for note in kvaudit.scan(requests=FOLDER).notes)


@pytest.mark.parametrize("salt", ["acme", "another", "", None])
@pytest.mark.parametrize("adapter", [{}, ACME], ids=["base", "adapter"])
def test_an_admission_has_the_scope_of_its_record(engine, salt, adapter):
    engine([{**adapter, "tokens": TOKENS, "salt": each} for each in ("first", salt)])
    admission, record = (line["scope"] for line in read_lines(files()[0]) if line.get("n") == 2)
    assert admission == record | {"trials": []}


@pytest.mark.skipif(not kernel.IN_USE, reason="needs the C extension")
def test_the_c_extension_hashes_in_the_writers_thread(engine, monkeypatch):
    """It releases the GIL, so the scheduler can go on meanwhile."""
    scheduler, chain, threads = engine(ROWS[:1]), kernel.native.tuple_chain, []

    def watched(*arguments):
        threads.append(threading.current_thread().name)
        return chain(*arguments)

    monkeypatch.setattr(kernel.native, "tuple_chain", watched)
    serve(scheduler, request({"tokens": TOKENS * 100, "salt": "tenant-red"}))
    scheduler.shutdown()
    assert set(threads) == {"kvaudit-tap"}
