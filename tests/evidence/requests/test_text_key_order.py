"""Requests that the order of their JSON keys keeps apart."""

import json

import pytest

import kvaudit as api
from kvaudit.evidence.requests import RequestLog
from kvaudit.evidence.requests.text import key_order as rereading
from kvaudit.pipeline.workers import Workers
from tests.captures import store_and_log
from tests.evidence.requests.bodies import (
    calling,
    chat,
    read_tokenizer,
    tool,
    user,
    write_log,
    write_tokenizer,
)

pytest.importorskip("transformers")

STORE, _, LOG = store_and_log("vllm-0.35-store")
ONE, OTHER = [tool("city", "when")], [tool("when", "city")]
PROPERTIES = "tools[0].function.parameters.properties"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def findings(tmp_path, folder):
    def findings(*lines, **options):
        logs = [LOG, write_log(tmp_path, *lines)]
        return api.scan(STORE, requests=logs, tokenizer=folder, **options).findings

    return findings


@pytest.fixture
def text(tmp_path, folder):
    """A character a token."""

    def text(body):
        log = RequestLog([write_log(tmp_path, body, name="one")], tokenizer=read_tokenizer(folder))
        return "".join(map(chr, next(log.requests()).tokens))

    return text


def test_the_finding_has_the_path_the_cost_and_both_places(findings, text):
    (finding,) = findings(chat(tools=ONE), chat("Other"), chat(tools=OTHER), chat(tools=OTHER))
    rendered = text(chat(tools=ONE))
    assert finding.rule == "order-sensitive"
    assert f"keys of {PROPERTIES} in" in finding.message
    assert f": {len(rendered) - rendered.index('city')}." in finding.message
    assert [place.line for place in finding.locations] == [1, 3]


def test_of_two_conversations_only_the_common_start_counts(findings, text):
    (finding,) = findings(chat("Rain?", tools=ONE), chat("Snow?", tools=OTHER))
    rendered = text(chat("Rain?", tools=ONE))
    assert f": {rendered.index('Rain') - rendered.index('city')}." in finding.message


def test_a_cause_has_one_finding_however_many_tenants_and_requests(findings):
    bodies = [
        chat(words, tools=tools, cache_salt=salt)
        for salt in ("hunter2", "hunter3")
        for words in "ab"
        for tools in (ONE, OTHER)
    ]
    (finding,) = findings(*bodies)
    assert len(finding.namespaces) == 2
    assert "hunter" not in repr(finding)


@pytest.mark.parametrize(
    "bodies",
    [
        [chat(tools=ONE), chat(tools=OTHER, cache_salt="a")],
        [chat(tools=ONE), chat(tools=[tool("when", "town")])],
        [chat(tools=ONE + OTHER), chat(tools=ONE + OTHER, temperature=1)],
        [chat(tools=[tool("a"), tool("b")]), chat(tools=[tool("b"), tool("a")])],
        [chat(tools=ONE), chat(tools=[dict(reversed(ONE[0].items()))])],
    ],
    ids=["tenants", "other tools", "one order", "a list's order", "an order that vLLM drops"],
)
def test_other_differences_are_no_finding(findings, bodies):
    assert not findings(*bodies)


@pytest.mark.parametrize(
    ("template", "second"),
    [
        ("{{ messages }}", chat(tools=OTHER)),
        ("{{ tools | tojson(sort_keys=True) }}{{ messages }}", chat(tools=OTHER)),
        ("{{ messages }}{{ tools }}", chat("Other", tools=OTHER)),
    ],
)
def test_an_order_that_costs_nothing_is_no_finding(findings, tmp_path, template, second):
    (tmp_path / "template").write_text(template)
    assert not findings(chat(tools=ONE), second, chat_template=tmp_path / "template")


def with_default(value):
    schema = {"properties": {"default": {"default": {"hunter2": value}}}}
    return chat(tools=[{"function": {"name": "f", "parameters": schema}}])


@pytest.mark.parametrize(
    ("body", "path"),
    [
        (
            lambda value: {"messages": [user("a"), calling(json.dumps({"hunter2": value}))]},
            "messages[1].tool_calls[0].function.arguments",
        ),
        (lambda value: chat(documents=[value]), "documents[0]"),
        (with_default, f"{PROPERTIES}.default.default"),
    ],
)
def test_a_path_ends_before_a_client_s_data(findings, body, path):
    value = {"hunter3": "a", "hunter4": "b"}
    (finding,) = findings(body(value), body(dict(reversed(value.items()))))
    assert f"keys of {path} in" in finding.message
    assert "hunter" not in finding.message


def test_pairs_are_found_across_batches_files_and_workers(tmp_path, folder, monkeypatch):
    logs = [write_log(tmp_path, chat(tools=t), name=n) for n, t in (("a", ONE), ("b", OTHER))]
    alone = api.scan(STORE, requests=[LOG, *logs], tokenizer=folder, jobs=1)
    with Workers(2, None, None) as workers:
        workers._start()
        spread = api.scan(
            STORE, requests=[LOG, *logs], tokenizer=folder, executor=workers._executor
        )
    assert spread.findings == alone.findings
    assert [place.file for place in spread.findings[0].locations] == list(map(str, logs))


def test_a_common_cause_does_not_crowd_out_a_rare_one(findings, monkeypatch):
    monkeypatch.setattr(rereading, "MOST_PAIRS", 4)
    common = [chat(str(n), tools=tools) for n in range(9) for tools in (ONE, OTHER)]
    rare = [chat(documents=[dict.fromkeys(keys, "")]) for keys in ("ab", "ba")]
    assert len(findings(*common, *rare)) == 2


def test_each_order_keeps_its_own_pages(kvaudit, tmp_path, folder):
    log = write_log(tmp_path, chat(tools=ONE), chat(tools=OTHER))
    text = "--requests", log, "--tokenizer", folder
    printed = kvaudit("hash", "sglang@0.5.23", "--block-size", 16, *text).out
    first, second = (json.loads(line)["keys"] for line in printed.splitlines())
    assert first[-1] != second[-1]
    listing = tmp_path / "listing"
    listing.write_text("".join(f"{key}_model_0_1.bin\n" for key in {*first, *second}))
    result = api.scan(listing, requests=log, tokenizer=folder)
    assert "order-sensitive" in {finding.rule for finding in result.findings}
    assert result.actions["keep"] == len({*first, *second})
