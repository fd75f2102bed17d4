"""`verify --model` on each engine's store, in every layout that is served."""

from functools import partial

import pytest
import torch

from tests.captures import CAPTURES, store_and_log, truth
from tests.engines.tiny_llama import ADAPTERS, MODEL, write_models
from tests.recompute.caches import (
    BLOCK,
    OTHER_TOKENS,
    TOKENS,
    audit,
    example_files,
    lmcache_files,
    lmcache_l2_files,
    sglang_files,
    statuses,
    vllm_files,
    write_model,
    wrong_content,
)
from tests.stores.support import write_store

STORES = {
    **{
        f"vllm {axes}": partial(vllm_files, axes=axes)
        for axes in ("LHKND", "LHNKD", "LNHKD", "LKNHD", "LKHND", "HLNKD", "HLKND")
    },
    "vllm, two ranks": partial(vllm_files, ranks=2),
    "vllm, more ranks than heads": partial(vllm_files, ranks=4),
    "vllm, padded": partial(vllm_files, padding=64 << 10),
    "vllm, dtype auto": partial(vllm_files, dtype="auto"),
    "sglang page_first": partial(sglang_files, axes="KNLHD"),
    "sglang layer_first": partial(sglang_files, axes="KLNHD"),
    "sglang page_head": partial(sglang_files, axes="KHNLD"),
    "sglang, two ranks": partial(sglang_files, ranks=2),
    "sglang 1.0.1": partial(sglang_files, model="tiny-dtype_bfloat16"),
    "lmcache connector": lmcache_files,
    "lmcache connector, no header": partial(lmcache_files, has_header=False),
    "lmcache connector, by layer": partial(lmcache_files, by_layer=True),
    "lmcache disk": partial(lmcache_files, ending="pt", has_header=False),
    "lmcache, two ranks": partial(lmcache_files, ranks=2),
    "lmcache L2": lmcache_l2_files,
    "lmcache L2, two ranks": partial(lmcache_l2_files, ranks=2),
    **{
        f"example connector {axes}": partial(example_files, axes=axes)
        for axes in ("LNHKD", "LNKHD", "LKNHD")
    },
}
LOG = [{"tokens": TOKENS}, {"tokens": OTHER_TOKENS}]


@pytest.fixture
def verify(kvaudit, tmp_path, with_model):
    def run(files, *arguments, log=LOG):
        store, evidence = write_store(tmp_path, dict(files), log)
        given = *evidence, "--block-size", BLOCK, *with_model, *arguments
        return audit(kvaudit, tmp_path, store, *given)

    return run


@pytest.fixture(scope="module")
def kv(engine):
    return engine.kv(TOKENS).bfloat16()


@pytest.mark.parametrize("files", STORES.values(), ids=STORES)
def test_only_the_pages_of_another_adapter_are_wrong(verify, engine, kv, files):
    honest = dict(files(TOKENS, kv))
    run, lines = verify(honest | dict(files(OTHER_TOKENS, engine.kv(OTHER_TOKENS, "b").bfloat16())))
    assert run.json["recomputed"]["checked"] == len(lines) >= 8
    assert statuses(lines) == ["sound" if line["name"] in honest else "damaged" for line in lines]
    (finding,) = wrong_content(run)
    assert finding["message"].startswith("Pages of the base model hold what adapter b computes")
    assert [place.rpartition("/")[2] for place in finding["locations"]] == ["requests.jsonl:2"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_dtype_that_no_name_gives_is_established(verify, engine, dtype):
    run, _ = verify(sglang_files(TOKENS, engine.kv(TOKENS).to(dtype)))
    assert (run.code, run.json["recomputed"]["right"]) == (0, 4)


def test_a_partial_chunk_is_compared(verify, kv):
    run, _ = verify(lmcache_files(TOKENS[:53], kv[:, :, :, :53]), log=[{"tokens": TOKENS[:53]}])
    assert run.json["recomputed"]["right"] == run.json["entries"]["total"] == 4


def test_output_tokens_are_recomputed_too(verify, kv):
    log = [{"tokens": TOKENS[:20], "output_tokens": TOKENS[20:]}]
    assert verify(sglang_files(TOKENS, kv), log=log)[0].json["recomputed"]["right"] == 4


def test_stale_weights_in_every_page_are_wrong_content(verify, engine):
    with engine.other_weights([1], 1):
        run, lines = verify(sglang_files(TOKENS, engine.kv(TOKENS).bfloat16()))
    assert (run.code, set(statuses(lines))) == (1, {"damaged"})
    assert "first in layer 2." in wrong_content(run)[0]["message"]


@pytest.mark.parametrize("axes", ["NKLHD", "KLHND", "LKNHD", "KLNDH", "DNHKL"])
def test_an_unknown_layout_is_inconclusive(verify, kv, axes):
    run, lines = verify(sglang_files(TOKENS, kv, axes))
    assert (run.code, set(statuses(lines))) == (3, {"sound"})
    assert "no known layout" in run.json["doubts"][0]


@pytest.mark.parametrize("axes", ["KLNHD", "LKHND"], ids=["known", "unknown"])
def test_a_second_layout_in_a_store_is_inconclusive(verify, engine, kv, axes):
    others = sglang_files(OTHER_TOKENS[:BLOCK], engine.kv(OTHER_TOKENS).bfloat16(), axes)
    run, _ = verify([*sglang_files(TOKENS, kv), *others], "--min-coverage", 0)
    assert (run.code, run.json["recomputed"]["right"]) == (3, 4)
    assert "another layout than the rest" in run.json["doubts"][0]


@pytest.mark.parametrize("changes", [{"seed": 1}, {"num_key_value_heads": 4}])
def test_another_model_is_inconclusive(kvaudit, tmp_path, kv, changes):
    store, log = write_store(tmp_path, dict(sglang_files(TOKENS, kv)), LOG)
    other = write_model(tmp_path / "other", **changes)
    run, _ = audit(kvaudit, tmp_path, store, *log, "--model", other)
    assert (run.code, run.json["findings"], run.json["recomputed"]["checked"]) == (3, [], 0)


@pytest.mark.parametrize(
    ("changes", "reason"), [({"dtype": "fp8"}, "8-bit"), ({"pp_size": 2}, "part of a page")]
)
def test_pages_that_are_not_served_are_inconclusive(verify, kv, changes, reason):
    run, _ = verify(vllm_files(TOKENS, kv, **changes))
    assert run.code == 3
    assert reason in run.json["doubts"][0]


def test_a_store_of_two_models_needs_only(kvaudit, tmp_path, kv, with_model):
    files = [*sglang_files(TOKENS, kv), *sglang_files(TOKENS, -kv, model="other")]
    store, log = write_store(tmp_path, dict(files), LOG)
    both = kvaudit("verify", store, *log, *with_model)
    assert (both.code, "--only" in both.err) == (2, True)
    assert kvaudit("verify", store, *log, *with_model, "--only", "_tiny_").code == 0


@pytest.fixture(scope="module")
def captured_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captured")
    write_models(folder)
    paths = (f"--adapter-path={name}={folder}/adapters/{name}" for name in ADAPTERS)
    return "--model", folder / MODEL, *paths


def test_in_what_vllm_wrote_just_the_poisoned_pages_are_wrong(kvaudit, tmp_path, captured_model):
    run, lines = audit(kvaudit, tmp_path, *store_and_log("vllm-0.30-store"), *captured_model)
    known = truth("vllm-0.30-store")
    assert run.json["recomputed"]["checked"] == 33
    for status, hashes in ("damaged", "tainted_hashes"), ("shared", "shared_hashes"):
        assert {line["key"] for line in lines if line["status"] == status} == set(known[hashes])


def test_events_give_the_tokens_too(kvaudit, tmp_path, captured_model):
    capture = CAPTURES / "vllm-0.30-store"
    events = "--events", capture / "events.msgpack"
    run, lines = audit(kvaudit, tmp_path, capture / "store", *events, *captured_model)
    damaged = {line["key"] for line in lines if line["status"] == "damaged"}
    # The events hide the salt of three tainted blocks, so no block claims those.
    assert (run.json["recomputed"]["checked"], len(damaged)) == (30, 2)
    assert damaged < set(truth("vllm-0.30-store")["tainted_hashes"])


@pytest.mark.parametrize(
    ("capture", "is_poisoned"),
    [
        ("vllm-0.30-store-chunk2", True),
        pytest.param("vllm-0.31-store-upgraded", True, marks=pytest.mark.slow),
        pytest.param("vllm-0.35-store", False, marks=pytest.mark.slow),
        ("vllm-0.35-example-connector", False),
    ],
)
def test_no_sound_page_that_vllm_wrote_is_wrong(
    kvaudit, tmp_path, captured_model, capture, is_poisoned
):
    _, before = audit(kvaudit, tmp_path, *store_and_log(capture), command="scan")
    run, after = audit(kvaudit, tmp_path, *store_and_log(capture), *captured_model)
    changes = set(zip(statuses(before), statuses(after), strict=True))
    changes = {(old, new) for old, new in changes if old != new}
    assert changes == ({("tainted", "damaged")} if is_poisoned else set())
    assert run.json["recomputed"]["checked"] == len(after)
