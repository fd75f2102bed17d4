"""Batches, refused requests, and the bodies of endpoints other than completions."""

import json

import pytest

from kvaudit.core.errors import InputError
from kvaudit.evidence.requests import RequestLog, Tally
from tests.captures import FIXTURES
from tests.evidence.requests.bodies import read_tokenizer, user, write_log, write_tokenizer

REAL = FIXTURES / "logs/vllm-0.31"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return read_tokenizer(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture(params=["alone", "with a tokenizer"])
def read(request, tmp_path):
    tokenizer = None if request.param == "alone" else request.getfixturevalue("tokenizer")

    def read(*lines, **fields):
        log, tally = write_log(tmp_path, *lines), Tally()
        requests = RequestLog([log], fields=fields, tokenizer=tokenizer).requests(tally)
        return [(each.tokens.tolist(), each.scope.get("salt")) for each in requests], tally

    return read


BODY = {"prompt": [[1, 2], [3]], "cache_salt": "a"}


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        (BODY, {}),
        ({"url": "/v1/completions", "body": json.dumps(BODY)}, {}),
        ({"input_ids": [[1, 2], [3]], "salt": "a", "prompt": ["x", "y"]}, {}),
        ({"tokens": [[1], [3]], "output_tokens": [[2], []], "salt": "a"}, {}),
        ({"sent": BODY}, {"tokens": "sent.prompt", "salt": "sent.cache_salt"}),
        (BODY | {"prompt": [[0, 1, 2], [3]], "truncate_prompt_tokens": 2}, {}),
        ({"query": [], "items": [[1, 2], [3]], "label_token_ids": [5], "cache_salt": "a"}, {}),
    ],
)
def test_a_batch_is_a_request_a_list(read, line, fields):
    requests, tally = read(line, **fields)
    assert requests == [([1, 2], "a"), ([3], "a")]
    assert (tally.requests, list(tally.doubts())) == (2, [])


@pytest.mark.parametrize(
    "line",
    [
        {"tokens": [[1], 2]},
        {"tokens": [[1], [2]], "output_tokens": [3]},
        {"tokens": [[1], [2]], "output_tokens": [[3]]},
        {"tokens": [[1], [2]], "salt": ["a", "b"]},
    ],
)
def test_an_unclear_batch_is_a_bad_line(read, line):
    with pytest.raises(InputError, match="log:1: "):
        read(line)


@pytest.mark.parametrize("status", [400, "401", 429, 498])
@pytest.mark.parametrize("rest", [{}, {"tokens": [1], "cacheSalt": "a"}, {"body": BODY}])
def test_a_refused_request_is_only_counted(read, status, rest):
    requests, tally = read({"status_code": status, **rest})
    assert (requests, list(tally.doubts())) == ([], [])
    assert "Refused requests skipped: 1" in " ".join(tally.notes())


@pytest.mark.parametrize(
    "fields",
    [
        *({"status": status} for status in (200, 399, 408, 499, 504, "failed", None)),
        {"status": 200, "status_code": 400},
        {"upstream": {"status": 400}},
    ],
)
def test_any_other_request_claims_its_keys(read, fields):
    assert read({"tokens": [1], **fields})[0] == [([1], None)]


def test_the_status_can_be_mapped_or_ignored(read):
    line = {"tokens": [1], "status": 400, "http": {"code": 200}}
    assert read(line, status="-")[0] == read(line, status="http.code")[0] == [([1], None)]


def test_real_bodies_give_the_keys_that_vllm_stored(kvaudit):
    given = "--requests", REAL / "bodies.jsonl", "--tokenizer", REAL / "tokenizer"
    adapter = "--adapter-path", "acme=adapters/acme"
    run = kvaudit("scan", REAL / "listing.txt", *given, *adapter, "--format=json")
    assert (run.json["requests"], run.json["coverage"], run.json["doubts"]) == (12, 1, [])
    assert [finding["rule"] for finding in run.json["findings"]] == ["field-dropped"]


@pytest.mark.parametrize(
    ("endpoint", "fields"),
    [
        ("responses", {"tools": [{"type": "function", "name": "f"}]}),
        ("responses", {"previous_response_id": "r"}),
        ("responses", {"truncation": "auto"}),
        ("responses", {"kv_transfer_params": {"prompt_token_ids": [1]}}),
        ("responses", {"input": [{"type": "function_call_output", "output": "a"}]}),
        ("responses", {"input": [user([{"type": "input_image", "image_url": "a"}])]}),
        ("responses", {"input": [{"role": "assistant", "content": "a", "status": "incomplete"}]}),
        ("messages", {"thinking": {"type": "disabled"}}),
        ("messages", {"tools": [{"type": "web_search", "name": "f"}]}),
        ("messages", {"messages": [user([{"type": "image", "source": {}}])]}),
        ("messages", {"messages": [user("a"), {"role": "system", "content": "b"}]}),
    ],
)
def test_what_is_not_reproduced_is_a_doubt(tmp_path, tokenizer, endpoint, fields):
    plain = {"input": "a"} if endpoint == "responses" else {"messages": [user("a")]}
    lines = ({"url": f"/v1/{endpoint}", "body": body} for body in (plain, plain | fields))
    tally = Tally()
    requests = RequestLog([write_log(tmp_path, *lines)], tokenizer=tokenizer).requests(tally)
    assert [each.location.line for each in requests] == [1]
    assert "cannot be rendered" in " ".join(tally.doubts())
