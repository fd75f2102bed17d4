"""Stand-ins that let the CUDA wheels of vLLM 0.30 to 0.36 run on a CPU, with greedy sampling.

Call `install()` before anything imports vLLM. Only compiled kernels and device streams are
replaced. Hashing, scheduling, adapters, connectors, file names and events stay vLLM's own.
"""

import ctypes
import os
import tempfile
from contextlib import nullcontext
from importlib import import_module, metadata
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import torch

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # A child process would lack the stand-ins.
    "VLLM_TARGET_DEVICE": "cpu",
}
ENGINE_ARGUMENTS = {
    "async_scheduling": False,
    "compilation_config": {"custom_ops": ["none"]},
    "distributed_executor_backend": "uni",
    "enforce_eager": True,
    "gpu_memory_utilization": 0.1,
}
"""What `vllm.LLM` must be given to stay on the paths that are covered here."""


def install():
    os.environ.update(ENVIRONMENT)
    _rendezvous_in_a_file()
    _select_cpu_platform()
    minor = int(metadata.version("vllm").split(".")[1])
    if minor >= 35:
        _select_runner_without_triton()
    _replace_kernels(import_module("vllm._cpu_ops" if minor >= 35 else "vllm._custom_ops"))
    # Importing this installs vLLM's own CPU placeholders, which the streams below must override.
    import_module("vllm.v1.worker.cpu_worker")
    torch.accelerator.current_device_index = lambda: 0
    if minor >= 36:
        _register_offloading()
    else:
        _replace_streams()


def _rendezvous_in_a_file():
    """torch's default, a TCP store, listens on every interface."""
    init_process_group = torch.distributed.init_process_group

    def init_with_file(*arguments, **options):
        if options.get("store") is None:
            options["init_method"] = f"file://{tempfile.mkdtemp()}/group"
        return init_process_group(*arguments, **options)

    torch.distributed.init_process_group = init_with_file


def _select_cpu_platform():
    from vllm.platforms import builtin_platform_plugins

    builtin_platform_plugins.clear()
    builtin_platform_plugins["cpu"] = lambda: "vllm.platforms.cpu.CpuPlatform"


def _select_runner_without_triton():
    """On x86 the model runner needs Triton. Other CPUs get one with a few small kernels."""
    from vllm import _cpu_ops as ops
    from vllm.platforms import CpuArchEnum, Platform

    Platform.get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
    ops.combine_sampled_and_draft_tokens_cpu = _feed_sampled_tokens
    ops.compute_slot_mapping_cpu = _map_slots_of_batch
    ops.gather_block_table_cpu = _gather_block_tables
    ops.gumbel_sample_cpu = lambda logits, *_: logits.argmax(dim=-1)
    ops.post_update_cpu = _record_step
    ops.prepare_pos_seq_lens_cpu = _number_positions
    ops.prepare_prefill_inputs_cpu = _feed_prompts


def _batch(requests, query_starts):
    """Each request's row in the runner's state, and its slice of the batch's tokens."""
    spans = (slice(*span) for span in pairwise(query_starts.tolist()))
    return zip(requests.tolist(), spans, strict=False)


def _gather_block_tables(tables, gathered, requests, *_):
    gathered[: len(requests)] = tables[requests]


def _map_slots_of_batch(tables, slots, requests, query_starts, positions, block_size, _, padding):
    slots.fill_(padding)
    _map_slots(query_starts, positions, tables[requests], slots, block_size)


def _feed_prompts(inputs, _, requests, query_starts, tokens, prompt_lengths, computed):
    for request, span in _batch(requests, query_starts):
        if computed[request] < prompt_lengths[request]:
            inputs[span] = tokens[request, computed[request] :][: span.stop - span.start]


def _number_positions(requests, query_starts, computed, positions, lengths):
    lengths.zero_()
    lengths[: len(requests)] = computed[requests] + query_starts.diff()[: len(requests)]
    for request, span in _batch(requests, query_starts):
        positions[span] = computed[request] + torch.arange(span.stop - span.start)


def _feed_sampled_tokens(inputs, requests, sampled, query_starts, lengths, prompt_lengths, *_):
    """Returns the places whose logits are sampled. There are no draft tokens."""
    last = query_starts[1 : len(requests) + 1].long() - 1
    decoding = lengths[: len(requests)] > prompt_lengths[requests]
    inputs[last[decoding]] = sampled.flatten()[requests[decoding]].to(inputs.dtype)
    return last


def _record_step(requests, computed, last, _, sampled, counts, __, query_starts, tokens, lengths):
    for place, (request, span) in enumerate(_batch(requests, query_starts)):
        computed[request] += span.stop - span.start
        if counts[place]:
            tokens[request, lengths[request]] = last[request] = sampled[place, 0]
            lengths[request] += 1


def _replace_kernels(ops):
    torch.ops._C.compute_slot_mapping_kernel_impl = _map_slots
    torch.ops._C.greedy_argmax = lambda logits: logits.argmax(dim=-1).flatten()
    torch.ops._C.init_cpu_memory_env = _nothing
    torch.ops._C.silu_and_mul = None  # Only looked up, since custom ops are off.
    ops.cpu_attention_with_kv_cache = _attend
    ops.cpu_attn_get_scheduler_metadata = lambda **_: torch.zeros(1)
    ops.cpu_attn_reshape_and_cache = _store_kv

    from vllm.v1.attention.backends import cpu_attn

    # The compiled kernel needs blocks of 32 tokens, while stores written on a GPU have 16.
    sizes = staticmethod(lambda *_, **__: [cpu_attn.MultipleOf(16)])
    cpu_attn.CPUAttentionBackend.get_supported_kernel_block_sizes = sizes


def _map_slots(query_starts, positions, block_table, slots, block_size):
    for blocks, (start, end) in zip(block_table, pairwise(query_starts.tolist()), strict=False):
        wanted = positions[start:end].long()
        slots[start:end] = blocks[wanted // block_size] * block_size + wanted % block_size


def _store_kv(keys, values, key_cache, value_cache, slots, *_, **__):
    """A cache is [block, head, token, dimension]. Padding has a negative slot."""
    block_size = key_cache.shape[2]
    (rows,) = torch.where(slots >= 0)
    blocks, offsets = slots[rows] // block_size, slots[rows] % block_size
    key_cache[blocks, :, offsets] = keys[rows]
    value_cache[blocks, :, offsets] = values[rows]


def _attend(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, **_
):
    """Full causal attention through the block table. There is no sliding window."""
    spans = pairwise(query_start_loc.tolist())
    for (start, end), length, blocks in zip(spans, seq_lens.tolist(), block_table, strict=False):
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        attended = torch.nn.functional.scaled_dot_product_attention(
            query[start:end].transpose(0, 1).float().unsqueeze(0),
            _gather(key_cache, blocks, length),
            _gather(value_cache, blocks, length),
            attn_mask=visible,
            scale=scale,
            enable_gqa=True,
        )
        output[start:end] = attended.squeeze(0).transpose(0, 1).reshape_as(output[start:end])


def _gather(cache, blocks, length):
    """A sequence's first `length` tokens, as [1, head, token, dimension]."""
    return cache[blocks.long()].transpose(0, 1).flatten(1, 2)[None, :, :length].float()


def _copy_memory(sources, targets, sizes, **_):
    for copy in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(*copy)


def _nothing(*_, **__):
    pass


class _Finished:
    """A device stream or event. Copies in host memory are over by the time they return."""

    __init__ = record = synchronize = wait_event = wait_stream = _nothing

    def query(self):
        return True

    def elapsed_time(self, _):
        return 1.0


_STREAMS = {"Stream": _Finished, "current_stream": _Finished, "stream": nullcontext}


class _Overlay(SimpleNamespace):
    """`base`, as one module sees it: with a few attributes replaced."""

    def __getattr__(self, name):
        return getattr(self.base, name)


def _replace_streams():
    """The offloading connector insists on an accelerator, so host memory poses as an XPU."""
    from vllm import _custom_ops as ops
    from vllm.platforms import current_platform
    from vllm.v1.kv_offload.cpu import gpu_worker, spec

    ops.swap_blocks_batch = _copy_memory
    spec.current_platform = _Overlay(base=current_platform, is_xpu=lambda: True)
    gpu_worker.current_platform = _Overlay(base=current_platform, **_STREAMS)
    gpu_worker.torch = _Overlay(base=torch, Event=_Finished, cuda=SimpleNamespace(**_STREAMS))
    handler = gpu_worker.SingleDirectionOffloadingHandler
    handler.__init__ = mock.patch.object(torch.Tensor, "is_xpu", True)(handler.__init__)


def _register_offloading():
    """From 0.36 a platform registers how it copies pages. This one uses vLLM's torch copier."""
    from vllm.platforms import PlatformEnum
    from vllm.v1.kv_offload.cpu.engines import torch as copier
    from vllm.v1.kv_offload.cpu.platforms import base, factory

    streams = SimpleNamespace(**_STREAMS)
    copier.torch = _Overlay(base=torch, Event=_Finished, accelerator=streams)

    class HostRuntime(base.DeviceRuntime):
        capabilities = base.RuntimeCapabilities(cpu_offload=True, shared_region=True)

        def create_copy_engine(self, *, device_to_cpu, **_):
            config = copier.TorchEngineConfig(streams, _copy_memory)
            return copier.TorchCopyEngine(config, device_to_cpu=device_to_cpu)

    factory.DeviceRuntimeFactory._registry[PlatformEnum.CPU] = lambda: HostRuntime
