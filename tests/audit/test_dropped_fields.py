"""What a request carried and its keys lack: a scope field, or what produced its KV."""

import json

import pytest

import kvaudit
from tests.audit.caches import (
    SQL_ADAPTER,
    audit,
    index_lines,
    keys,
    request,
    write_index,
    write_l2,
    write_lines,
    write_store,
)
from tests.captures import CAPTURES, read_lines, store_and_log, truth

NEW = "vllm-0.31"
TENANT = {"salt": "hunter2"}
OTHERS = [request({"salt": "other"}, *range(10 * n, 10 * n + 8)) for n in range(1, 9)]


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


def dropped(result):
    return [finding for finding in result.findings if finding.rule == "field-dropped"]


@pytest.mark.parametrize(
    ("sent", "arrived", "lost", "impact"),
    [
        (TENANT, {}, "the salt is", "leak"),
        (SQL_ADAPTER, {}, "the adapter is", "wrong output"),
        (SQL_ADAPTER | TENANT, SQL_ADAPTER, "the salt is", "leak"),
        (SQL_ADAPTER | TENANT, TENANT, "the adapter is", "wrong output"),
        (SQL_ADAPTER | TENANT, {}, "the adapter and salt are", "wrong output"),
    ],
)
@pytest.mark.parametrize("others", [OTHERS, []], ids=["one route", "every request"])
def test_a_lost_field_is_named_and_its_pages_stay_behind(
    store, sent, arrived, lost, impact, others
):
    write_store(store, NEW, [*others, request(arrived, 1, 2)])
    found = audit(store, [request(sent, 1, 2), *others])
    (finding,) = found.result.findings
    assert (finding.rule, finding.impact, finding.entries) == ("field-dropped", impact, 2)
    assert lost in finding.message
    assert "hunter2" not in repr(found.result)
    assert found.of("action", keys(NEW, request(arrived, 1, 2))) == ["invalidate"] * 2
    assert found.result.actions["keep"] == 8 * len(others)


def test_the_request_claims_its_whole_chain_and_the_scheme_is_not_blamed(store):
    base = request({}, 1, 2, 3)
    write_store(store, NEW, [base, request({}, 1, 4)])
    found = audit(store, [base, request(TENANT, 1, 4)])
    assert found.of("status", keys(NEW, base)) == ["shared", "tainted", "tainted"]
    assert [finding.rule for finding in found.result.findings] == ["field-dropped"]
    assert found.result.schemes[0].colliding == 0


def test_a_tenant_whose_pages_were_evicted_lost_nothing(store):
    write_store(store, NEW, [request({}, 1, 2)])
    assert audit(store, [request({}, 1, 2), request(TENANT, 1, 2)]).result.verdict == "clean"


def test_an_index_line_without_the_logged_salt_shows_it(tmp_path):
    lines = index_lines(NEW, [request({}, 1, 2), *OTHERS], foreign=True)
    snapshot = write_index(tmp_path / "snapshot", NEW, lines)
    result = audit(snapshot, [request(TENANT, 1, 2), *OTHERS]).result
    assert (len(dropped(result)), result.actions["invalidate"]) == (1, 2)


def test_an_older_generation_with_other_names_does_not_hide_it(store):
    write_l2(store, [*OTHERS, request({}, 1, 2)])
    assert dropped(audit(store, [*OTHERS, request(TENANT, 1, 2)]).result)


@pytest.mark.parametrize("selector", ["salt_files", "prompts"])
def test_invalidate_reaches_the_pages_that_lost_their_salt(store, tmp_path, selector):
    write_store(store, NEW, [*OTHERS, request({}, 1, 2)])
    file = write_lines(tmp_path / "selector", [request(TENANT, 1, 2)])
    options = {"command": kvaudit.invalidate, "dry_run": True, selector: file}
    result = audit(store, [*OTHERS, request(TENANT, 1, 2)], **options).result
    assert (result.actions["invalidate"], result.doubts) == (2, ())


def test_a_store_that_lmcache_wrote_under_tensorrt_llm(tmp_path):
    store, _, log = store_and_log("lmcache-0.5.7-l2-trtllm")
    found = audit(store, read_lines(log))
    assert "connector=vllm" in dropped(found.result)[0].message
    served = truth("lmcache-0.5.7-l2-trtllm")["requests"]
    foreign = {name for row in served for name in row["foreign_files"]}
    assert foreign
    assert {line["action"] for line in found.entries if line["name"] in foreign} == {"invalidate"}
    assert audit(store, read_lines(log), from_scheme="lmcache-mp@0.5.7").result.findings
    stated = audit(store, read_lines(log), from_scheme="lmcache-mp@0.5.7:connector=vllm")
    assert stated.result.verdict == "clean"


def test_one_tenant_whose_salt_no_name_holds(store):
    write_l2(store, [request({}, 1, 2)])
    assert dropped(audit(store, [request(TENANT, 1, 2)]).result)


def test_a_stated_generation_tells_a_dropped_salt_from_one_that_had_no_salts(tmp_path):
    names = [key for each in [*OTHERS, request({}, 1, 2)] for key in keys("sglang-0.5.20", each)]
    (listing := tmp_path / "names").write_text("".join(f"{key}_m_0_1.bin\n" for key in names))
    log = [*OTHERS, request(TENANT, 1, 2)]
    assert audit(listing, log).result.from_scheme == "sglang-0.4.10"
    assert dropped(audit(listing, log, from_scheme="sglang@0.5.23").result)


def test_events_show_a_salt_that_the_store_behind_them_never_got(store):
    capture = CAPTURES / "vllm-0.35-tagged"
    salted = [line for line in read_lines(capture / "requests.jsonl") if line["salt"]]
    base_model = [line for line in salted if not line["lora_name"]]
    write_l2(store, [base_model[0], base_model[-1] | {"salt": None}], chunk=16)
    assert dropped(audit(store, events=capture / "events.msgpack").result)


# What produced the KV


@pytest.mark.parametrize(
    ("first", "second", "field"),
    [
        ({"weight_version": "1"}, {"weight_version": 2}, "weight_version"),
        ({"meta_info": {"weight_version": "1"}}, {"weight_version": "2"}, "weight_version"),
        ({"prompt_embeds": "AA=="}, {"prompt_embeds": "AQ=="}, "prompt_embeds"),
        ({"prompt_embeds": None}, {"prompt_embeds": "AQ=="}, "prompt_embeds"),
        ({}, {"input_embeds": [[0.5, 1.0]]}, "input_embeds"),
    ],
)
def test_two_producers_of_one_key_share_it(store, first, second, field):
    log = [request({}, 1, 2, **first), request({}, 1, 3, **second), *OTHERS]
    write_store(store, NEW, log)
    found = audit(store, log)
    assert found.of("status", keys(NEW, log[0])) == ["shared", "tainted"]
    assert field in dropped(found.result)[0].message
    assert dropped(found.result)[0].cause == field
    assert audit(store, log, fields={field: "-"}).result.verdict == "clean"


@pytest.mark.parametrize(
    "wrap",
    [
        lambda name: {"model": name},
        lambda name: {"body": json.dumps({"model": name})},
        lambda name: {"model": {"name": name, "secret": "hunter2"}},
        lambda name: {"model_id": name},
        lambda name: {"attributes": [{"key": "gen_ai.request.model", "value": name}]},
    ],
)
def test_two_models_of_one_key_are_a_doubt(store, wrap):
    log = [request({}, 1, 2, **wrap(name)) for name in ("chat", "tuned")]
    write_store(store, NEW, log)
    assert "differ in model ('chat' and 'tuned')" in audit(store, log).result.doubts[0]
    for settled in "model", "lora_name":
        assert audit(store, log, fields={settled: "-"}).result.verdict == "clean"


def test_a_mapped_producer_outranks_its_own_name(store):
    log = [request({}, 1, weight_version="same", step=step) for step in (1, 2)]
    write_store(store, NEW, log)
    assert dropped(audit(store, log, fields={"weight_version": "step"}).result)


@pytest.mark.parametrize(
    "fields",
    [
        [{"model": "chat"}, {}],
        [{"model": "chat"}, {"model": "sql", **SQL_ADAPTER}, {"model": "chat:sql", **SQL_ADAPTER}],
        [{"input_embeds": [0.5, 1]}, {"input_embeds": [0.5, 1]}],
        [{"client": {"device": {"model": name}}} for name in "ab"],
        [{"messages": [{"arguments": {"model": name}}]} for name in "ab"],
        [{"kv_transfer_params": {"lmcache.tag.model": name}, "salt": None} for name in "ab"],
    ],
)
def test_one_producer_is_no_doubt(store, fields):
    log = [request({}, 1, 2, **each) for each in fields]
    write_store(store, NEW, log)
    assert audit(store, log).result.verdict == "clean"


def test_a_listed_model_is_an_adapter(store):
    log = [request({}, 1, 2, model=name) for name in ("chat", "sql")]
    write_l2(store, log)
    assert audit(store, log, adapter_paths={"sql": "/sql"}).result.entries["shared"] == 2


def test_several_models_with_keys_of_their_own_matter_only_if_one_may_be_a_colliding_adapter(
    tmp_path,
):
    log = [request({}, 1, model="chat"), request({}, 2, model="sql")]
    assert audit(write_store(tmp_path / "vllm", NEW, log), log).result.verdict == "clean"
    write_l2(tmp_path / "l2", log)
    assert "If one is an adapter" in audit(tmp_path / "l2", log).result.doubts[0]
    log.append(request({"salt": "sql"}, 2, model="chat"))
    result = audit(write_store(tmp_path / "old", "vllm-0.29", log), log).result
    assert "If one is an adapter" in result.doubts[0]


@pytest.mark.parametrize("name", ["model", "model_name"])
def test_mapping_model_to_the_adapter_leaves_the_base_model_alone(store, name):
    sent = [request(SQL_ADAPTER, 1, 2), request({"salt": "sql"}, 1)]
    write_store(store, "vllm-0.29", sent)
    log = [request({}, 1, 2, **{name: "sql"}), request({"salt": "sql"}, 1, **{name: "chat"})]
    options = {"fields": {"lora_name": name}}
    assert "even the base model" in audit(store, log, **options).result.doubts[0]
    result = audit(store, log, adapter_paths={"sql": "/adapters/sql"}, **options).result
    assert (result.entries["shared"], result.doubts) == (1, ())


def test_an_outer_model_does_not_hide_the_bodys(store):
    log = [request({}, 1, model="gateway", body={"model": name}) for name in ("chat", "tuned")]
    assert audit(write_store(store, NEW, log), log).result.verdict == "inconclusive"


def test_an_index_line_does_not_say_that_its_request_had_no_embeddings(tmp_path):
    snapshot = write_index(tmp_path / "snapshot", NEW, index_lines(NEW, [request({}, 1, 2)]))
    assert audit(snapshot, [request({}, 1, 2, prompt_embeds="AQ==")]).result.verdict == "clean"
