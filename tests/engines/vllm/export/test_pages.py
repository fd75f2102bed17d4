"""The pages that an export copies, and the engines that it refuses."""

from types import SimpleNamespace as Bag

import pytest
import torch

from kvaudit import InputError
from kvaudit.engines.vllm.live_pool import Pages
from kvaudit.integrations.vllm import snapshot, watch
from kvaudit.stores.snapshot import writer
from tests.engines.vllm.export.scans import pages_of
from tests.engines.vllm.export.stand_in import SPLITS

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
FIRST_LAYER = "model.layers.0.self_attn.attn"


@pytest.mark.parametrize(
    ("backend", "parts", "device"),
    [
        ("CPU_ATTN", 1, "cpu"),
        ("CPU_ATTN", 2, "cpu"),
        ("FLASH_ATTN", 1, "cpu"),
        ("FLASHINFER", 4, "cpu"),
        pytest.param("FLASH_ATTN", 1, "cuda", marks=NO_GPU),
        pytest.param("FLASHINFER", 4, "cuda", marks=NO_GPU),
    ],
)
def test_pages_come_out_as_hnd(engine_of, out, backend, parts, device):
    llm = engine_of("vllm-0.30-clean", backend, parts, device)
    watch(llm)
    llm.serve()
    snapshot(llm, out)

    written = {}
    for line, page in pages_of(out):
        written.setdefault(line["key"], []).append(page.tolist())
    assert max(map(len, written.values())) == 2
    for key, pages in written.items():
        assert sorted(pages) == sorted(page.tolist() for page in llm.pages_under(key))


def before_each_copy(monkeypatch, action):
    copy = Pages.__getitem__
    monkeypatch.setattr(Pages, "__getitem__", lambda self, rows: action(rows) or copy(self, rows))


def test_the_pool_is_copied_a_little_at_a_time(llm, out, monkeypatch):
    sizes = []
    before_each_copy(monkeypatch, lambda rows: sizes.append(len(rows)))
    monkeypatch.setattr(writer, "COPY_BYTES", 5 * llm.kv[0].nbytes)
    watch(llm)
    llm.serve()

    assert snapshot(llm, out).pages == 54
    assert max(sizes) == 5


def test_a_pool_that_changes_meanwhile_leaves_no_snapshot(llm, out, monkeypatch):
    watch(llm)
    llm.serve()
    before_each_copy(monkeypatch, lambda _: llm.step({"type": "AllBlocksCleared"}))

    with pytest.raises(InputError, match="changed during the copy"):
        snapshot(llm, out)
    assert not list(out.parent.iterdir())


def setting(part, **values):
    return lambda llm: vars(getattr(llm, part)).update(values)


def first_layer(**values):
    return lambda llm: vars(llm.layers[FIRST_LAYER]).update(values)


REFUSALS = {
    "a vllm.LLM is needed": lambda llm: delattr(llm, "llm_engine"),
    "release 0.29.0, and only 0.30 and 0.31": setting("vllm", __version__="0.29.0"),
    "release 0.32.0": setting("vllm", __version__="0.32.0"),
    "release dev": setting("vllm", __version__="dev"),
    "VLLM_ENABLE_V1_MULTIPROCESSING=0": setting("llm_engine", engine_core=Bag()),
    "worker is in another process": setting("parallel", distributed_executor_backend="mp"),
    **{
        f"{split}_parallel_size is 2": setting("parallel", **{f"{split}_parallel_size": 2})
        for split in SPLITS
    },
    "prefix caching is off": setting("cache", enable_prefix_caching=False),
    "algo must be one of": setting("cache", prefix_caching_hash_algo="md5"),
    "decoding by eagle": setting("config", speculative_config=Bag(method="eagle")),
    "2 KV cache groups": setting("scheduler", kv_cache_config=Bag(kv_cache_groups=[1, 2])),
    "of MLAAttentionSpec": setting("group", kv_cache_spec=type("MLAAttentionSpec", (), {})()),
    "a hash covers 8 tokens": setting("pool", hash_block_size=8),
    "requests in flight": setting("scheduler", requests={"0": None}),
    r"quantised \(fp8\)": lambda llm: (
        setting("spec", kv_quant_mode=1)(llm),
        setting("cache", cache_dtype="fp8")(llm),
    ),
    "not numbered from 0": lambda llm: llm.group.layer_names.append("draft.layers.0.attn"),
    "backend ROCM_ATTN is not known": first_layer(attn_backend=Bag(get_name=lambda: "ROCM_ATTN")),
    "not 56 pages of 3 heads": first_layer(kv_cache=torch.zeros(56, 3, 16, 6).bfloat16()),
    "is torch.uint8": first_layer(kv_cache=torch.zeros(56, 3, 16, 8, dtype=torch.uint8)),
    "layout that kvaudit cannot read": first_layer(
        attn_backend=Bag(get_name=lambda: "CPU_ATTN"),
        impl=Bag(do_kv_cache_update=lambda _, keys, values, cache, slots: cache.fill_(1)),
    ),
    "its internals differ": lambda llm: delattr(llm.scheduler, "kv_cache_manager"),
}


@pytest.mark.parametrize(("message", "change"), REFUSALS.items(), ids=REFUSALS)
def test_an_unsupported_engine_is_refused(llm, out, message, change):
    change(llm)

    with pytest.raises(InputError, match=message):
        watch(llm)
    with pytest.raises(InputError, match=message):
        snapshot(llm, out)
    assert not out.exists()
    assert not llm.pool.enable_kv_cache_events


@pytest.mark.parametrize(("on", "message"), [(False, "events are off"), (True, "nothing kept")])
def test_an_engine_that_was_not_watched_is_refused(llm, out, on, message):
    llm.pool.enable_kv_cache_events = on
    llm.serve()

    with pytest.raises(InputError, match=message):
        snapshot(llm, out)
