"""vLLM's releases give some request bodies different tokens. The vectors hold each one's."""

import json

import pytest

import kvaudit as api
from kvaudit.engines.vllm.chat import rules_of, rules_since
from kvaudit.evidence.requests import RequestLog, Tokenizer
from tests.evidence.requests.bodies import write_log, write_tokenizer
from tests.stores.support import vectors

pytest.importorskip("transformers")

CASES = {case["name"]: case for case in vectors("vllm-0.35-chat")}
BILLED, PLAIN = CASES["billing line, then text"], CASES["control: plain chat"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"), PLAIN["template"])


@pytest.fixture
def tokens(tmp_path, folder):
    def tokens(case, rules):
        (tmp_path / "template").write_text(case["template"])
        tokenizer = Tokenizer.of(folder, tmp_path / "template", rules)
        log = RequestLog([write_log(tmp_path, case["body"])], tokenizer=tokenizer)
        return sorted(tuple(request.tokens.tolist()) for request in log.requests())

    return tokens


@pytest.mark.parametrize("name", CASES)
def test_a_body_gets_the_tokens_of_its_release_or_of_all(tokens, name):
    case = CASES[name]
    for release, expected in case["tokens"].items():
        assert tokens(case, rules_of(api.get_scheme(f"vllm@{release}"))) == [tuple(expected)]
    assert tokens(case, rules_since(None)) == sorted(set(map(tuple, case["tokens"].values())))


@pytest.mark.parametrize(
    ("name", "specs", "releases"),
    [
        ("billing line alone", ["vllm@0.32"], ["0.35.0"]),
        ("billing line alone", ["lmcache@0.5.6", "vllm@0.32"], ["0.35.0"]),
        ("billing line alone", ["lmcache@0.5.6", "none"], ["0.31.0", "0.35.0"]),
        ("billing line alone", ["vllm-0.31"], ["0.31.0", "0.35.0"]),
        ("messages in a namespace call", ["vllm@0.32"], ["0.31.0", "0.35.0"]),
        ("messages in a namespace call", ["vllm@0.33"], ["0.35.0"]),
        ("refusal, null content", ["vllm@0.34"], ["0.31.0", "0.35.0"]),
        ("prompt cut from the left", ["vllm@0.36"], ["0.36.0"]),
        ("forwarded ids", ["vllm@0.36"], ["0.35.0", "0.36.0"]),  # the server's flags decide
    ],
)
def test_the_oldest_writer_rules_out_only_earlier_releases(tokens, name, specs, releases):
    expected = sorted(tuple(CASES[name]["tokens"][release]) for release in releases)
    assert tokens(CASES[name], rules_since(*specs)) == expected


def keys_of(scheme, case, release, **scope):
    request = api.Request.of({"tokens": case["tokens"][release], **scope})
    return [key.hex() for key in api.get_scheme(scheme).keys(request, 4)]


def listing(tmp_path, keys):
    names = (f"m_0123456789ab_r0/{key[:3]}/{key[3:5]}_g0/{key}.bin\n" for key in keys)
    (tmp_path / "listing").write_text("".join(names))
    return tmp_path / "listing"


def test_a_store_that_several_releases_wrote_is_explained(tmp_path, folder):
    keys = {key for release in BILLED["tokens"] for key in keys_of("vllm@0.31", BILLED, release)}
    options = {"requests": write_log(tmp_path, BILLED["body"]), "tokenizer": folder}
    result = api.scan(listing(tmp_path, keys), **options)
    assert (result.verdict, result.coverage, result.requests) == ("clean", 1, 1)
    assert "depend on the vLLM release: 1 (the first: " in " ".join(result.notes)
    narrowed = api.scan(tmp_path / "listing", from_scheme="vllm@0.35", **options)
    assert narrowed.verdict == "inconclusive"
    assert "vLLM release" not in " ".join(narrowed.notes)


def test_a_collision_that_only_a_later_release_makes_is_not_missed(tmp_path, folder):
    """Without its billing line, one tenant's prompt is the other's. The key has no salt."""
    scheme = "lmcache-mp-0.4.2"
    names = (f"m@0x01000100@{k}.data\n" for k in keys_of(scheme, PLAIN, "0.35.0"))
    (tmp_path / "listing").write_text("".join(names))
    log = write_log(tmp_path, PLAIN["body"] | {"cache_salt": "a"}, BILLED["body"])
    result = api.scan(tmp_path / "listing", requests=log, tokenizer=folder, from_scheme=scheme)
    assert result.entries["shared"] == result.entries["total"] > 0


def test_a_template_that_fails_under_some_releases_is_a_doubt(tmp_path, folder):
    case = CASES["messages in a namespace call"]
    refusal = "{% if messages[0].content is string %}{{ raise_exception('no') }}{% endif %}"
    (tmp_path / "template").write_text(refusal + case["template"])
    target = listing(tmp_path, keys_of("vllm@0.35", case, "0.35.0"))
    options = {"tokenizer": folder, "chat_template": tmp_path / "template"}
    options["requests"] = write_log(tmp_path, case["body"])
    assert "under some vLLM releases" in " ".join(api.scan(target, **options).doubts)
    assert api.scan(target, from_scheme="vllm@0.35", **options).verdict == "clean"


@pytest.fixture
def hashed(kvaudit, tmp_path, folder):
    def hashed(case, *arguments):
        log = write_log(tmp_path, case["body"])
        return kvaudit(
            "hash", *arguments, "--block-size=4", "--requests", log, "--tokenizer", folder
        )

    return hashed


@pytest.mark.parametrize(
    ("case", "arguments", "release"),
    [
        (BILLED, ["vllm@0.31"], "0.31.0"),
        (BILLED, ["vllm@0.35"], "0.35.0"),
        (BILLED, ["vllm-0.29"], "0.31.0"),
        (BILLED, ["lmcache-mp@0.5.6", "--engine", "vllm@0.35"], "0.35.0"),
        (PLAIN, ["vllm-0.31"], "0.31.0"),
    ],
)
def test_hash_renders_as_the_release_does(hashed, case, arguments, release):
    run = hashed(case, *arguments)
    assert (json.loads(run.out)["keys"], run.err) == (keys_of(arguments[0], case, release), "")


@pytest.mark.parametrize("scheme", ["vllm-0.31", "lmcache-mp@0.5.6"])
def test_hash_does_not_guess_the_release(hashed, scheme):
    run = hashed(BILLED, scheme)
    assert (run.code, run.out, "vllm@RELEASE" in run.err) == (2, "", True)


def test_hash_says_that_it_assumes_the_default_flags(hashed):
    case = CASES["forwarded ids"]
    run = hashed(case, "vllm@0.36")
    assert run.json["keys"] == keys_of("vllm@0.36", case, "0.36.0")
    assert "prompt_token_ids was ignored" in run.err
