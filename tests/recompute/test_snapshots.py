"""`verify --model` on snapshots of a tiny model."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import kvaudit as library
from kvaudit.recompute.model import Reference
from tests.recompute.caches import (
    BLOCK,
    OTHER_TOKENS,
    TOKENS,
    audit,
    chain,
    scope_of,
    snapshot,
    statuses,
    write_model,
    wrong_content,
)
from tests.recompute.engine import Engine, faults, pages_of

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CUDA = pytest.param("cuda", marks=NO_GPU)
MESSAGES = {
    "another adapter": "Pages of adapter a hold what adapter b computes",
    "no adapter": "Pages of adapter a hold what the base model computes",
    "other weights": "first in layer 3.",
    "RoPE factor": "Only K differs",
    "RoPE theta": "Only K differs",
    "swapped pages": "first in layer 0.",
    "zeroed page": "hold only zeros",
    "foreign prefix": "first in layer 1.",
}


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("layout", ["HND", pytest.param("NHD", marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_honest_pages_are_clean(
    kvaudit, tmp_path, model, adapters, with_model, dtype, layout, device
):
    engine = Engine(model, dtype, adapters, device)
    chains = [
        (TOKENS, scope_of(adapter), pages_of(engine.kv(TOKENS, adapter, chunk=chunk), BLOCK))
        for adapter, chunk in ((None, None), ("a", 7), ("b", 1))
    ]
    cache = snapshot(tmp_path / "cache", *chains, layout=layout)
    run, _ = audit(kvaudit, tmp_path, cache, *with_model, "--device", device)
    assert run.code == 0
    counts = {"checked": 12, "right": 12, "wrong": 0, "unchecked": {}}
    assert run.json["recomputed"] == {"model": str(model), **counts}


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("fault", MESSAGES)
def test_each_fault_is_found_and_named(kvaudit, tmp_path, engine, with_model, fault, device):
    adapter, pages, bad = dict(faults(engine, TOKENS, BLOCK))[fault]
    cache = snapshot(tmp_path / "cache", (TOKENS, scope_of(adapter), pages))
    assert kvaudit("verify", cache).code == 0

    run, lines = audit(kvaudit, tmp_path, cache, *with_model, "--device", device)
    assert run.code == 1
    assert statuses(lines) == ["damaged" if depth in bad else "sound" for depth in range(4)]
    (finding,) = run.json["findings"]
    assert (finding["rule"], finding["entries"]) == ("wrong-content", len(bad))
    assert MESSAGES[fault] in finding["message"]
    assert finding["locations"] == [f"{cache}/index.jsonl:{depth + 1}" for depth in bad]


@pytest.mark.parametrize("writers", [{}, {"foreign": False}])
def test_what_rests_on_a_wrong_page_is_tainted(kvaudit, tmp_path, engine, with_model, writers):
    tokens, scope, pages = chain(engine, TOKENS)
    pages[1] = 0
    cache = snapshot(tmp_path / "cache", (tokens, scope, pages), **writers)
    _, lines = audit(kvaudit, tmp_path, cache, *with_model)
    assert statuses(lines) == ["sound", "damaged", "tainted", "tainted"]


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e4])
def test_one_wild_number_is_wrong_content(kvaudit, tmp_path, engine, with_model, value):
    tokens, scope, pages = chain(engine, TOKENS)
    pages[3, 1, 1, 0, 5, 9] = value
    cache = snapshot(tmp_path / "cache", (tokens, scope, pages))
    assert statuses(audit(kvaudit, tmp_path, cache, *with_model)[1]) == [*["sound"] * 3, "damaged"]


def test_a_short_last_block_is_compared_as_far_as_it_is_filled(
    kvaudit, tmp_path, engine, with_model
):
    _, _, pages = chain(engine, TOKENS, "a")
    pages[3, ..., 5:, :] = 99
    cache = snapshot(
        tmp_path / "cache", (TOKENS[:53], {"lora_id": 7}, pages), scheme="trtllm-v2-scope"
    )
    by_id = with_model[2].replace("=a=", "=7=")
    run, _ = audit(kvaudit, tmp_path, cache, *with_model[:2], by_id)
    assert (run.code, run.json["recomputed"]["right"]) == (0, 4)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"seed": 1}, "they are from another model"),
        ({"num_hidden_layers": 3}, "a page has shape"),
        ({"vocab_size": 8}, "not in the model's vocabulary"),
        ({"max_position_embeddings": 8}, "beyond the model's longest context"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "RoPE depends on the length"),
    ],
)
def test_a_model_that_does_not_fit_is_inconclusive(kvaudit, tmp_path, engine, changes, reason):
    cache = snapshot(tmp_path / "cache", chain(engine, TOKENS))
    other = write_model(tmp_path / "other", **changes)
    run, lines = audit(kvaudit, tmp_path, cache, "--model", other, "--min-coverage", 0)
    assert (run.code, run.json["verdict"], set(statuses(lines))) == (3, "inconclusive", {"sound"})
    assert reason in run.json["doubts"][0]


@pytest.mark.parametrize(
    ("layout", "dtype", "reason"),
    [("opaque", torch.float32, "opaque"), ("HND", torch.float8_e4m3fn, "no tolerance")],
)
def test_pages_that_cannot_be_read_are_inconclusive(
    kvaudit, tmp_path, engine, with_model, layout, dtype, reason
):
    tokens, scope, pages = chain(engine, TOKENS)
    cache = snapshot(tmp_path / "cache", (tokens, scope, pages.to(dtype)), layout=layout)
    run = kvaudit("verify", cache, *with_model)
    assert run.code == 3
    assert reason in run.words


def test_an_adapter_without_weights_is_not_checked(kvaudit, tmp_path, engine, model):
    cache = snapshot(tmp_path / "cache", chain(engine, TOKENS), chain(engine, TOKENS, "a"))
    run = kvaudit("verify", cache, "--model", model)
    assert run.code == 3
    assert "no --adapter-path NAME=PATH gives their adapter's weights: 4." in run.words
    assert "Only 4 of 8 entries were compared with the model" in run.words
    assert kvaudit("verify", cache, "--model", model, "--min-coverage", 0.5).code == 0


def test_one_name_with_two_paths_needs_the_weights_of_each(
    kvaudit, tmp_path, engine, adapters, with_model
):
    tokens, _, pages = chain(engine, TOKENS, "b")
    reloaded = tokens, {"lora_name": "a", "lora_path": "/served/a2"}, pages
    cache = snapshot(tmp_path / "cache", chain(engine, TOKENS, "a"), reloaded)
    by_name = kvaudit("verify", cache, *with_model)
    assert by_name.code == 3
    assert "LOGGED_PATH=PATH" in by_name.words
    paths = (f"--adapter-path=/served/{at}={adapters[n]}" for at, n in (("a", "a"), ("a2", "b")))
    assert kvaudit("verify", cache, *with_model[:2], *paths).code == 0


def test_blocks_with_media_are_not_checked(kvaudit, tmp_path, engine, with_model):
    tokens, scope, pages = chain(engine, TOKENS)
    tokens = [*tokens[:40], {"digest": "ab" * 32}, *tokens[41:]]
    pages[2:] += 1
    cache = snapshot(tmp_path / "cache", (tokens, scope, pages), scheme="trtllm-v2-scope")
    run, _ = audit(kvaudit, tmp_path, cache, *with_model)
    assert (run.code, run.json["recomputed"]["unchecked"]) == (
        3,
        {"their prefix includes media, such as an image": 2},
    )


def test_a_sample_bounds_the_work_and_is_reported(kvaudit, tmp_path, engine, with_model):
    cache = snapshot(tmp_path / "cache", chain(engine, TOKENS), chain(engine, OTHER_TOKENS, "a"))
    run, _ = audit(kvaudit, tmp_path, cache, *with_model, "--sample", 3)
    recomputed = run.json["recomputed"]
    assert (run.code, recomputed["checked"], sum(recomputed["unchecked"].values())) == (0, 3, 5)
    words = kvaudit("verify", cache, *with_model, "--sample", 3).words
    assert words.startswith("CLEAN 3 of 8 entries were recomputed, and match the model")
    assert ": 3 of 8. Right: 3. Wrong: 0." in words
    assert "because --sample left them out: 5." in words
    run, _ = audit(kvaudit, tmp_path, cache, *with_model, "--sample", 99)
    assert run.json["recomputed"]["checked"] == 8


def test_one_pass_serves_a_chain_under_every_salt(tmp_path, engine, model, monkeypatch):
    tokens, _, pages = chain(engine, TOKENS)
    cache = snapshot(tmp_path / "cache", *((tokens, {"salt": f"s{n}"}, pages) for n in range(9)))
    lengths, run = [], Reference.run

    def counting(self, tokens, adapter):
        lengths.append(len(tokens))
        run(self, tokens, adapter)

    monkeypatch.setattr(Reference, "run", counting)
    assert library.verify(cache, model=model).recomputed.right == 36
    assert lengths.count(len(TOKENS)) == 1


def test_no_report_holds_a_salt(kvaudit, tmp_path, engine, with_model):
    tokens, _, pages = chain(engine, TOKENS)
    pages[3] = 0
    cache = snapshot(tmp_path / "cache", (tokens, {"salt": "hush-hush"}, pages))
    for form in ("text", "json", "sarif", "junit"):
        run = kvaudit("verify", cache, *with_model, "--format", form)
        assert (run.code, "salt #1" in run.words, "hush" in run.words) == (1, True, False)


def test_a_sliding_window_model_is_served(kvaudit, tmp_path, adapters):
    model = write_model(tmp_path / "model", kind="mistral", sliding_window=24)
    cache = snapshot(tmp_path / "cache", chain(Engine(model, torch.float32, adapters), TOKENS))
    run, _ = audit(kvaudit, tmp_path, cache, "--model", model)
    assert (run.code, run.json["recomputed"]["right"]) == (0, 4)


def test_a_model_that_amplifies_rounding_gets_its_own_tolerance(kvaudit, tmp_path, adapters):
    model = write_model(tmp_path / "model", kind="qwen2")
    file = model / "model.safetensors"
    weights = load_file(file)
    for part in "qk":  # large, and in the channel that RoPE turns least
        weights[f"model.layers.0.self_attn.{part}_proj.bias"][15::32] = 120
    save_file(weights, file)
    rounded, exact = (Engine(model, each, adapters) for each in (torch.bfloat16, torch.float32))
    kv = exact.kv(TOKENS)
    assert (rounded.kv(TOKENS) - kv)[-1].norm() > 0.1 * kv[-1].norm()

    wrong = chain(rounded, OTHER_TOKENS, computed_by="a")
    cache = snapshot(tmp_path / "cache", chain(rounded, TOKENS), wrong)
    _, lines = audit(kvaudit, tmp_path, cache, "--model", model)
    assert statuses(lines) == ["sound"] * 4 + ["damaged"] * 4


def test_more_adapters_than_stay_loaded(kvaudit, tmp_path, engine, model, adapters):
    chains, paths = [], []
    for number in range(20):
        source, name = "ab"[number % 3 == 0], f"n{number}"
        paths.append(f"--adapter-path={name}={shutil.copytree(adapters[source], tmp_path / name)}")
        chains.append(chain(engine, TOKENS[:BLOCK], name, computed_by=source))
    run, _ = audit(
        kvaudit, tmp_path, snapshot(tmp_path / "cache", *chains), "--model", model, *paths
    )
    assert (run.code, run.json["recomputed"]["right"]) == (0, 20)


def test_a_changed_configuration_is_wrong_content(kvaudit, tmp_path, engine):
    cache = snapshot(tmp_path / "cache", chain(engine, TOKENS))
    config = write_model(tmp_path / "model") / "config.json"
    scaled = {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}}
    config.write_text(json.dumps(json.loads(config.read_text()) | scaled))
    run, _ = audit(kvaudit, tmp_path, cache, "--model", config.parent)
    assert [finding["entries"] for finding in wrong_content(run)] == [4]
    assert any(note.startswith("No page matches the model.") for note in run.json["notes"])
