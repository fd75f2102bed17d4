"""A whole vLLM engine in this process. Runs in the engines' environment: see `launch.py`."""

import json
import sys
import time
from contextlib import closing
from pathlib import Path

from tests.engines.real import vllm_cpu

AS_CAPTURED = {
    "block_size": 16,
    "dtype": "bfloat16",
    "enable_lora": True,
    "enable_prefix_caching": True,
    "kv_cache_memory_bytes": 200 * 4096,
    "max_lora_rank": 8,
    "max_loras": 4,
    "max_model_len": 128,
    "max_num_batched_tokens": 128,
    "max_num_seqs": 4,
    "prefix_caching_hash_algo": "sha256",
    "skip_tokenizer_init": True,
}
"""The settings of the captures, sized for `tiny_llama`."""


class Engine:
    """`store` is the folder of a filesystem tier; `arguments` go to `vllm.LLM` over `AS_CAPTURED`.

    Call `vllm_cpu.install()` first.
    """

    def __init__(self, model, store=None, offload_bytes=2 << 20, **arguments):
        from vllm import LLM

        arguments = vllm_cpu.ENGINE_ARGUMENTS | AS_CAPTURED | arguments
        if store is not None:
            tiers = _filesystem_tier(store, offload_bytes, arguments["block_size"])
            arguments["kv_transfer_config"] = tiers
        self.llm = LLM(model, **arguments)
        self.core = self.llm.llm_engine.engine_core.engine_core

    def serve(self, request):
        """Answer one request-log record, and wait until its pages are stored."""
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        prompt = {"prompt_token_ids": request["tokens"]}
        if request.get("salt"):
            prompt["cache_salt"] = request["salt"]
        adapter = None
        if request.get("lora_name"):
            adapter = LoRARequest(request["lora_name"], request["lora_id"], request["lora_path"])
        greedy = SamplingParams(
            temperature=0,
            max_tokens=request.get("max_tokens", 1),
            ignore_eos=True,
            detokenize=False,
        )
        (answer,) = self.llm.generate(prompt, greedy, lora_request=adapter, use_tqdm=False)
        while self.core.scheduler.has_requests():  # Also true while a transfer is under way.
            time.sleep(0.01)
            self.core.step()
        return {
            "cached_tokens": answer.num_cached_tokens,
            "output_tokens": list(answer.outputs[0].token_ids),
        }

    def close(self):
        self.core.shutdown()


def _filesystem_tier(store, offload_bytes, block_size):
    from vllm.config import KVTransferConfig

    tier = {"type": "fs", "root_dir": str(store), "n_read_threads": 2, "n_write_threads": 2}
    return KVTransferConfig(
        kv_connector="OffloadingConnector",
        kv_role="kv_both",
        kv_connector_extra_config={
            "spec_name": "TieringOffloadingSpec",
            "block_size": block_size,
            "cpu_bytes_to_use": offload_bytes,
            "secondary_tiers": [tier],
        },
    )


def main(job_file, answers_file):
    job = json.loads(Path(job_file).read_text())
    vllm_cpu.install()
    with closing(Engine(**job["options"])) as engine:
        answers = [engine.serve(request) for request in job["requests"]]
    Path(answers_file).write_text(json.dumps(answers))


if __name__ == "__main__":
    main(*sys.argv[1:])
