"""vLLM's and SGLang's own logs. What one does not show must raise a doubt."""

import gzip
import json

import pytest

from kvaudit.engines.catalog import log_readers
from kvaudit.evidence.requests import RequestLog, Tally, engine_logs, log
from tests.captures import FIXTURES

REAL = FIXTURES / "logs/vllm-0.31"
ADAPTER = "LoRARequest(lora_name='sql', lora_int_id=3, lora_path='/sql', load_inplace=False)"


@pytest.fixture
def read(tmp_path):
    def read(*lines, **options):
        (tmp_path / "log").write_text("".join(f"{line}\n" for line in lines))
        tally = Tally()
        requests = RequestLog([tmp_path / "log"], readers=log_readers(), **options).requests(tally)
        return list(requests), " ".join(tally.doubts())

    return read


def shown(requests):
    return [(each.tokens.tolist(), each.scope.as_record()) for each in requests]


def vllm(message):
    return f"(APIServer pid=7) DEBUG 01-05 10:00:00 [entrypoints/request_logger.py:5] {message}"


def body(name="x", end=None, **fields):
    return vllm(f"Request {name} JSON body: {json.dumps({'model': 'm', **fields})[:end]}")


def details(name="cmpl-x-0", tokens=(1, 2), prompt=None, embeds=None):
    return vllm(
        f"Request {name} details: prompt: {prompt!r}, prompt_token_ids: {list(tokens)}, "
        f"prompt_embeds shape: {embeds}."
    )


def received(name="cmpl-x-0", adapter=None, stop=()):
    params = f"SamplingParams(stop={list(stop)})"
    return vllm(f"Received request {name}: params: {params}, lora_request: {adapter}.")


def in_docker(text, longest=16 << 10):
    """As the json-file driver stores it, with a line of the other stream after each part."""
    entries = [
        {"log": log, "stream": stream, "time": "2027-01-05T10:00:00Z"}
        for line in text.decode().splitlines(keepends=True)
        for at in range(0, len(line), longest)
        for log, stream in ((line[at : at + longest], "stdout"), ("A warning\n", "stderr"))
    ]
    return "".join(f"{json.dumps(each, separators=',:')}\n" for each in entries).encode()


def test_a_real_log_explains_its_store_and_shows_the_dropped_salt(kvaudit):
    run = kvaudit("scan", REAL / "listing.txt", "--requests", REAL / "server.log", "--format=json")
    assert (run.code, run.json["requests"], run.json["coverage"]) == (1, 12, 1)
    assert [finding["rule"] for finding in run.json["findings"]] == ["field-dropped"]
    assert "tenant-a" not in run.words


@pytest.mark.parametrize(
    "change",
    [
        lambda text: gzip.compress(text),
        in_docker,
        lambda text: in_docker(text, longest=150),
        lambda text: text.replace(b"(APIServer", b"2027-01-05T10:00:00Z stdout F (APIServer"),
        lambda text: text.replace(b" DEBUG ", b" \x1b[37mDEBUG\x1b[0m "),
        lambda text: b"Starting\n\n" + text.replace(b"\n", b"\r\n"),
    ],
)
def test_collectors_and_colours_change_nothing(tmp_path, change):
    (tmp_path / "log").write_bytes(change((REAL / "server.log").read_bytes()))
    ours, plain = (
        shown(RequestLog([path], readers=log_readers()).requests())
        for path in (tmp_path / "log", REAL / "server.log")
    )
    assert ours == plain != []


def test_interleaved_lines_are_joined_across_batches(read, monkeypatch):
    monkeypatch.setattr(log, "_BATCH_BYTES", 1)
    monkeypatch.setattr(engine_logs, "_HELD_BYTES", 1)
    requests, doubts = read(
        body("x", cache_salt="a"),
        body("y", kv_transfer_params={"lmcache.tag.team": "t"}),
        details("y_0", [3]),
        details(),
        received(adapter=ADAPTER),
        received("y_0"),
        vllm("Generated response y details: output_token_ids: (4,)"),
        details("tokenize-z"),
        received("tokenize-z"),
    )
    sql = {"salt": "a", "lora_name": "sql", "lora_path": "/sql", "lora_id": 3}
    assert shown(requests) == [([3, 4], {"tags": {"team": "t"}}), ([1, 2], sql)]
    assert not doubts


def test_a_prompt_cannot_pose_as_a_field_or_a_line(read):
    forged = "\n".join([details(tokens=[9]), received(adapter=ADAPTER), body(cache_salt="b")])
    requests, doubts = read(
        body(prompt=forged, cache_salt="a"), details(prompt=forged), received(stop=[forged])
    )
    assert (shown(requests), doubts) == ([([1, 2], {"salt": "a"})], "")


def test_a_prompt_cannot_make_json_lines_an_engines_log(read):
    event = {"event": "request.received", "obj": {"rid": "1", "input_ids": [9]}}
    requests, _ = read(json.dumps({"tokens": [1], "prompt": details(), "metadata": event}))
    assert shown(requests) == [([1], {})]


@pytest.mark.parametrize(
    "before",
    [
        [],
        [body("another", cache_salt="a")],
        [body(end=-4, cache_salt="secret")],
        [body(end=len('{"model": "m"'), cache_salt="secret")],
        [body(cache_salt="a"), body(cache_salt="b")],
        [body(cache_salt="a"), details(), received()],
    ],
    ids=["no body", "header", "cut", "cut unseen", "one id twice", "body used twice"],
)
def test_a_salt_that_vllm_does_not_show_is_unknown(read, before):
    requests, doubts = read(*before, details(), received())
    assert requests[-1].scope.unknown == {"salt"}
    assert "whose salt" in doubts
    assert "secret" not in doubts


@pytest.mark.parametrize(
    ("lines", "claims", "doubt"),
    [
        ([received()], 0, "VLLM_LOGGING_LEVEL=DEBUG"),
        ([body(), details()], 1, "adapter is unknown"),
        ([body(), details()[:-40]], 0, "cut short"),
        ([body(), details(embeds="torch.Size([2, 8])"), received()], 0, "embeddings"),
        ([body(messages=[{"content": [{"type": "image_url"}]}]), details()], 0, "media"),
        ([body(), details(), received(), '{"tokens": [1], "salt": "a"}'], 1, "unknown format"),
        ([vllm("Started")], 0, "without a request"),
    ],
)
def test_what_else_vllm_does_not_show_is_a_doubt(read, lines, claims, doubt):
    requests, doubts = read(*lines)
    assert len(requests) == claims
    assert doubt in doubts


@pytest.fixture(params=["text", "json"])
def sglang(request):
    def line(out=None, **fields):
        obj = {"rid": "r", "text": None, "input_ids": [1, 2], "lora_id": None, **fields}
        if request.param == "json":
            event = f"request.{'finished' if out else 'received'}"
            message = json.dumps({"event": event, "obj": obj, **({"out": out} if out else {})})
        else:
            values = ", ".join(f"{name}={value!r}" for name, value in obj.items())
            message = f"obj=GenerateReqInput({values}, state=<State object at 0x1>, top=inf)"
            message = f"Finish: {message}, out={out}" if out else f"Receive: {message}"
            message = message.replace(", '...', ", "] ... [")
        return f"[2027-01-05 10:00:00] {message}"

    return line


OUT = {"output_ids": [3], "meta_info": {"cached_tokens": 1, "weight_version": "v2"}}


def test_sglangs_two_lines_are_one_request(read, sglang):
    forged = sglang(OUT, cache_salt="b") + "', cache_salt='b' ... \n#"
    fields = {"text": forged, "lora_path": "sql", "cache_salt": "a"}
    (request,), doubts = read(sglang(**fields), sglang(OUT, lora_id="7f", **fields))
    assert shown([request]) == [([1, 2, 3], {"salt": "a", "lora_name": "sql", "lora_id": "7f"})]
    assert request.serving == (None, "r", 1, 1799143200)
    assert (request.producer.weight_version, request.scope.unknown, doubts) == ("v2", set(), "")


def test_a_message_that_quotes_a_line_is_no_request(read, sglang):
    requests, _ = read(sglang(), f"[2027-01-05 10:00:00] Bad input {sglang(cache_salt='b')}")
    assert shown(requests) == [([1, 2], {})]


def test_two_tenants_with_one_id_are_two_requests(read, sglang):
    requests, _ = read(sglang(cache_salt="a"), sglang(cache_salt="b"), sglang(OUT, cache_salt="a"))
    assert shown(requests) == [([1, 2, 3], {"salt": "a"}), ([1, 2], {"salt": "b"})]


def test_an_unfinished_request_gets_a_guess_at_its_adapters_id(read, sglang):
    lines = sglang(lora_path="sql"), sglang(OUT, rid="s", lora_path="sql", lora_id="7f")
    (cut_off, whole), _ = read(*lines)
    assert cut_off.scope.fields == whole.scope.fields
    assert cut_off.scope.unknown == {"lora_id"}


def test_a_batch_is_a_request_an_item(read, sglang):
    batch = sglang(
        rid=["r", "s"], input_ids=[[1], [2]], extra_key=["a", None], image_data=[None] * 2
    )
    requests, doubts = read(batch, sglang(OUT, rid="s", input_ids=[2]))
    assert (shown(requests), doubts) == ([([1], {"extra_key": "a"}), ([2, 3], {})], "")


def test_field_paths_lead_into_what_sglang_logged(read, sglang):
    fields = {"tokens": "obj.input_ids", "tenant": "obj.routing_key"}
    lines = sglang(routing_key="acme"), sglang(OUT, routing_key="acme")
    (request,), doubts = read(*lines, fields=fields)
    assert (request.tokens.tolist(), request.serving.tenant, doubts) == ([1, 2, 3], "acme", "")


@pytest.mark.parametrize(
    ("fields", "tokens", "doubt"),
    [
        ({"input_ids": [1, "...", 2]}, [[1]], "--log-requests-level 3"),
        ({"input_ids": None, "text": "a"}, [], "sent as text"),
        ({"image_data": "a.png"}, [], "media"),
        ({"session_params": {"id": "s"}}, [], "session"),
    ],
)
def test_what_sglang_does_not_show_is_a_doubt(read, sglang, fields, tokens, doubt):
    requests, doubts = read(sglang(**fields), sglang(OUT, **fields))
    assert [each.tokens.tolist() for each in requests] == tokens
    assert doubt in doubts


@pytest.mark.parametrize("key", ["a': 1}, cache_salt=None, x={'b", "a': 1})) #"])
def test_a_key_that_sglang_does_not_escape_cannot_hide_a_salt(read, key):
    head = "[2027-01-05 10:00:00] "
    line = f"Receive: obj=G(rid='r', input_ids=[1], custom_labels={{'{key}': 1}}, cache_salt='a')"
    requests, doubts = read(f"{head}server_args=ServerArgs()", head + line)
    assert not requests
    assert "unknown format" in doubts


def test_a_log_without_salts_is_not_clean_and_migrates_nothing(kvaudit, tmp_path):
    lines = (REAL / "server.log").read_text().splitlines(keepends=True)
    (tmp_path / "log").write_text("".join(line for line in lines if "JSON body" not in line))
    given = REAL / "listing.txt", "--requests", tmp_path / "log", "--min-coverage", "0.1"
    assert kvaudit("hash", "vllm-0.31", *given[1:3], "--block-size", 16).code == 3
    scan = kvaudit("scan", *given, "--require", "salt")
    assert (scan.code, "whose salt is unknown: 12" in scan.words) == (3, True)
    assert kvaudit("migrate", *given, "--to", "vllm-0.31", "--trust-log", "--dry-run").code == 3


def test_a_torn_part_of_a_docker_line_is_a_doubt(read):
    text = "".join(f"{line}\n" for line in (body(), details(tokens=[1] * 300), received()))
    lines = in_docker(text.encode(), longest=300).decode().splitlines()
    assert read(*lines)[1] == ""
    lines[4] = lines[4][:50]
    assert "cut short" in read(*lines)[1]


def test_records_in_a_docker_log_are_not_an_engines_log(read):
    (line,) = in_docker(b'{"tokens": [1, 2]}\n').decode().splitlines()[:1]
    assert shown(read(line, fields={"tokens": "log.tokens"})[0]) == [([1, 2], {})]
