"""However a file was saved, a command gives the clean file's result."""

import json
import re
import shutil

import pytest

from tests.captures import CAPTURES, FIXTURES, read_lines, store_and_log
from tests.files.forms import ARRANGED, SAVED, jsonl
from tests.stores.support import names_in, plan

STORE, _, LOG = store_and_log("vllm-0.30-store")
STORES = sorted(path.parent.name for path in CAPTURES.glob("*/store"))
EVENTS = CAPTURES / "trtllm-events"
SOME = ["bom", "cr", "blank-lines", "utf-16be", "powershell", "bzip2"]


def upper_hex(text):
    return re.sub(r'"[0-9a-f]{32,}"', lambda match: match[0].upper(), text)


def records_as(form, records):
    if form == "upper-hex":
        return upper_hex(jsonl(records)).encode()
    return SAVED[form](jsonl(records)) if form in SAVED else ARRANGED[form](records).encode()


@pytest.fixture
def outcome(kvaudit, tmp_path):
    def run(*command, codes=(0, 1)):
        plan = tmp_path / "plan"
        result = kvaudit(*command, "--format", "json", "--entries", plan)
        assert result.code in codes, result.err
        rules = [finding["rule"] for finding in result.json["findings"]]
        return result.code, result.json["from"], result.json["requests"], rules, read_lines(plan)

    return run


@pytest.fixture
def file(tmp_path):
    def write(data):
        (tmp_path / "file.txt").write_bytes(data)
        return tmp_path / "file.txt"

    return write


@pytest.mark.parametrize("form", [*SOME, *ARRANGED])
def test_request_log(outcome, file, form):
    nulls = {"mm": None, "input_ids": None, "extra_key": None, "tags": {"user": None}}
    log = file(records_as(form, [record | nulls for record in read_lines(LOG)]))
    assert outcome("scan", STORE, "--requests", log) == outcome("scan", STORE, "--requests", LOG)


@pytest.mark.parametrize("form", [*SOME, "array", "indented-array", "print0", "spaces"])
def test_listing(outcome, file, form):
    names = sorted(names_in(STORE))
    if form in ARRANGED:
        data = ARRANGED[form](names).encode()
    else:
        text = "".join(name + {"print0": "\0", "spaces": " \n"}.get(form, "\n") for name in names)
        data = SAVED.get(form, str.encode)(text)
    evidence = "--requests", LOG
    assert outcome("scan", file(data), *evidence) == outcome("scan", STORE, *evidence)


@pytest.mark.parametrize("capture", STORES)
def test_a_listing_with_upper_case_hashes_is_planned_as_listed(kvaudit, tmp_path, file, capture):
    def upper(name):
        hashes = r"/[0-9a-f]{3}/[0-9a-f]{2}(?=_g)|[0-9a-f]{13,}"
        return re.sub(hashes, lambda match: match[0].upper(), name)

    store, *evidence = store_and_log(capture)
    _, expected = plan(kvaudit, tmp_path, store, *evidence)
    listing = file("\n".join(map(upper, expected)).encode())
    _, lines = plan(kvaudit, tmp_path, listing, *evidence)
    assert lines.keys() == set(map(upper, expected)) != expected.keys()
    for name, line in expected.items():
        kept = {"new_name": upper(name)} if line["action"] == "keep" else {}
        assert lines[upper(name)] == line | {"name": upper(name)} | kept


@pytest.mark.parametrize(
    "data",
    [
        *(SAVED[form]("nobody\ntenant-red\n") for form in SAVED),
        *(ARRANGED[form]([{"salt": "nobody"}, {"salt": "tenant-red"}]).encode() for form in ["jq"]),
        b'["nobody", null, 7, "tenant-red"]',
        b'[\n 7,\n {"cache_salt": "tenant-red"}\n]\n',
        b'"tenant-red"\n',
        b"[nobody]\n\xef\xbb\xbftenant-red",
    ],
    ids=lambda data: "",
)
def test_salt_file(outcome, file, data):
    command = "invalidate", STORE, "--requests", LOG, "--from", "vllm@0.30", "--dry-run"
    expected = outcome(*command, "--salt-file", file(b"tenant-red\n"))
    assert {line["action"] for line in expected[-1]} == {"keep", "invalidate"}
    code = 0 if data == b'"tenant-red"\n' else 3  # the others also name a tenant that is nowhere
    assert outcome(*command, "--salt-file", file(data), codes=[code])[1:] == expected[1:]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"first\n" * 20 + "hunter2\n".encode("utf-16le"), ":21: holds a zero byte"),
        (b"first\nhunter2\xe9\n", ":2: not valid UTF-8"),
        (b'[\n"hunter2"\n"other"]', ":3: not valid JSON"),
        (b'{"salt": "hunter2", "salt": "x"}', ":1: salt is given twice"),
    ],
)
def test_a_salt_file_that_could_be_misread_is_refused(kvaudit, file, data, message):
    run = kvaudit("invalidate", STORE, "--requests", LOG, "--dry-run", "--salt-file", file(data))
    assert (run.code, message in run.err, "hunter2" in run.err) == (2, True, False)


@pytest.mark.parametrize("form", [*SOME, *ARRANGED, "upper-hex"])
def test_snapshot_is_migrated_to_a_clean_one(outcome, tmp_path, form):
    clean = FIXTURES / "snapshots/untagged"
    copy = shutil.copytree(clean, tmp_path / "copy")
    (copy / "index.jsonl").write_bytes(records_as(form, read_lines(clean / "index.jsonl")))
    manifest = (clean / "manifest.json").read_text()
    (copy / "manifest.json").write_bytes(SAVED.get(form, str.encode)(manifest))
    one, other = tmp_path / "one", tmp_path / "other"
    options = "--to", "trtllm-v2-scope", "--out"
    assert outcome("migrate", copy, *options, one) == outcome("migrate", clean, *options, other)
    assert read_lines(one / "index.jsonl") == read_lines(other / "index.jsonl")
    for name in ("manifest.json", "pages-00000.safetensors"):
        assert (one / name).read_bytes() == (other / name).read_bytes()


def test_nulls_in_a_snapshot(outcome, tmp_path):
    clean = FIXTURES / "snapshots/untagged"
    copy = shutil.copytree(clean, tmp_path / "copy")
    lines = [
        x | {"scope": x["scope"] or None, "mm": None} for x in read_lines(copy / "index.jsonl")
    ]
    (copy / "index.jsonl").write_text(jsonl(lines))
    manifest = json.loads((copy / "manifest.json").read_text())
    (copy / "manifest.json").write_text(json.dumps(manifest | {"layout": None}))
    assert outcome("scan", copy) == outcome("scan", clean)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("index.jsonl", '"foreign"', '"foreign":true,"foreign"', ":1: foreign is given twice"),
        ("manifest.json", '"scheme"', '"scheme":"x","scheme"', ": scheme is given twice"),
        ("manifest.json", '"scheme"', "scheme", ":4: not valid JSON"),
    ],
)
def test_an_unclear_snapshot_is_refused(kvaudit, tmp_path, name, old, new, message):
    copy = shutil.copytree(FIXTURES / "snapshots/untagged", tmp_path / "copy")
    (copy / name).write_text((copy / name).read_text().replace(old, new, 1))
    run = kvaudit("scan", copy)
    assert (run.code, name + message in run.err) == (2, True)


@pytest.mark.parametrize("form", SOME)
def test_vllm_config(outcome, file, tmp_path, form):
    copy = shutil.copytree(STORE, tmp_path / "copy")
    (own,) = copy.glob("*/config.json")
    newer = json.dumps(json.loads(own.read_text()) | {"parallel_agnostic": True}, indent=1)
    options = "--requests", LOG, "--to", "vllm@0.31", "--trust-log", "--like"
    expected = outcome("migrate", STORE, *options, file(newer.encode()), "--dry-run")
    own.write_bytes(SAVED[form](own.read_text()))
    like, out = file(SAVED[form](newer)), tmp_path / "out"
    assert outcome("migrate", copy, *options, like, "--out", out) == expected
    (written,) = (path for path in out.glob("*/config.json") if path.parent.name != own.parent.name)
    assert json.loads(written.read_bytes().decode()) == json.loads(newer)


def test_events_whose_numbers_became_text_are_not_taken_for_a_log(kvaudit, file):
    text = re.sub(
        r": (\d+)", r': "\1"', json.dumps(json.loads((EVENTS / "lora.v2_sha256.json").read_text()))
    )
    run = kvaudit("scan", file(text.encode()))
    assert (run.code, "holds no KV event in a known format" in run.err) == (2, True)


@pytest.mark.parametrize("form", [*SOME, *ARRANGED, "upper-hex"])
def test_trtllm_events(outcome, file, form):
    clean, evidence = EVENTS / "lora.v2_sha256.json", ("--requests", EVENTS / "requests.jsonl")
    events = file(records_as(form, json.loads(clean.read_text())))
    assert outcome("scan", events, *evidence) == outcome("scan", clean, *evidence)
