"""What a ledger cannot show is a doubt or an error, and what it must not hold is not in it."""

import gzip
import json
from pathlib import Path

import pytest

from kvaudit.evidence.ledger.key import Key
from tests.captures import read_lines, store_and_log

STORE, _, LOG = store_and_log("vllm-0.30-store")
ROWS = read_lines(LOG)
LEDGER = Path("ledgers/a.jsonl")
AUDIT = STORE, "--requests", LEDGER.parent
MIGRATE = "migrate", *AUDIT, "--trust-log", "--out", "new"


@pytest.fixture
def convert(kvaudit):
    def run(rows=ROWS, *more, scheme="vllm@0.30", to=LEDGER):
        Path("log.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        Path(to).parent.mkdir(exist_ok=True)
        options = "--requests", "log.jsonl", "--block-size", 16, "-o", to
        return kvaudit("ledger", scheme, *options, *more)

    return run


@pytest.fixture
def lines(convert):
    assert convert().code == 0
    return LEDGER.read_bytes().splitlines(keepends=True)


def test_it_holds_no_secret_and_is_private(convert):
    rows = [{**row, "tenant": "tenant-red", "extra_key": "an extra key"} for row in ROWS]
    assert convert(rows).code == 0
    text = LEDGER.read_text()
    assert [each for each in ("tenant-red", "an extra key", '"tokens": [') if each in text] == []
    assert {path.stat().st_mode & 0o777 for path in LEDGER.parent.iterdir()} == {0o600}
    assert sorted(path.name for path in LEDGER.parent.iterdir()) == ["a.jsonl", "ledger.key"]


def test_two_keys_give_unrelated_digests(convert):
    convert(to="one/a"), convert(to="other/a")
    for ours, theirs in zip(*(read_lines(Path(f, "a"))[1:] for f in ("one", "other")), strict=True):
        assert ours["chains"] == theirs["chains"]
        assert ours["content"] != theirs["content"]
        assert ours["scope"]["trials"][0] != theirs["scope"]["trials"][0]


def test_order_and_compression_do_not_matter(kvaudit, lines):
    wanted = kvaudit("scan", *AUDIT, "--format", "json").json["entries"]
    LEDGER.write_bytes(gzip.compress(b"".join([lines[0], *lines[:0:-1]])))
    assert kvaudit("scan", *AUDIT, "--format", "json").json["entries"] == wanted
    assert kvaudit(*MIGRATE, "--to", "vllm@0.31").code == 0


DAMAGE = {
    "a lost line": lambda lines: lines[:3] + lines[4:],
    "a lost end": lambda lines: lines[:-1],
    "a torn line": lambda lines: [*lines[:-1], lines[-1][:50]],
    "a line for another": lambda lines: [*lines[:-1], lines[1]],
    "a torn line beyond the count": lambda lines: [*lines, b'{"n":16,"sco'],
    "a line of another file": lambda lines: [*lines, lines[1].replace(b'"n":1,', b'"n":2,')],
    "zeros": lambda lines: [*lines, bytes(99)],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_gap_blocks_a_migration(kvaudit, lines, damage):
    LEDGER.write_bytes(b"".join(DAMAGE[damage](lines)))
    run = kvaudit(*MIGRATE, "--to", "vllm@0.31")
    assert (run.code, Path("new").exists()) == (3, False)
    assert "gap. Requests without a record: 1," in run.words
    plan = kvaudit("migrate", *AUDIT, "--to", "vllm@0.31", "--dry-run", "--format", "json")
    assert (plan.code, plan.json["entries"]["total"]) == (3, 33)


def test_a_gap_is_never_clean(kvaudit, convert):
    convert(scheme="vllm@0.31")
    assert kvaudit("scan", "--requests", LEDGER).code == 0
    LEDGER.write_bytes(LEDGER.read_bytes()[:-9])
    assert kvaudit("scan", "--requests", LEDGER).code == 3


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b'"version": 1', b'"version": 2', "a.jsonl:1: this kvaudit reads only"),
        (b'"block_size": 16', b'"block_size": 0', "a.jsonl:1: block_size"),
        (b'{"n":2,', b'{"n":"2",', "a.jsonl:3: n"),
        (b'"keys":[[0,0]]', b'"keys":[[0,7]]', "a.jsonl:2: its keys do not fit"),
        (b'"chains":["', b'"chains":["AAAA', "a.jsonl:2: its keys do not fit"),
    ],
)
def test_bad_lines_are_errors(kvaudit, lines, old, new, cause):
    LEDGER.write_bytes(b"".join(lines).replace(old, new, 1))
    run = kvaudit("scan", *AUDIT)
    assert (run.code, cause in run.err) == (2, True), run


@pytest.mark.usefixtures("lines")
def test_a_ledger_is_not_converted_again(kvaudit):
    run = kvaudit("ledger", "vllm@0.30", "--requests", LEDGER, "--block-size", 16, "-o", "again")
    assert (run.code, "is a ledger" in run.err) == (2, True)


RESAVED = {
    "joined": (lambda lines: lines * 2, "a.jsonl:17: a second header"),
    "joined after a crash": (
        lambda lines: [*lines[:-1], lines[-1][:50], *lines],
        "a.jsonl:16: a second header",
    ),
    "without its header": (lambda lines: lines[1:], "a ledger's header must be"),
    "upside down": (lambda lines: lines[::-1], "a ledger's header must be"),
    "indented": (
        lambda lines: [json.dumps(json.loads(line), indent=2).encode() for line in lines],
        "a ledger's header must be",
    ),
}


@pytest.mark.parametrize("how", RESAVED)
def test_a_rearranged_ledger_is_refused(kvaudit, lines, how):
    change, cause = RESAVED[how]
    LEDGER.write_bytes(b"".join(change(lines)))
    run = kvaudit("scan", *AUDIT)
    assert (run.code, cause in run.words) == (2, True), run


def test_a_repeated_record_is_one_request(kvaudit, lines):
    def exposed():
        report = kvaudit("scan", *AUDIT, "--format", "json").json
        return report["requests"], report["exposures"]

    wanted = exposed()
    LEDGER.write_bytes(b"".join(lines + lines[1:]))
    assert exposed() == wanted


@pytest.mark.usefixtures("lines")
@pytest.mark.parametrize(
    "command",
    [
        ["hash", "vllm@0.30", "--block-size", 16, "--requests"],
        ["invalidate", *AUDIT, "--dry-run", "--prompts"],
    ],
    ids=["hash", "prompts"],
)
def test_it_does_not_serve_as_a_log(kvaudit, command):
    run = kvaudit(*command, LEDGER.parent)
    assert (run.code, "is a ledger without tokens" in run.words) == (2, True), run


@pytest.mark.usefixtures("lines")
@pytest.mark.parametrize(
    "options",
    [
        ["--to", "vllm@0.99"],
        ["--to", "vllm@0.31:seed=1"],
        ["--to", "vllm@0.31:algo=xxhash"],
        ["--to", "vllm@0.31", "--new-adapter-path", "acme=elsewhere"],
        ["--to", "vllm@0.31", "--from", "vllm@0.28:seed=0"],
        ["--to", "vllm@0.31", "--model", "any"],
    ],
    ids=" ".join,
)
def test_what_needs_tokens_is_refused(kvaudit, options):
    run = kvaudit(*MIGRATE, *options)
    assert (run.code, "ledger" in run.err, Path("new").exists()) == (3, True, False), run


def test_a_ledger_of_other_keys_is_a_doubt(kvaudit, convert):
    convert(ROWS[:1], scheme="vllm@0.30:seed=1", to="ledgers/b.jsonl"), convert()
    assert "b.jsonl has only keys of" in kvaudit("scan", *AUDIT).words
    assert kvaudit(*MIGRATE, "--to", "vllm@0.31").code == 3


def test_a_seed_that_detection_would_not_guess(kvaudit, convert):
    convert(scheme="vllm@0.30:seed=77")
    kvaudit("scan", "--requests", LEDGER, "--entries", "entries")
    for line in read_lines(Path("entries")):
        key = line["key"]
        page = Path(f"store/model_0123456789ab_r0/{key[:3]}/{key[3:5]}_g0/{key}.bin")
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_bytes(b"page")
    report = kvaudit("scan", "store", "--requests", LEDGER, "--format", "json").json
    assert (report["from"], report["entries"]["unknown"]) == ("vllm-0.29:seed=77", 0)


@pytest.mark.usefixtures("lines")
@pytest.mark.parametrize(
    "command",
    [
        ["scan", *AUDIT, "--requests", LOG],
        ["scan", *AUDIT, "--events", STORE.with_name("events.msgpack")],
        ["invalidate", *AUDIT, "--dry-run", "--prompts", LOG],
        ["invalidate", *AUDIT, "--dry-run", "--salt-file", "salts"],
    ],
    ids=["log", "events", "prompts", "salts"],
)
def test_matching_needs_the_right_key(kvaudit, monkeypatch, command):
    Path("salts").write_text("tenant-red\n")
    Path("ledgers/ledger.key").rename("kept")
    assert "ledger.key does not exist" in kvaudit(*command).words
    Path("ledgers/ledger.key").write_text("another")
    assert kvaudit(*command).code == 2
    monkeypatch.setenv("KVAUDIT_TAP_KEY", "kept")
    assert kvaudit(*command).code in (0, 1)


def test_ledgers_with_different_keys(kvaudit, convert, monkeypatch):
    convert(), convert(to="other/a")
    assert "different keys" in kvaudit("scan", *AUDIT, "--requests", "other").words
    monkeypatch.setenv("KVAUDIT_TAP_KEY", "ledgers/ledger.key")
    convert(to="other/a")
    assert kvaudit("scan", *AUDIT, "--requests", "other").code == 1


@pytest.mark.parametrize(
    ("rows", "options", "code", "cause"),
    [
        ([{"tokens": [1] * 16, "cacheSalt": "a"}], {}, 3, "--field salt=cacheSalt"),
        ([{"tokens": [1] * 16, "model": name} for name in "ab"], {}, 3, "differ in model"),
        ([{"tokens": [1] * 16, "lora_name": "a"}], {"scheme": "vllm@0.31"}, 3, "--adapter-path"),
        ([], {}, 3, "no ledger was written"),
        (ROWS, {"scheme": "lmcache@0.5.6"}, 2, "spells salts"),
        (ROWS, {"scheme": "vllm@0.22"}, 2, "no fixed keys"),
        (ROWS, {"to": "log.jsonl"}, 2, "would overwrite"),
        (ROWS, {"to": "ledgers/ledger.key"}, 2, "key"),
    ],
)
def test_what_is_not_converted(convert, rows, options, code, cause):
    run = convert(rows, **options)
    assert (run.code, cause in run.words) == (code, True), run
    assert list(Path().glob("ledgers/*")) == []


def test_no_key_is_made_among_the_devices(convert, monkeypatch):
    monkeypatch.setattr(Key, "for_writing", lambda folder: pytest.fail(f"a key in {folder}"))
    run = convert(to="/dev/stdout")
    assert (run.code, "KVAUDIT_TAP_KEY" in run.err) == (2, True)


def test_a_scheme_that_kvaudit_does_not_know(kvaudit, lines):
    LEDGER.write_bytes(b"".join(lines).replace(b"vllm-0.29", b"later-1.0", 1))
    run = kvaudit("scan", "--requests", LEDGER)
    assert (run.code, "the ledger's header: unknown scheme" in run.err) == (2, True)
