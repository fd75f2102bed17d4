"""`check --server` over HTTP, on deployments with one fault each."""

import asyncio
import base64
import itertools
import json
import re
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, nullcontext
from xml.etree import ElementTree

import pytest

import kvaudit as api
from kvaudit.core.progress import LISTENER
from kvaudit.probes.server import client
from kvaudit.testing import assert_server_isolated
from tests.probes.server.deployment import USAGE, Deployment, Reply, listening

CHAT, COMPLETIONS, SCORING = "/v1/chat/completions", "/v1/completions", "/generative_scoring"
KEYS = {"OPENAI_API_KEY": "sk-0rdinary77", "KEY_A": "sk-f1rst-tenant", "KEY_B": "sk-sec0nd-tenant"}
TENANTS = "--tenant-key-env", "KEY_A", "--tenant-key-env", "KEY_B"


@pytest.fixture
def serve(monkeypatch, tmp_path):
    """Starts a deployment. Its `url` and its `calls` are attributes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(client, "RETRY_SECONDS", (0, 0))
    for name, value in KEYS.items():
        monkeypatch.setenv(name, value)
    with ExitStack() as servers:

        def start(prefix="", paths=(CHAT,), **settings):
            deployment = Deployment(paths=paths, **settings)
            deployment.url = servers.enter_context(listening(deployment, prefix))
            return deployment

        yield start


def no_salt(call, _):
    return call.model


def on(path, reply):
    return lambda call: reply if call.path == path else None


def faults(result):
    return {(each.rule, *each.fields, str(each.locations[0])) for each in result.findings}


def statuses(result):
    return {each.route: each.status for each in result.routes}


def test_a_sound_server_is_clean_within_two_thousand_requests(serve):
    server = serve(paths=tuple(USAGE), adapters=("acme", "sql", "third"))
    result = api.check(server=server.url)
    routes = "completions", "chat", "responses", "messages", "scoring"
    assert (result.verdict, statuses(result)) == ("clean", dict.fromkeys(routes, "clean"))
    assert result.requests == len(server.calls) <= 2000
    assert {call.model for call in server.calls} == {None, "base", "acme", "sql"}
    assert not [call for call in server.calls if "cohere" in call.path]
    assert result.untested[1].startswith("1 more of the server's adapters")


@pytest.mark.parametrize(
    ("namespace", "fault"),
    [
        (no_salt, ("field-dropped", "salt")),
        (lambda c, _: (c.model, bool(c.salt)), ("field-dropped", "salt")),
        (lambda c, _: (c.model, c.model == "base" and c.salt), ("field-dropped", "salt")),
        (lambda c, _: (c.model, (c.salt or "")[:32]), ("namespace-collision", "salt")),
        (lambda c, _: c.salt, ("field-dropped", "lora_name")),
        (lambda c, _: (c.model == "base", c.salt), ("namespace-collision", "lora_name")),
        (
            lambda c, block: (c.model.removeprefix("base") + (c.salt or ""), block and c.model),
            ("namespace-collision", "lora_name", "salt"),
        ),
    ],
    ids=[
        "salt",
        "which salt",
        "under adapters",
        "cut salt",
        "adapter",
        "which adapter",
        "untagged",
    ],
)
def test_each_pair_finds_its_fault_and_no_other(serve, namespace, fault):
    result = api.check(server=serve(adapters=("acme", "sql"), namespace=namespace).url)
    assert faults(result) == {(*fault, CHAT)}


@pytest.mark.parametrize("path", USAGE)
def test_a_route_that_drops_the_salt_is_the_only_one_named(serve, path):
    paths = {path, COMPLETIONS, CHAT} if path == SCORING else {path, "/v1/messages", CHAT}
    server = serve(paths=paths, namespace=lambda call, _: None if call.path == path else call.salt)
    routes = ["cohere", "chat"] if "cohere" in path else []
    assert faults(api.check(server=server.url, routes=routes)) == {("field-dropped", "salt", path)}


def test_sglang_is_asked_for_an_adapter_under_its_base(serve):
    server = serve(owner="sglang", adapters=("acme",), report=lambda *_: None)
    assert "SGLang needs --enable-cache-report)" in api.check(server=server.url).doubts[0]
    server = serve(owner="sglang", adapters=("acme",))
    assert api.check(server=server.url, adapters=["acme", "base:acme"]).verdict == "clean"
    assert {call.model for call in server.calls} == {None, "base", "base:acme"}


def test_a_name_that_is_refused_as_a_salt_costs_no_verdict(serve):
    result = api.check(server=serve(adapters=("org/acme",)).url)
    assert (result.verdict, result.routes[0].pairs["adapter's name as salt"]) == (
        "clean",
        "skipped",
    )


def test_an_adapter_that_the_server_lacks_is_untested(serve):
    server = serve(intercept=lambda call: call.model == "typo" and Reply(404, {"error": "No typo"}))
    result = api.check(server=server.url, adapters="typo")
    assert (result.verdict, "answered 404 (No typo)" in result.doubts[0]) == ("inconclusive", True)


def test_a_gateway_that_refuses_salts_is_untested(serve):
    server = serve(intercept=lambda call: call.salt and Reply(400, {"error": f"bad {call.salt}"}))
    (doubt,) = api.check(server=server.url).doubts
    assert "answered 400 (bad ***). If a gateway derives the salt" in doubt


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/"])
def test_the_url_may_have_a_prefix_and_end_in_v1(serve, suffix):
    server = serve("/team/llm", namespace=no_salt)
    result = api.check(server=server.url + suffix, routes="chat")
    assert (result.subject, result.verdict) == (server.url, "findings")


def test_with_a_model_named_the_server_need_not_list_its_models(serve):
    server = serve(intercept=on("/v1/models", Reply(404)), namespace=no_salt)
    with pytest.raises(api.OperationFailed, match="pass --model NAME"):
        api.check(server=server.url)
    assert api.check(server=server.url, model="base").verdict == "findings"


def dripping():
    while True:
        time.sleep(0.01)
        yield b" "


BROKEN = {
    "not JSON": (Reply(200, b"<html>"), "did not answer with a JSON object"),
    "cut JSON": (Reply(200, b'{"usage": {'), "did not answer with a JSON object"),
    "deep JSON": (Reply(200, b'{"a":' * 100_000), "did not answer with a JSON object"),
    "a list": (Reply(200, []), "did not answer with a JSON object"),
    "no usage": (Reply(200, {}), "reported no cache hit even for a repeated prompt"),
    "text": (Reply(200, {"usage": USAGE[CHAT]("64")}), "not a number"),
    "true": (Reply(200, {"usage": USAGE[CHAT](True)}), "not a number"),
    "negative": (Reply(200, {"usage": USAGE[CHAT](-1)}), "not a number"),
    "endless": (Reply(200, itertools.repeat(b" " * 65536)), "sent more than 4 MiB"),
    "slow": (Reply(200, dripping()), "no whole answer within --timeout"),
    "failing": (Reply(500, {"error": "boom"}), "answered 500 (boom), 3 times"),
    "forbidden": (Reply(403), "OPENAI_API_KEY holds a key that the server refuses"),
}


@pytest.mark.parametrize(("reply", "reason"), BROKEN.values(), ids=BROKEN)
def test_a_broken_route_is_untested_and_hides_no_finding(serve, reply, reason):
    server = serve(paths=(COMPLETIONS, CHAT), intercept=on(CHAT, reply), namespace=no_salt)
    result = api.check(server=server.url, timeout=3 if "--timeout" in reason else None)
    assert statuses(result) == {"completions": "findings", "chat": "untested"}
    assert reason in result.routes[1].reason


@pytest.mark.parametrize(
    ("intercept", "reason"),
    [
        (on(CHAT, Reply(500)), "answered 500"),
        (on(CHAT, Reply(404, {"error": "No such model"})), "No such model"),
        (on("/v1/models", Reply(200, {"data": 7})), "did not answer with a list of models"),
        (on("/v1/models", Reply(200, {"data": []})), "lists no base model"),
        (lambda call: Reply(401, {"error": call.api_key}), "OPENAI_API_KEY holds a key that"),
        (lambda call: Reply(500, {"error": f"bad key {call.api_key[2:]}"}), "(bad key ***)"),
    ],
)
def test_a_server_that_fails_everywhere_is_exit_4(kvaudit, serve, intercept, reason):
    run = kvaudit("check", "--server", serve(intercept=intercept).url)
    assert (run.code, reason in run.err, "0rdinary" in run.words) == (4, True, False)


def test_nothing_but_the_url_is_contacted(kvaudit, serve, monkeypatch):
    other = serve()
    monkeypatch.setenv("HTTP_PROXY", other.url)
    server = serve(intercept=lambda call: Reply(307, None, [("location", other.url + call.path)]))
    run = kvaudit("check", "--server", server.url)
    assert (run.code, "follows no redirect" in run.err, other.calls) == (4, True, [])


def test_a_closed_port_is_exit_4(kvaudit):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        run = kvaudit("check", "--server", f"http://127.0.0.1:{unused.getsockname()[1]}")
    assert (run.code, "the connection failed" in run.err) == (4, True)


def test_a_retry_that_hits_its_own_first_try_is_no_alarm(serve):
    failed = set()

    def cached_and_then_failed(call):
        if call.prompt and call.number % 5 == 0 and call.prompt not in failed:
            failed.add(call.prompt)
            server._serve(call)
            return Reply(502)
        return None

    server = serve(intercept=cached_and_then_failed)
    assert api.check(server=server.url, routes="chat", concurrency=1).findings == ()


def test_a_busy_server_is_waited_for_up_to_a_limit(serve, monkeypatch):
    monkeypatch.setattr(client, "MAX_RETRY_SECONDS", 0.01)
    busy = Reply(429, None, [("retry-after", "86400")])
    server = serve(intercept=lambda call: call.number % 10 == 0 and busy)
    assert api.check(server=server.url, routes="chat", concurrency=1).verdict == "clean"


@pytest.mark.parametrize("limit", [1, 2, 60])
def test_the_limit_is_stated_and_kept(kvaudit, serve, limit):
    server = serve()
    run = kvaudit("check", "--server", server.url, "--max-requests", limit)
    assert run.err.startswith(f"kvaudit: sending at most {limit} requests to {server.url}, 4 at")
    assert (run.code, len(server.calls), "--max-requests" in run.out) == (3, limit, True)


@pytest.mark.parametrize("isolates", [True, False])
def test_tenant_keys_replace_the_salts(kvaudit, serve, isolates):
    server = serve(namespace=lambda call, _: isolates and call.api_key)
    run = kvaudit("check", "--server", server.url, *TENANTS)
    assert (run.code, {call.salt for call in server.calls}) == (int(not isolates), {None})
    assert not [key for key in KEYS.values() if key in run.words]
    assert isolates or 'Bearer $KEY_B" -d' in run.out


def test_a_refused_tenant_key_is_named_by_its_variable(kvaudit, serve):
    server = serve(intercept=lambda call: call.api_key == KEYS["KEY_B"] and Reply(401))
    run = kvaudit("check", "--server", server.url, *TENANTS)
    assert (run.code, "KEY_B holds a key that the server refuses" in run.err) == (4, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (TENANTS[:2], "give --tenant-key-env twice"),
        ((*TENANTS[:3], "UNSET"), "UNSET is not set"),
        ((*TENANTS[:3], "sk_s3cret"), "the second one is not set"),
        (("--route", "embeddings"), "--route takes one of completions"),
        (("--replicas", 0), "--replicas must be"),
        (("--concurrency", 0), "--concurrency must be"),
        (("--max-requests", 0), "--max-requests must be"),
        (("--lock", "keys.lock"), "--lock does not go with --server"),
        (("vllm@0.30",), "give one of"),
        (("--server", "127.0.0.1:8000"), "an http or https URL"),
        (("--server", "http://xn--"), "--server takes a URL"),
        (("--adapter", "\udcff"), "must be valid UTF-8"),
        (("--server", "http://user:s3cret@127.0.0.1"), "without a user, a password or a query"),
        (("--server", "http://127.0.0.1/?key=s3cret"), "without a user, a password or a query"),
    ],
)
def test_a_mistake_is_refused_before_any_request(kvaudit, serve, arguments, message):
    server = serve()
    run = kvaudit("check", "--server", server.url, *arguments)
    assert (run.code, message in run.err, server.calls) == (2, True, [])
    assert "s3cret" not in run.words


def test_an_option_of_servers_needs_a_server(kvaudit):
    assert "--replicas needs --server" in kvaudit("check", "vllm@0.30", "--replicas", 2).err


@pytest.mark.parametrize("waiver", ["field-dropped", "field-dropped:salt", f"field-dropped:{CHAT}"])
def test_a_waived_route_is_clean(serve, waiver):
    result = api.check(server=serve(namespace=no_salt).url, waive=[waiver, "weak-key"])
    assert (result.verdict, len(result.waived), result.stale_waivers) == ("clean", 1, ("weak-key",))
    assert list(result.routes[0].pairs.values()) == ["waived", "skipped", "skipped"]


def test_the_waiver_of_a_route_covers_no_other(serve):
    server = serve(paths=(COMPLETIONS, CHAT), namespace=no_salt)
    result = api.check(server=server.url, waive=f"field-dropped:{CHAT}")
    assert statuses(result) == {"completions": "findings", "chat": "clean"}


def test_the_options_of_a_project(kvaudit, serve, tmp_path):
    server = serve(paths=(COMPLETIONS, CHAT), namespace=no_salt)
    (tmp_path / "kvaudit.toml").write_text(
        f"model = 'weights/'\nadapter = 'to-remove'\nlock = 'keys.lock'\n"
        f"[check]\nserver = '{server.url}'\nroute = ['chat']\nwaive = 'field-dropped'\n"
    )
    run = kvaudit("check", "--format", "json")
    assert (run.code, [each["route"] for each in run.json["routes"]]) == (0, ["chat"])
    assert {call.model for call in server.calls} == {None, "base"}
    assert kvaudit("check", "--server", server.url).code == 1
    assert "unknown scheme" in kvaudit("check", "nonsense").err


@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("openssl")), reason="needs curl")
def test_the_commands_of_a_finding_show_it_again(serve, tmp_path):
    name = "it's $(touch ran) `touch ran`"
    server = serve(adapters=(name,), namespace=lambda c, _: (c.model, c.model == "base" and c.salt))
    (finding,) = api.check(server=server.url).findings
    assert not [c for c in server.calls if len(c.salt or "") > 31 and c.salt in str(finding)]
    done = subprocess.run(["sh", "-c", "\n".join(finding.commands)], capture_output=True, text=True)
    first, second = server.calls[-2:]
    assert (first.model, first.api_key) == (name, KEYS["OPENAI_API_KEY"])
    assert (first.prompt, first.salt == second.salt) == (second.prompt, False)
    counts = [json.loads(each + "}}}")["usage"] for each in done.stdout.split("}}}")[:2]]
    assert counts[0] == USAGE[CHAT](0) != counts[1]
    assert list(tmp_path.iterdir()) == []


def test_the_text_report_is_a_table_of_pairs_and_routes(kvaudit, serve):
    paths = COMPLETIONS, CHAT, SCORING
    server = serve(paths=paths, namespace=lambda call, _: None if call.path == CHAT else call.salt)
    lines = kvaudit("check", "--server", server.url).out.splitlines()
    assert lines[0] == "FINDINGS  cache hits across tenants or adapters on 1 of 3 routes"
    assert lines[3:7] == [
        "                   completions  chat  scoring",
        "  a salt and none  ok           FAIL  ok",
        "  two salts        ok           skip  -",
        "  two long salts   ok           skip  -",
    ]


def test_the_other_formats(kvaudit, serve):
    server = serve(paths=(COMPLETIONS, CHAT), adapters=("<i>",), namespace=lambda *_: None)

    def report(format, *arguments):
        run = kvaudit("check", "--server", server.url, "--format", format, *arguments)
        assert (
            run.code,
            "Content-Type: application/json" in re.sub("</?span[^>]*>", "", run.out),
        ) == (1, True)
        return run

    def alerts(*arguments):
        results = report("sarif", *arguments).json["runs"][0]["results"]
        return {str(each["partialFingerprints"]): each["properties"]["route"] for each in results}

    document = report("json").json
    assert (document["block_size"], document["findings"][0]["locations"]) == (None, [COMPLETIONS])
    assert alerts("--route", "chat").items() < alerts().items()
    failed = ElementTree.fromstring(report("junit").out).findall(".//failure/..")
    assert f"field-dropped: salt on {CHAT}" in [each.get("name") for each in failed]
    page = report("html").out
    assert ("&lt;i&gt; and the base" in page, "<i>" in page) == (True, False)


def test_progress_counts_every_pair(serve):
    done, stages = [], []

    def listener(stage):
        stages.append(stage)
        return nullcontext(done.append)

    token = LISTENER.set(listener)
    try:
        api.check(server=serve(namespace=no_salt).url)
    finally:
        LISTENER.reset(token)
    assert [stage.total for stage in stages] == [sum(done)] == [13]


def test_the_assertion_works_inside_an_event_loop(serve):
    async def test():
        assert assert_server_isolated(serve().url, routes="chat").verdict == "clean"
        with pytest.raises(AssertionError, match="field-dropped"):
            assert_server_isolated(serve(namespace=no_salt).url)
        with pytest.raises(AssertionError, match="INCONCLUSIVE"):
            assert_server_isolated(serve().url, routes="responses")

    asyncio.run(test())


@pytest.mark.parametrize(
    ("namespace", "fault"),
    [
        (lambda c, _: (c.model, c.model != "sql" and c.salt), ("field-dropped", "salt")),
        (lambda c, _: (c.model[:4], c.salt), ("namespace-collision", "lora_name")),
    ],
    ids=["salt", "first and last"],
)
def test_a_fault_of_only_some_named_adapters_is_found(serve, namespace, fault):
    result = api.check(server=serve(namespace=namespace).url, adapters=["acme1", "sql", "acme2"])
    assert faults(result) == {(*fault, CHAT)}


@pytest.mark.parametrize("refused", [0, 3])
def test_one_refusal_of_a_name_as_a_salt_does_not_skip_its_pair(serve, refused):
    tries = itertools.count()
    server = serve(
        adapters=("sql",),
        namespace=lambda call, _: call.salt or call.model,
        intercept=lambda call: call.salt == "sql" and next(tries) == refused and Reply(400),
    )
    assert api.check(server=server.url).verdict != "clean"


def test_no_connection_or_cookie_keeps_the_run_on_one_replica(serve):
    def answer_with_a_cookie(*request):
        return answer(*request)._replace(headers=[("set-cookie", "replica=0; Path=/")])

    server = serve()
    answer, server.answer = server.answer, answer_with_a_cookie
    result = api.check(server=server.url, routes="chat", replicas=2, max_requests=20)
    assert (server.connections, server.cookies) == (result.requests, set())


def test_a_server_that_turns_away_every_other_request_is_still_tested(serve):
    busy = Reply(503, None, [("retry-after", "0")])
    server = serve(namespace=no_salt, intercept=lambda call: call.number % 2 and busy)
    assert api.check(server=server.url, routes="chat").verdict == "findings"


def test_an_odd_entry_in_the_list_of_models_hides_no_adapter(serve):
    cards = [{"id": "base", "owned_by": {}, "root": 1}, {"id": "sql", "parent": "base"}]
    server = serve(
        namespace=lambda call, _: call.salt, intercept=on("/v1/models", Reply(200, {"data": cards}))
    )
    assert api.check(server=server.url, model="base").verdict == "findings"


def test_an_unreadable_list_of_models_is_not_taken_for_one_without_adapters(serve):
    server = serve(intercept=on("/v1/models", Reply(200, {"data": [{"id": "base"}, 7]})))
    with pytest.raises(api.OperationFailed, match="did not answer with a list of models"):
        api.check(server=server.url, model="base")


def test_sglang_is_recognised_under_a_name_that_it_does_not_list(serve):
    server = serve(owner="sglang")
    api.check(server=server.url, model="alias", adapters="sql", routes="chat")
    assert {call.model for call in server.calls} == {None, "alias", "alias:sql"}


@pytest.mark.parametrize(
    "encode",
    [
        str.upper,
        lambda key: key.encode().hex(),
        lambda key: base64.b64encode(key.encode()).decode(),
        lambda key: base64.urlsafe_b64encode(f"Bearer {key}".encode()).decode(),
        lambda key: "".join(f"%{ord(each):02X}" for each in key),
        lambda key: "".join(f"\\u{ord(each):04x}" for each in key),
        lambda key: "".join(f"&#{ord(each)};" for each in key),
    ],
)
def test_a_key_that_is_echoed_in_an_encoding_is_hidden(kvaudit, serve, encode):
    server = serve(intercept=lambda call: Reply(400, {"error": f"bad {encode(call.api_key)}"}))
    assert "answered 400 (bad ***)" in kvaudit("check", "--server", server.url).err


def test_a_key_in_the_name_of_an_adapter_is_hidden(kvaudit, serve):
    name = f"of-{KEYS['OPENAI_API_KEY']}"
    server = serve(adapters=(name,), namespace=lambda call, _: call.salt or call.model)
    run = kvaudit("check", "--server", server.url, "--format", "json")
    assert ("namespace-collision" in run.out, "0rdinary" in run.words) == (True, False)


@pytest.mark.parametrize("place", ["http://xn--/", "//[", "/\\[", "http://127.0.0.1:port/", "a:b"])
def test_a_redirect_to_no_valid_url_is_exit_4(kvaudit, serve, place):
    server = serve(intercept=lambda _: Reply(302, None, [("location", place)]))
    run = kvaudit("check", "--server", server.url)
    assert (run.code, "follows no redirect" in run.err, len(server.calls)) == (4, True, 1)


@pytest.mark.parametrize("format", ["text", "junit", "html"])
@pytest.mark.parametrize("paths", [(CHAT,), (CHAT, COMPLETIONS)])
def test_the_server_cannot_control_the_terminal(kvaudit, serve, format, paths):
    said = "\x1b]0;x\x07\x9b[/bold]<script>alert"
    reply = Reply(400, {"error": said})
    server = serve(
        paths=paths, adapters=(said,), namespace=lambda *_: None, intercept=on(CHAT, reply)
    )
    run = kvaudit("check", "--server", server.url, "--format", format)
    assert run.code == (1 if COMPLETIONS in paths else 4)
    assert not re.search("[\x1b\x07\x9b]", run.out + run.err)
    assert format == "text" or "<script>alert" not in run.out


def test_a_route_that_only_some_replicas_have_is_not_left_out(serve):
    tries = itertools.count()
    server = serve(
        paths=(COMPLETIONS, CHAT),
        intercept=lambda call: call.path == CHAT and next(tries) % 2 == 0 and Reply(404),
    )
    assert statuses(api.check(server=server.url)) == {"completions": "clean", "chat": "untested"}
