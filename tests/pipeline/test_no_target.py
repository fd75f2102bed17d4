"""`scan` on evidence alone, and `--require`."""

import json

import pytest

from tests.captures import CAPTURES, read_lines, store_and_log, truth

STORE, _, LOG = store_and_log("vllm-0.30-store")
ALONE = "scan", "--requests", CAPTURES / "vllm-0.30-collision/requests.jsonl"
OLD, NEW = (("--from", name, "--block-size", 16) for name in ("vllm@0.30:seed=0", "vllm@0.31"))


def test_each_key_is_an_entry(kvaudit, tmp_path):
    run = kvaudit(*ALONE, *OLD, "--format", "json", "--entries", tmp_path / "entries")
    assert (run.code, run.json["target"], run.json["kind"]) == (1, None, "evidence")
    entries, facts = read_lines(tmp_path / "entries"), truth("vllm-0.30-collision")
    hashes = {key for request in facts["requests"] for key in request["block_hashes"]}
    assert sorted(each["key"] for each in entries) == sorted(hashes)
    shared = {each["key"] for each in entries if each["status"] == "shared"}
    assert shared == set(facts["shared_hashes"])
    assert kvaudit(*ALONE, *NEW).code == 0


def test_keys_that_differ_only_in_their_suffix_are_two_entries(kvaudit):
    store, *log = store_and_log("lmcache-0.5.6-l2")
    stored = kvaudit("scan", store, *log, "--format", "json").json
    scheme = "--from", stored["from"], "--block-size", stored["block_size"]
    alone = kvaudit("scan", *log, *scheme, "--format", "json").json
    assert alone["entries"] == stored["entries"]


@pytest.mark.parametrize("form", ["text", "sarif", "junit", "html"])
def test_no_format_suggests_a_migration(kvaudit, form):
    run = kvaudit(*ALONE, *OLD, "--format", form)
    assert run.code == 1
    assert not any(word in run.out for word in ("--trust-log --out", "Migrating", "None"))


@pytest.mark.parametrize("given", [(), OLD[:2], OLD[2:]])
def test_a_log_needs_its_scheme_and_block_size(kvaudit, given):
    run = kvaudit(*ALONE, *given, "--format", "json")
    (doubt,) = run.json["doubts"]
    assert (run.code, "--from" in doubt, "--block-size" in doubt) == (3, True, True)


def test_a_log_without_a_whole_block_is_not_clean(kvaudit):
    assert kvaudit(*ALONE, "--from", "vllm@0.31", "--block-size", 1024).code == 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["scan"], "give a TARGET, or --requests"),
        ([*ALONE, "--only", "x"], "needs a TARGET"),
        ([*ALONE, "--from", "vlm", "--block-size", 16], "--from:"),
        ([*ALONE, "--require", "tenant"], "--require takes one of salt,"),
        (["verify", "--requests", LOG], "TARGET"),
        (["migrate", "--requests", LOG, "--to", "vllm@0.31", "--dry-run"], "TARGET"),
    ],
)
def test_bad_usage(kvaudit, arguments, cause):
    run = kvaudit(*arguments)
    assert (run.code, cause in run.words) == (2, True)


@pytest.mark.parametrize("scheme", [NEW, ()], ids=["hashed", "no scheme"])
def test_requests_without_a_required_field(kvaudit, tmp_path, scheme):
    scopes = [{"salt": "s"}, {"salt": ""}, {"lora_name": "a", "lora_path": "/a"}, {"salt": ""}]
    log = tmp_path / "log"
    log.write_text("".join(json.dumps({"tokens": [1] * 16} | each) + "\n" for each in scopes))
    required = "--require", "salt", "--require", "adapter"
    run = kvaudit("scan", "--requests", log, *scheme, *required, "--format", "json")
    lines = {f["fields"][0]: [at[-1] for at in f["locations"]] for f in run.json["findings"]}
    assert (run.code, lines) == (1, {"salt": list("234"), "adapter": list("124")})
    assert {f["rule"] for f in run.json["findings"]} == {"missing-scope"}


def test_a_requirement_that_no_request_was_checked_for_is_a_doubt(kvaudit):
    run = kvaudit("scan", STORE, "--require", "salt", "--format", "json")
    assert any("--require had no request" in doubt for doubt in run.json["doubts"])
