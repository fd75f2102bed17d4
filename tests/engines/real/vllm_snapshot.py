"""Serve requests with a watched vLLM and export its pool. Runs in the engines' environment."""

import json
import sys
from contextlib import closing
from pathlib import Path

import msgspec
import torch
from safetensors.torch import save_file

from kvaudit import InputError
from kvaudit.integrations.vllm import snapshot, watch
from tests.engines.real import vllm_cpu
from tests.engines.real.vllm_engine import Engine


def keep_published(engine, file):
    """Write each batch that reaches the publisher as a subscriber would get it."""
    publisher = engine.core.scheduler.kv_event_publisher
    publisher.publish = lambda batch: file.write(msgspec.msgpack.encode(batch))


def cached_pages(engine):
    """Each live block's page by its hash, sliced as the attention backend slices it."""
    layers = []
    for cache in engine.core.model_executor.driver_worker.model_runner.kv_caches:
        blocks, heads, tokens, _ = cache.shape
        layers.append(torch.stack(cache.view(blocks, heads, 2 * tokens, -1).chunk(2, dim=2), 1))
    pool = torch.stack(layers, 1)
    blocks = engine.core.scheduler.kv_cache_manager.block_pool.blocks
    return {b.block_hash[:-4].hex(): pool[b.block_id].clone() for b in blocks if b.block_hash}


def refusal_in_flight(engine, out):
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, detokenize=False)
    engine.llm.llm_engine.add_request("waiting", {"prompt_token_ids": [5, 6, 7]}, sampling)
    try:
        snapshot(engine.llm, out / "busy")
    except InputError as error:
        return str(error)
    return None


def main(job_file):
    job, out = json.loads(Path(job_file).read_text()), Path(job_file).parent
    vllm_cpu.install()
    with closing(Engine(**job["options"])) as engine:
        watch(engine.llm)
        with (out / "events.msgpack").open("wb") as events:
            keep_published(engine, events)
            answers = [engine.serve(request) for request in job["requests"]]
        result = snapshot(engine.llm, out / "watched")
        paths = {r["lora_name"]: r["lora_path"] for r in job["requests"] if r["lora_name"]}
        snapshot(engine.llm, out / "replayed", events=out / "events.msgpack", adapter_paths=paths)
        save_file(cached_pages(engine), out / "pool.safetensors")
        assert engine.llm.reset_prefix_cache()
        report = {
            "answers": answers,
            "left_out": sum(result.left_out.values()),
            "pages_after_reset": snapshot(engine.llm, out / "reset").pages,
            "in_flight": refusal_in_flight(engine, out),
        }
    (out / "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
