import gzip
import io
import json
import os
import pickle
import threading
import traceback
from pathlib import Path
from random import Random

import pytest
import zstandard

from kvaudit.core.errors import InputError
from kvaudit.core.request import Request
from kvaudit.evidence.requests import RequestLog
from kvaudit.files import limits

FIXTURES = Path(__file__).parents[3] / "fixtures"
SKIPPABLE_FRAME = b"\x50\x2a\x4d\x18\x02\0\0\0ab"
PACKERS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "zstd": zstandard.compress,
    "pzstd": lambda data: SKIPPABLE_FRAME + zstandard.compress(data),
}


def jsonl(records):
    return b"".join(json.dumps(record).encode() + b"\n" for record in records)


def numbered(count):
    return jsonl({"tokens": [n], "salt": f"tenant-{n % 4}"} for n in range(count))


def facts(request):
    tokens = request.tokens.tolist()
    return tokens, request.scope, request.media, request.digests, request.output_length


def firsts(requests):
    return [int(request.tokens[0]) for request in requests]


@pytest.fixture
def log_of(tmp_path):
    def make(data, **options):
        (tmp_path / "log").write_bytes(data)
        return RequestLog([tmp_path / "log"], **options)

    return make


@pytest.mark.parametrize("name", ["trtllm.jsonl", "vllm.jsonl"])
def test_reads_every_request_of_the_vectors(log_of, name):
    lines = (FIXTURES / "vectors" / name).read_text().splitlines()
    records = [json.loads(line)["request"] for line in lines]
    read = log_of(jsonl(records)).requests()
    assert list(map(facts, read)) == [facts(Request.of(record)) for record in records]


def test_reads_a_captured_log():
    path = FIXTURES / "captures/vllm-0.30-store/requests.jsonl"
    expected = [facts(Request.of(json.loads(line))) for line in path.read_text().splitlines()]
    assert list(map(facts, RequestLog([path]).requests())) == expected


def test_scope_keeps_its_order_under_canonical_names(log_of):
    records = [
        {"cache_salt_id": 7, "input_ids": [2**64 - 1], "lora_task_id": "7"},
        {"lora_id": "7", "prompt_token_ids": [1], "salt": None, "cache_salt": 7},
        {"salt": 7, "cache_salt": 7, "lora_id": "7", "token_ids": [1], "body": {"salt": 8}},
    ]
    first, second, third = log_of(jsonl(records)).requests()
    assert first.tokens.tolist() == [2**64 - 1]
    assert first.scope.fields == (("salt", 7), ("lora_id", "7"))
    assert second.scope.fields == (("lora_id", "7"), ("salt", 7))
    assert third.scope is first.scope


def test_adapter_paths_fill_only_what_is_missing(log_of):
    scopes = [{"lora_name": "a"}, {"lora_name": "a", "lora_path": "own"}, {"lora_name": "b"}, {}]
    log = log_of(jsonl({"tokens": [1], **scope} for scope in scopes), adapter_paths={"a": "given"})
    assert [r.scope.get("lora_path") for r in log.requests()] == ["given", "own", None, None]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"salt": "hunter2"}', "no token ids"),
        (b'{"tokens": [31337, true]}', "tokens[1]: expected `int | object`, got `bool`"),
        (b'{"tokens": [31337.0]}', "got `float`"),
        (b'{"tokens": [-31337]}', ">= 0"),
        (b'{"tokens": [31337000000000000000000]}', "64 bits"),
        (b'{"tokens": [-31337000000000000000000]}', "tokens[0]"),
        (b'{"tokens": "hunter2"}', "got `str`"),
        (b'{"tokens": [{"digest": "hunter2"}]}', "32 bytes in hex"),
        (b'{"tokens": [{"hunter2": 1}]}', "missing required field `digest`"),
        (b'{"tokens": [1], "input_ids": [31337]}', "tokens and input_ids"),
        (b'{"tokens": [1], "output_tokens": [null]}', "output_tokens[0]"),
        (b'{"tokens": [1], "salt": "hunter2", "cache_salt": "x"}', "salt and cache_salt"),
        (b'{"tokens": [1], "salt": "31337", "cache_salt_id": 31337}', "different values"),
        (b'{"tokens": [1], "salt": "hunter2", "salt": null}', "salt is given twice"),
        (b'{"tokens": [1], "salt": true}', "salt: expected"),
        (b'{"tokens": [1], "salt": "hunter2\xff"}', "UTF-8"),
        (b'{"tokens": [1], "tags": {"hunter2": 31337}}', "tags[...]: expected `str | null`"),
        (b'{"tokens": [1], "mm": [{"id": "a", "offset": 0, "length": 2}]}', "mm[0]"),
        (b'{"tokens": [1], "mm": [{"id": "a", "offset": -1, "length": 2}]}', "mm[0]"),
        (b'{"tokens": [1], "mm": [{"id": "a", "offset": 0}]}', "`length`"),
        (b'{"tokens": [1], "salt": hunter2}', "not valid JSON near byte"),
        (b'{"tokens": [31337, ', "cut short"),
        (b'{"tokens": [NaN]}', "tokens[0]: expected `int | object`, got `null`"),
        (b'{"tokens": [1], "salt": "hunter2\\ud83d"}', "half of a surrogate pair"),
        pytest.param(
            b'{"salt": 1, "tokens": [%b1], "salt" : 2}' % (b"1, " * 999), "twice", id="far"
        ),
        (b"[31337]", "expected `object`"),
        pytest.param(b'{"x": ' + b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_line_is_named_and_not_quoted(log_of, tmp_path, line, cause):
    with pytest.raises(InputError) as caught:
        list(log_of(b'{"tokens": [1]}\n\n' + line).requests())
    assert str(caught.value).startswith(f"{tmp_path / 'log'}:3: ")
    assert cause in str(caught.value)
    printed = "".join(traceback.format_exception(caught.value)).replace(str(tmp_path), "")
    assert "hunter2" not in printed
    assert "31337" not in printed


def test_what_python_and_javascript_write_is_read(log_of):
    other = {"logprobs": [float("-inf")], "text": "cut \ud83d", "lora_id": float("nan")}
    (request,) = log_of(jsonl([{"tokens": [1], "salt": 'NaN"😀\\ud83d', **other}])).requests()
    assert request.scope.fields == (("salt", 'NaN"😀\\ud83d'),)


def test_bom_crlf_and_blank_lines(log_of):
    log = log_of(b'\xef\xbb\xbf{"tokens": [1]}\r\n\r\n \n{"tokens": [2]}')
    assert [(r.tokens[0], r.location.line) for r in log.requests()] == [(1, 1), (2, 4)]


@pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)
def test_frames_may_end_inside_a_line(log_of, pack):
    data = numbered(9000)
    log = log_of(pack(data[:1001]) + pack(b"") + pack(data[1001:]))
    assert log.size == (len(data) if pack is bytes else None)
    assert firsts(log.requests()) == list(range(9000))
    assert log.size == len(data)


@pytest.mark.parametrize("pack", [gzip.compress, zstandard.compress])
def test_a_cut_anywhere_in_a_frame_is_an_error(log_of, pack):
    frame = pack(numbered(20))
    for cut in range(1, len(frame)):
        with pytest.raises(InputError, match="cut short"):
            list(log_of(frame + frame[:cut]).requests())
    with pytest.raises(InputError, match="corrupt"):
        list(log_of(frame + b"not a frame at all").requests())


def test_batches_survive_pickling_and_know_their_lines(log_of):
    log = log_of(jsonl({"tokens": [n], "text": "x" * 10_000} for n in range(1, 1001)))
    batches = pickle.loads(pickle.dumps(list(log.batches())))
    assert len(batches) > 2
    assert sum(batch.size for batch in batches) == log.size
    requests = [request for batch in batches for request in batch.parse().requests]
    assert firsts(requests) == [r.location.line for r in requests] == list(range(1, 1001))


@pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)
def test_standard_input_can_be_read_again(monkeypatch, pack):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(pack(numbered(50)))))
    log = RequestLog(["-"])
    assert str(next(log.requests()).location) == "<stdin>:1"
    assert firsts(log.requests()) == firsts(log.requests()) == list(range(50))


def test_a_named_pipe_can_be_read_again(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[numbered(9000)], daemon=True).start()
    log = RequestLog([pipe])
    assert firsts(log.requests()) == firsts(log.requests()) == list(range(9000))


@pytest.mark.parametrize("name", ["absent", "absent/log"])
def test_a_wrong_path_is_refused_at_once(tmp_path, name):
    with pytest.raises(InputError, match="cannot be read"):
        RequestLog([tmp_path / name])


def test_an_endless_line_is_refused(log_of, monkeypatch):
    monkeypatch.setattr(limits, "MAX_LINE_BYTES", 1 << 20)
    with pytest.raises(InputError, match=":3: longer than 1 MiB"):
        list(log_of(gzip.compress(numbered(2) + b"1" * (8 << 20))).requests())


def test_sample_covers_the_log_and_its_tenants(log_of):
    log = log_of(numbered(4096))
    taken = firsts(log.sample(64))
    assert taken == firsts(log.sample(64))
    assert [n // 64 for n in taken] == list(range(64))
    assert {n % 4 for n in taken} == {0, 1, 2, 3}
    assert firsts(log_of(numbered(5)).sample(64)) == list(range(5))
    assert len(log_of(numbered(1000)).sample(64)) == 64


def test_mutated_lines_parse_or_fail_cleanly(log_of):
    line = b'{"tokens":[1,2],"salt":"hunter2","tags":{"a":"b"},"mm":[{"id":"i","offset":0,"length":1}]}'  # noqa: E501
    random, errors = Random(1), []
    for _ in range(500):
        mutant = bytearray(line)
        mutant[random.randrange(len(line))] = random.choice(b'"{}[],:-.e0\\\xff\n')
        try:
            list(log_of(mutant).requests())
        except InputError as error:
            errors.append(str(error))
    assert len(errors) > 250
    assert not any("hunter" in error for error in errors)
