"""Logs of OpenAI request bodies. tests/engines holds their tokens against vLLM's."""

import json
import subprocess
import sys

import pytest

import kvaudit as api
from kvaudit.core.errors import InputError, NotEnoughEvidence
from kvaudit.evidence.requests import RequestLog, Tally
from tests.captures import read_lines, store_and_log
from tests.evidence.requests.bodies import (
    chat,
    read_tokenizer,
    tool,
    user,
    write_log,
    write_tokenizer,
)

pytest.importorskip("transformers")

SECRET = "hunter2"
IMAGE = chat([{"type": "image_url", "image_url": {"url": SECRET}}])
CLEAN_STORE, _, CLEAN_LOG = store_and_log("vllm-0.35-store")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def read(tmp_path, folder):
    def read(*lines, template=None, **options):
        (tmp_path / "template").write_text(template or "")
        tokenizer = read_tokenizer(folder, template and tmp_path / "template")
        log = RequestLog([write_log(tmp_path, *lines)], tokenizer=tokenizer, **options)
        tally = Tally()
        return list(log.requests(tally)), " ".join(tally.doubts())

    return read


@pytest.fixture
def scan(tmp_path, folder):
    """A clean store with its own log, and then these lines."""

    def scan(*lines, operation=api.scan, **options):
        log = write_log(tmp_path, *read_lines(CLEAN_LOG), *lines)
        return operation(CLEAN_STORE, requests=log, tokenizer=folder, **options)

    return scan


def batched(body, url="/v1/chat/completions"):
    return {"custom_id": "1", "method": "POST", "url": url, "body": body}


def test_bodies_batch_lines_and_token_ids_share_a_log(read):
    body = {"messages": [user("Hi")], "model": "sql", "cache_salt": "a"}
    requests, doubts = read(
        body,
        batched(body),
        batched(json.dumps(body)) | {"output_tokens": [9]},
        {"prompt": ["a", "b"], "model": "base"},
        {"tokens": [1, 2], "salt": "b"},
        body | {"prompt_token_ids": [3]},
        adapter_paths={"sql": "/sql"},
    )
    rendered = [256, *b"<user>Hi", 257, *b"<assistant>"]
    sql = {"salt": "a", "lora_name": "sql", "lora_path": "/sql"}
    assert [(r.tokens.tolist(), r.scope.as_record(), r.location.line) for r in requests] == [
        (rendered, sql, 1),
        (rendered, sql, 2),
        ([*rendered, 9], sql, 3),
        ([256, 97], {}, 4),
        ([256, 98], {}, 4),
        ([1, 2], {"salt": "b"}, 5),
        ([3], sql, 6),
    ]
    assert not doubts


def test_bodies_show_the_collision_that_their_token_ids_show(tmp_path, folder):
    store, _, log = store_and_log("vllm-0.30-store")
    records = read_lines(log)
    paths = {r["lora_name"]: r["lora_path"] for r in records if r.get("lora_name")}
    bodies = (
        {"prompt": r["tokens"], "model": r.get("lora_name") or "base", "cache_salt": r.get("salt")}
        for r in records
    )
    lines = (
        batched(body, "/v1/completions") | {"output_tokens": record.get("output_tokens")}
        for body, record in zip(bodies, records, strict=True)
    )
    result = api.scan(
        store, requests=write_log(tmp_path, *lines), tokenizer=folder, adapter_paths=paths
    )
    assert result.entries == api.scan(store, requests=log).entries
    assert result.entries["shared"]


@pytest.mark.parametrize("line", [chat(), {"prompt": "a"}, batched(chat()), {"sent": chat()}])
def test_without_the_option_the_error_names_it(line, tmp_path):
    fields = {"tokens": "sent"} if "sent" in line else {}
    with pytest.raises(InputError, match=r"log:1: .*--tokenizer"):
        api.scan(CLEAN_STORE, requests=write_log(tmp_path, line), fields=fields)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (IMAGE, "an image"),
        (chat([{"input_audio": {"data": SECRET}}]), "audio"),
        ({"prompt_embeds": SECRET}, "embeddings"),
        ({"prompt": "a", "suffix": SECRET}, "suffix"),
        (chat(chat_template=SECRET), "template of their own"),
        (chat(chat_template_kwargs={"chat_template": SECRET}), "template of their own"),
        (chat(chat_template_kwargs={"tokenize": True}), "tokenizer settings"),
        (chat(truncate_prompt_tokens=-1), "truncation"),
        (batched({"input": SECRET}, "/v1/embeddings"), "endpoint"),
        (batched(chat(), "/v1/messages/count_tokens"), "endpoint"),
        ({"input": SECRET}, "endpoint"),
        ({"messages": [{"role": "bad", "content": SECRET}]}, "template refuses"),
        (chat(f"{SECRET}\ud83d"), "tokenizer refuses"),
    ],
)
def test_what_cannot_be_rendered_claims_nothing_and_is_counted(read, line, cause):
    requests, doubts = read(chat(), line, line)
    assert len(requests) == 1
    assert cause in doubts
    assert "2 with" in doubts
    assert "log:2" in doubts
    assert SECRET not in doubts


def test_a_request_that_is_not_rendered_keeps_the_log_from_being_trusted(scan, tmp_path):
    assert scan(chat()).verdict == "clean"
    assert scan(IMAGE).verdict == "inconclusive"
    with pytest.raises(NotEnoughEvidence, match="an image"):
        scan(
            IMAGE, operation=api.migrate, to_scheme="vllm@0.35", out=tmp_path / "o", trust_log=True
        )


def test_a_template_that_writes_the_date_is_doubted(read):
    template = "{{ day if day is defined else strftime_now('%Y') }}"
    assert "wrote the date: 1" in read(chat(), template=template)[1]
    requests, doubts = read(chat(chat_template_kwargs={"day": "1"}), template=template)
    assert (requests[0].tokens.tolist(), doubts) == ([49], "")


def test_one_of_several_unlisted_models_may_be_an_adapter(scan):
    lines = chat(model="llama"), chat(model="billing")
    assert "'billing'" in " ".join(scan(*lines).doubts)
    assert not scan(*lines, fields={"lora_name": "-"}).doubts
    listed = scan(*lines, adapter_paths={"billing": "/billing"})
    assert not listed.doubts
    assert "'llama' was taken for the base model" in " ".join(listed.notes)


@pytest.mark.parametrize(
    "line",
    [
        {"messages": SECRET},
        {"messages": []},
        {"messages": [{SECRET: SECRET}]},
        {"prompt": [SECRET, 1]},
        {"prompt": [-1]},
        {"prompt": ["a", "b"], "output_tokens": [1]},
        chat([{"type": "text", "text": {SECRET: 1}}]),
        chat(tools=[{"type": SECRET, "function": {"name": "f"}}]),
        chat(documents=[{SECRET: 1}]),
        chat(cache_salt=[SECRET]),
        chat(cache_salt=f"{SECRET}\ud83d"),
        chat(model=[SECRET]),
        batched(chat(cache_salt=SECRET)) | {"cache_salt": "other"},
        {"text": SECRET},
        [SECRET],
    ],
)
def test_a_bad_body_is_a_bad_line(read, line):
    with pytest.raises(InputError, match="log:2: ") as caught:
        read(chat(), line)
    assert SECRET not in str(caught.value)
    requests, doubts = read(chat(), line, skip_bad_lines=True)
    assert len(requests) == 1
    assert "Bad lines skipped: 1" in doubts


@pytest.mark.parametrize("spell", [dict, json.dumps])
def test_field_finds_a_body_and_its_owner(read, spell):
    line = {"request": {"payload": spell(chat(cache_salt="own"))}, "tenant": "a", "score": -1e999}
    requests, doubts = read(line, fields={"tokens": "request.payload"})
    assert requests[0].tokens.tolist() == read(chat())[0][0].tokens.tolist()
    assert (requests[0].scope.as_record(), doubts) == ({"salt": "own"}, "")
    requests, _ = read(line, fields={"tokens": "request.payload", "salt": "tenant"})
    assert requests[0].scope.as_record() == {"salt": "a"}


def test_lmcache_tags_are_read(read):
    requests, _ = read(chat(kv_transfer_params={"lmcache.tag.user": "a", "other": 1}))
    assert requests[0].scope.tags == (("user", "a"),)


@pytest.mark.parametrize("wrap", [dict, batched, lambda body: batched(json.dumps(body))])
def test_near_misses_are_sought_outside_the_prompt(read, wrap):
    schema = {"salt": "a", "adapter": "b"}
    assert not read(wrap(chat(tools=[tool("salt") | schema], chat_template_kwargs=schema)))[1]
    assert "extra_body.cache_salt" in read(wrap(chat(extra_body={"cache_salt": SECRET})))[1]
    assert "has body.lora_path" in read(batched(chat(lora_path="sql")))[1]


def test_coverage_shows_whether_the_template_matched(kvaudit, tmp_path, folder):
    bodies = [chat(f"{number} " * 40) for number in range(4)]
    log = write_log(tmp_path, *bodies)
    text = "--requests", log, "--tokenizer", folder
    printed = kvaudit("hash", "sglang@0.5.23", "--block-size", 16, *text).out
    keys = {key for line in printed.splitlines() for key in json.loads(line)["keys"]}
    listing = tmp_path / "listing"
    listing.write_text("".join(f"{key}_model_0_1.bin\n" for key in keys))
    assert api.scan(listing, requests=log, tokenizer=folder).coverage == 1

    start = "{{ bos_token }}<system>{{ messages[0].content }}"
    for template in (start, "Another one. " * 9):
        (tmp_path / "template").write_text(template)
        result = api.scan(
            listing, requests=log, tokenizer=folder, chat_template=tmp_path / "template"
        )
        assert bool(result.from_scheme) == (template == start)
        assert "chat template may differ" in result.doubts[-1]
        assert "lack the output tokens" in result.doubts[-1]

    # Every entry descends from the system message.
    for body, kept in ((bodies[0], 0), (bodies[0] | {"cache_salt": "a"}, len(keys))):
        prompts = write_log(tmp_path, batched(body), name="prompts")
        options = {"requests": log, "tokenizer": folder, "from_scheme": "sglang@0.5.23"}
        removal = api.invalidate(listing, prompts=prompts, dry_run=True, **options)
        assert removal.actions["keep"] == kept


def test_hash_leaves_no_request_out(kvaudit, tmp_path, folder):
    log = write_log(tmp_path, IMAGE, chat())
    run = kvaudit("hash", "vllm@0.31", "--block-size", 4, "--requests", log, "--tokenizer", folder)
    assert (run.code, run.out) == (2, "")
    assert "log:1" in run.err


def test_a_tokenizer_or_template_that_is_of_no_use_is_refused(read, tmp_path, monkeypatch):
    for name, template, cause in [
        (tmp_path / "absent", None, "not a folder"),
        (tmp_path, None, "cannot be loaded"),
        (tmp_path, tmp_path / "absent", "cannot be read"),
        (None, tmp_path, "needs --tokenizer"),
    ]:
        with pytest.raises(InputError, match=cause):
            read_tokenizer(name, template)
    with pytest.raises(InputError, match="not valid Jinja at its line 2"):
        read(chat(), template="\n{% if %}", skip_bad_lines=True)
    bare = read_tokenizer(write_tokenizer(tmp_path / "bare", None))
    with pytest.raises(InputError, match="--chat-template"):
        list(RequestLog([write_log(tmp_path, chat())], tokenizer=bare).requests())
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match="`model` extra"):
        read_tokenizer(tmp_path)


def test_a_tokenizer_s_own_code_is_not_run(tmp_path):
    own = write_tokenizer(tmp_path / "own")
    (own / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (own / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="never run"):
        read_tokenizer(own)
    assert not (tmp_path / "ran").exists()


def test_transformers_waits_for_the_option_and_needs_no_torch(tmp_path, folder):
    program = """if True:
        import sys
        sys.modules["torch"] = None
        import kvaudit
        store, ids, text, folder = sys.argv[1:]
        kvaudit.scan(store, requests=ids)
        assert not {"transformers", "jinja2"} & set(sys.modules)
        assert kvaudit.scan(store, requests=[ids, text], tokenizer=folder).verdict == "clean"
    """
    arguments = CLEAN_STORE, CLEAN_LOG, write_log(tmp_path, chat()), folder
    subprocess.run([sys.executable, "-c", program, *arguments], check=True)


@pytest.mark.download
def test_a_published_tokenizer_is_found_by_name(tmp_path):
    tokenizer = read_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    body = chat(tools=[tool("city")])
    (request,) = RequestLog([write_log(tmp_path, body)], tokenizer=tokenizer).requests()
    expected = tokenizer.loaded().apply_chat_template(
        body["messages"], add_generation_prompt=True, return_dict=False
    )
    assert request.tokens.tolist() == expected


def test_a_body_keeps_its_weight_version_and_its_base_model(read):
    line = {"body": {"model": "base", "prompt": "hi"}, "meta_info": {"weight_version": "v2"}}
    options = {"fields": {"lora_name": "body.model"}, "adapter_paths": {"sql": "/sql"}}
    (request,), _ = read(line, **options)
    assert (request.scope.fields, request.producer[:2]) == ((), ("base", "v2"))
