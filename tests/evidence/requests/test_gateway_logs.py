"""Logs as gateways keep them: in folders, under their own names, with bad lines."""

import gzip
import json
import os
import pickle

import pytest

import kvaudit as api
from kvaudit.core.errors import InputError
from kvaudit.evidence.requests import RequestLog, Tally
from tests.captures import read_lines, store_and_log
from tests.files.forms import jsonl

STORE, _, LOG = store_and_log("vllm-0.30-store")
RECORDS = read_lines(LOG)
CLEAN_STORE, _, CLEAN_LOG = store_and_log("vllm-0.35-store")
TO = "--to", "vllm@0.31"


@pytest.fixture
def log(tmp_path):
    def write(*lines, name="log"):
        text = "".join(line if isinstance(line, str) else jsonl([line]) for line in lines)
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def scopes(path, **fields):
    return [request.scope.fields for request in RequestLog([path], fields=fields).requests()]


def remarks(path, **options):
    tally = Tally()
    list(RequestLog([path], **options).requests(tally))
    return " ".join(tally.doubts()), " ".join(tally.notes())


def test_a_folder_is_read_whole_in_order_and_each_file_once(log, tmp_path):
    for number, name in enumerate(["a/1", "a/2.txt", "b", "c/.hidden"]):
        log({"tokens": [number]}, name=f"logs/{name}")
    folder = tmp_path / "logs"
    (folder / "d").write_bytes(gzip.compress(b'{"tokens": [4]}'))
    log(name="logs/empty")
    log("\0\0\0\1Bud1", name="logs/a/.DS_Store")
    (folder / "latest").symlink_to(folder / "b")
    (folder / "loop").symlink_to(folder)
    requests = RequestLog([folder, folder / "a/../b", folder / "a"]).requests()
    assert [request.tokens[0] for request in requests] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("skip", [[], ["--skip-bad-lines"]])
@pytest.mark.parametrize(
    "make", [lambda p: p.write_text("# Logs\n"), os.mkfifo, lambda p: p.symlink_to("gone")]
)
def test_what_is_no_log_in_a_folder_is_named(kvaudit, log, make, skip):
    folder = log(*RECORDS, name="logs/log").parent
    make(folder / "README")
    run = kvaudit("scan", STORE, "--requests", folder, *skip)
    assert (run.code, f"{folder / 'README'}:" in run.err) == (2, True)


def test_an_empty_folder_is_an_error(tmp_path):
    with pytest.raises(InputError, match="holds no file"):
        RequestLog([tmp_path])


def test_a_mapped_log_gives_the_plain_result(kvaudit, log):
    def wrapped(record):
        adapter = {name: record[f"lora_{name}"] for name in ("name", "id", "path")}
        body = json.dumps({"input_ids": record["tokens"], "lora": adapter})
        reply = [{"ids": record["output_tokens"]}]
        return {"tokens": 65, "body": body, "gw.tenant": record["salt"], "choices": reply}

    fields = {"tokens": "body.input_ids", "salt": "gw.tenant", "output_tokens": "choices[0].ids"}
    fields |= {f"lora_{name}": f"body.lora.{name}" for name in ("name", "id", "path")}
    path = log(*map(wrapped, RECORDS))
    mapped, plain = api.scan(STORE, requests=path, fields=fields), api.scan(STORE, requests=LOG)
    assert (mapped.entries, mapped.doubts, mapped.notes) == (plain.entries, (), plain.notes)

    flags = [word for pair in fields.items() for word in ("--field", "=".join(pair))]
    assert "--field tokens=body.input_ids" in kvaudit("scan", STORE, "--requests", path, *flags).out
    hash_of = "hash", "vllm@0.31", "--block-size", 16, "--requests"
    assert kvaudit(*hash_of, path, *flags) == kvaudit(*hash_of, LOG)
    remove = "invalidate", STORE, "--requests", LOG, "--dry-run", "--format", "json", "--prompts"
    actions = kvaudit(*remove, log(wrapped(RECORDS[0])), *flags).json["actions"]
    assert actions == kvaudit(*remove, log(RECORDS[0])).json["actions"]


def test_mapped_fields_keep_the_order_of_the_line(log):
    path = log(
        {"tokens": [1], "a": {"tenant": 7, "task": 8}},
        {"tokens": [1], "a": {"task": 8}, "extra_key": "k", "cache_salt": 7},
        {"tokens": [1], "salt": 5, "lora_id": 6, "a": {"task": None, "tenant": 7}},
    )
    assert scopes(path, lora_id="a.task", cache_salt="a.tenant") == [
        (("salt", 7), ("lora_id", 8)),
        (("lora_id", 8), ("extra_key", "k"), ("salt", 7)),
        (("lora_id", 6), ("salt", 7)),
    ]
    assert scopes(log({"tokens": [1], "extra_key": "k"}), salt="extra_key") == [(("salt", "k"),)]
    with pytest.raises(InputError, match="log:1: salt is given twice"):
        scopes(log('{"tokens": [1], "a": {"b": 1}, "a": {"b": 2}}'), salt="a.b")


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("salt=body.salt", "--field salt=body.salt: no line"),
        ("tokens=body.ids", "--field tokens=body.ids: no line"),
        ("customer=salt", "FIELD is one of tokens,"),
        ("salt=a..b", "give a path"),
        ("salt", "FIELD=PATH"),
    ],
)
def test_a_mapping_that_cannot_be_meant(kvaudit, field, message):
    for command in (("scan", STORE), ("hash", "vllm@0.31", "--block-size", 16)):
        run = kvaudit(*command, "--requests", LOG, "--field", field)
        assert (run.code, message in run.err) == (2, True)


@pytest.mark.parametrize(
    ("extra", "advice"),
    [
        ({"cacheSalt": "hunter2"}, "salt=cacheSalt"),
        ({"tenant_salt": 7, "lora_name": "a"}, "salt=tenant_salt"),
        ({"body": {"cache_salt": "hunter2"}}, "salt=body.cache_salt"),
        ({"headers": {"X-Cache-Salt": "hunter2"}}, "salt=headers.X-Cache-Salt"),
        ({"inputs": [{"salt": "hunter2"}]}, "salt=inputs.0.salt"),
        ({"by_tenant": {"hunter2": {"salt": 1}}}, "salt=by_tenant.*.salt"),
        ({"loraName": "a", "salt": None}, "lora_name=loraName"),
        ({"lora_request": {"id": 3}}, "lora_id=lora_request.id"),
        ({"sampling": {"extraKey": "hunter2"}}, "extra_key=sampling.extraKey"),
        ({"log": '{"salt": "hunter2", "p": NaN}\n'}, "salt=log.salt"),
        ({"salt": None, "extra_body": {"cache_salt": "hunter2"}}, "salt=extra_body.cache_salt"),
        ({"salt": "", "body": {"cache_salt": "hunter2"}}, "salt=body.cache_salt"),
        ({"headers": {"X-Cache-Salt": ["hunter2"]}}, "salt=headers.X-Cache-Salt.0"),
        ({"headers": [["a", "b"], ["x-cache-salt", "hunter2"]]}, "salt=headers.x-cache-salt"),
        (
            {"headers": [{"name": "a", "value": "b"}, {"name": "salt", "value": "hunter2"}]},
            "salt=headers.salt",
        ),
        (
            {"attributes": [{"key": "cache_salt", "value": {"stringValue": "hunter2"}}]},
            "salt=attributes.cache_salt.stringValue",
        ),
        (
            {"request": {"postData": {"text": '{"salt": "hunter2"}'}}},
            "salt=request.postData.text.salt",
        ),
        ({"headers": ["a", "b", "x-cache-salt", "hunter2"]}, "salt=headers.x-cache-salt"),
        ({"headers": [{"header": "salt", "values": ["hunter2"]}]}, "salt=headers.salt.0"),
        ({"body": {"cache_salt": {"string": "hunter2"}}}, "salt=body.cache_salt.string"),
        ({"labels": {"cache_salt": "hunter2"}}, "salt=labels.cache_salt"),
        ({"lora_name": "a", "body": {"lora_path": "/a"}}, "lora_path=body.lora_path"),
    ],
)
@pytest.mark.parametrize("filler", ["", "x" * 2000, "x: " * 2000], ids=["short", "long", "colons"])
def test_a_near_miss_on_any_line_is_a_doubt(log, extra, advice, filler):
    path = log(*[{"tokens": [1]}] * 99, {"tokens": [1], "text": filler, **extra})
    doubts, _ = remarks(path)
    assert f"{path}:100 has" in doubts
    assert f"--field {advice}," in doubts
    assert "hunter2" not in doubts.replace(str(path), "")
    field, _, place = advice.partition("=")
    assert remarks(path, fields={field: "-"}) == ("", "")
    if "*" not in place:
        assert field in dict(scopes(path, **{field: place})[-1])
        assert remarks(path, fields={field: place})[0] == ""


@pytest.mark.parametrize(
    "extra",
    [
        {"url": "/v1/completions?cache_salt=hunter2"},
        {"headers": ["accept: */*", "X-Cache-Salt: hunter2"]},
        {"body": "{'cache_salt': 'hunter2'}"},
        {"msg": 'request {"salt": "hunter2"}'},
    ],
)
def test_a_field_inside_other_text_is_a_doubt(log, extra):
    doubts, _ = remarks(log({"tokens": [1], "salt": None, **extra}))
    assert "has text that sets salt" in doubts
    assert "hunter2" not in doubts


@pytest.mark.parametrize(
    "extra",
    [
        {"prompt": '{"salt": "a pinch"} and cache_salt=1'},
        {"body": json.dumps({"messages": [{"content": '{"salt": "a pinch"}'}]})},
        {"body": "{'cache_salt': None, 'lora_name': ''}"},
        {"input": "What does cache_salt=abc do?"},
        {"logprobs": {"top_logprobs": [{" salt": -0.5}]}},
        {"body": "{not JSON, and salty"},
    ],
)
def test_a_clients_own_words_are_no_doubt(log, extra):
    assert remarks(log({"tokens": [1], "salt": None, **extra})) == ("", "")


def test_a_log_without_scopes_is_called_out_by_its_names_alone(log):
    extra = {"model": "hunter2", "customer": "hunter2", "meta": {"user_id": 1, "hunter_user": 1}}
    harmless = {"text": '"salt": 1', "salted": False, "cacheSalt": None, "labels": {"hunter": "x"}}
    doubts, notes = remarks(log({"tokens": [1], **extra, **harmless}))
    assert not doubts
    assert notes.endswith("Its other fields: customer, meta.user_id, model, meta.*, text.")
    assert remarks(log({"tokens": [1], "salt": None, **extra})) == ("", "")


@pytest.mark.parametrize("extra", [{"cache_slat": "x"}, {"request": {"tags": {"hunter": "x"}}}])
def test_a_faint_likeness_counts_only_in_a_log_without_scopes(log, extra):
    assert "--field" in remarks(log({"tokens": [1], **extra}))[0]
    assert remarks(log({"tokens": [1], **extra}, {"tokens": [1], "salt": "a"})) == ("", "")


@pytest.mark.parametrize(
    ("line", "flags", "doubt"),
    [
        ({"tokens": [1], "cacheSalt": "x"}, [], "looks like salt"),
        ('{"tokens": [1\nnull\n', ["--skip-bad-lines"], "Bad lines skipped: 2. The first: {}:2:"),
    ],
)
def test_a_doubted_log_is_neither_clean_nor_trusted(kvaudit, log, tmp_path, line, flags, doubt):
    assert kvaudit("scan", CLEAN_STORE, "--requests", CLEAN_LOG, *flags).code == 0
    first, *rest = read_lines(CLEAN_LOG)
    path = log(first, line, *rest)
    run = kvaudit("scan", CLEAN_STORE, "--requests", path, *flags, "--format", "json")
    assert (run.code, run.json["verdict"]) == (3, "inconclusive")
    assert doubt.format(path) in run.json["doubts"][0]

    migrate = "migrate", STORE, "--requests", log(RECORDS[0], line, *RECORDS[1:]), *flags, *TO
    run = kvaudit(*migrate, "--trust-log", "--out", tmp_path / "new")
    assert (run.code, doubt.format(path) in run.err, (tmp_path / "new").exists()) == (
        3,
        True,
        False,
    )
    assert kvaudit(*migrate, "--dry-run").code == 3


@pytest.mark.parametrize(
    "data",
    [gzip.compress(jsonl(RECORDS).encode())[:-8], json.dumps(RECORDS).encode()[:-1]],
    ids=["gzip", "array"],
)
def test_a_file_that_is_cut_can_be_read_up_to_the_cut(tmp_path, data):
    (tmp_path / "log").write_bytes(data)
    tally = Tally()
    list(RequestLog([tmp_path / "log"], skip_bad_lines=True).requests(tally))
    assert (tally.requests, tally.skipped) == (len(RECORDS), 1)


def test_counts_travel_with_each_batch(log):
    path = log(*[{"tokens": [1], "salt": "a", "text": "x" * 100_000}, "bad\n"] * 100)
    requests = RequestLog([path], skip_bad_lines=True)
    for _ in range(2):
        tally, batches = Tally(), pickle.loads(pickle.dumps(list(requests.batches())))
        for batch in batches:
            tally.add(pickle.loads(pickle.dumps(batch.parse().tally)))
        assert (len(batches) > 2, tally.requests, tally.skipped) == (True, 100, 100)
        assert f"The first: {path}:2:" in next(tally.doubts())
