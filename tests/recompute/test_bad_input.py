"""What `--model` refuses, and what it never runs."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.captures import CAPTURES
from tests.recompute.caches import TOKENS, chain, sglang_files, snapshot, write_model
from tests.recompute.engine import write_adapter
from tests.stores.support import write_store


@pytest.fixture
def cache(tmp_path, engine):
    return snapshot(tmp_path / "cache", chain(engine, TOKENS, "a"))


@pytest.fixture
def copy(tmp_path):
    return lambda folder: shutil.copytree(folder, tmp_path / "copy")


def refusal(run):
    assert (run.code, run.out) == (2, "")
    (line,) = (line for line in run.err.splitlines() if line.startswith("kvaudit"))
    return line


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--sample", 0], "--sample must be 1 or more"),
        (["--device", "abacus"], "--device abacus: "),
        (["--device", "cuda:99"], "--device cuda:99: "),
        (["--model", "./nowhere"], "no such folder"),
        (["--requests", "-"], "not standard input"),
    ],
)
def test_a_bad_option_is_named(kvaudit, cache, with_model, arguments, cause):
    assert cause in refusal(kvaudit("verify", cache, *with_model, *arguments))


@pytest.mark.parametrize("arguments", [("--sample", 3), ("--device", "cuda")])
def test_its_options_need_the_model(kvaudit, cache, arguments):
    assert f"{arguments[0]} needs --model" in refusal(kvaudit("verify", cache, *arguments))


@pytest.mark.parametrize("missing", ["torch", "transformers", "peft"])
def test_a_missing_library_names_the_extra(kvaudit, cache, with_model, monkeypatch, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    assert "--model needs the `model` extra" in refusal(kvaudit("verify", cache, *with_model))


def test_a_target_without_pages_is_refused(kvaudit, with_model):
    events = CAPTURES / "vllm-0.30-collision" / "events.msgpack"
    assert "no pages" in refusal(kvaudit("verify", events, *with_model))
    arguments = "--to", "vllm@0.31", "--dry-run"
    assert "no pages" in refusal(kvaudit("migrate", events, *arguments, *with_model))


def test_a_store_without_evidence_is_inconclusive(kvaudit, tmp_path, engine, with_model):
    store, _ = write_store(tmp_path, dict(sglang_files(TOKENS, engine.kv(TOKENS))), [])
    run = kvaudit("verify", store, *with_model, "--format", "json")
    assert (run.code, run.json["recomputed"]["checked"]) == (3, 0)


def test_an_adapter_is_not_a_model(kvaudit, cache, adapters):
    assert "this is an adapter" in refusal(kvaudit("verify", cache, "--model", adapters["a"]))


def test_missing_weights_are_not_made_up(kvaudit, cache, model, copy):
    file = copy(model) / "model.safetensors"
    save_file({name: each for name, each in load_file(file).items() if "2.mlp" not in name}, file)
    assert "its weights lack" in refusal(kvaudit("verify", cache, "--model", file.parent))


def test_a_model_s_own_code_is_never_run(kvaudit, tmp_path, cache, model, copy):
    folder, sign = copy(model), tmp_path / "imported"
    (folder / "own.py").write_text(f"open({str(sign)!r}, 'w').close()\n")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit(folder / "config.json", model_type="own", auto_map=classes)
    assert "never runs a model's own code" in refusal(kvaudit("verify", cache, "--model", folder))
    assert not sign.exists()


def test_a_kernel_that_a_configuration_names_is_not_fetched(
    kvaudit, cache, model, with_model, copy
):
    folder = copy(model)
    edit(folder / "config.json", attn_implementation="nobody/no-such-kernel")
    assert kvaudit("verify", cache, *with_model, "--model", folder).code == 0


def pickle_instead(file, name):
    torch.save(load_file(file), file.with_name(name))
    file.unlink()
    return file.parent


@pytest.mark.parametrize("is_named", [False, True])
def test_a_pickled_model_is_refused(kvaudit, cache, model, copy, is_named):
    name = "adapter_model.bin" if is_named else "pytorch_model.bin"
    folder = pickle_instead(copy(model) / "model.safetensors", name)
    if is_named:
        edit(folder / "config.json", transformers_weights=name)
    assert "reads only safetensors" in refusal(kvaudit("verify", cache, "--model", folder))


def test_a_pickled_adapter_is_refused(kvaudit, cache, model, adapters, copy):
    folder = pickle_instead(copy(adapters["a"]) / "adapter_model.safetensors", "adapter_model.bin")
    run = kvaudit("verify", cache, "--model", model, "--adapter-path", f"a={folder}")
    assert "adapter_model.safetensors" in refusal(run)


@pytest.mark.parametrize("changes", [{"hidden_size": 32}, {"num_hidden_layers": 6}])
def test_another_model_s_adapter_is_refused(kvaudit, tmp_path, cache, model, changes):
    other = write_model(tmp_path / "other", **changes)
    folder = write_adapter(other, tmp_path / "adapter", seed=0, strength=0.5)
    run = kvaudit("verify", cache, "--model", model, "--adapter-path", f"a={folder}")
    assert f"--adapter-path: {folder}: " in refusal(run)


def test_an_adapter_that_is_more_than_a_lora_is_not_checked(kvaudit, cache, model, adapters, copy):
    folder = copy(adapters["a"])
    edit(folder / "adapter_config.json", modules_to_save=["embed_tokens"])
    run = kvaudit("verify", cache, "--model", model, "--adapter-path", f"a={folder}")
    assert (run.code, "not a plain LoRA" in run.words) == (3, True)


def test_a_path_in_the_evidence_is_never_opened(kvaudit, tmp_path, engine, model, adapters):
    tokens, scope, pages = chain(engine, TOKENS, "a")
    cache = snapshot(tmp_path / "cache", (tokens, scope | {"lora_path": adapters["a"]}, pages))
    run = kvaudit("verify", cache, "--model", model, "--format", "json")
    assert (run.code, run.json["recomputed"]["checked"]) == (3, 0)
