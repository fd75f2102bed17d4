"""Computes KV as an engine would, in its own dtype, and with each fault on request.

It shares no code with `kvaudit.recompute`. `benchmarks/margins.py` measures with it too.
"""

import inspect
from contextlib import contextmanager, nullcontext

import peft
import torch
import transformers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 8


def write_adapter(model_name, folder, *, seed, strength):
    """A LoRA on Q and V that changes each of those matrices by `strength` times its own norm."""
    base = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    torch.manual_seed(seed)
    config = peft.LoraConfig(
        r=RANK, lora_alpha=2 * RANK, target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(base, config)
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, peft.tuners.lora.Linear):
                scale = strength * layer.weight.norm() / layer.get_delta_weight("default").norm()
                layer.lora_B["default"].weight *= scale
    model.save_pretrained(folder, save_embedding_layers=False)
    return folder


class Engine:
    def __init__(self, model_name, dtype, adapters, device="cpu"):
        """`adapters` are folders, by name."""
        base = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype)
        self._backbone, self._device = base.model, device
        arguments = inspect.signature(base.model.forward).parameters
        self._cache_argument = "cache" if "cache" in arguments else "past_key_values"
        # peft takes a short name for a part of other words.
        (name, folder), *others = ((f"named_{name}", each) for name, each in adapters.items())
        in_dtype = {"autocast_adapter_dtype": False}
        self._model = peft.PeftModel.from_pretrained(base, folder, name, **in_dtype)
        for name, folder in others:
            self._model.load_adapter(folder, name, **in_dtype)
        self._model.to(device).eval()

    def kv(self, tokens, adapter=None, *, chunk=None):
        """[layers, 2, heads, tokens, head size]"""
        return self.kv_in_turns([(tokens, adapter)], chunk=chunk)

    def kv_in_turns(self, turns, *, chunk=None):
        """Each turn's tokens are computed by its adapter, on top of the turns before."""
        cache = transformers.DynamicCache()
        for tokens, adapter in turns:
            if adapter:
                self._model.set_adapter(f"named_{adapter}")
            ids = torch.tensor([tokens], device=self._device)
            with torch.no_grad(), nullcontext() if adapter else self._model.disable_adapter():
                for part in ids.split(chunk or len(tokens), dim=1):
                    self._backbone(input_ids=part, use_cache=True, **{self._cache_argument: cache})
        return torch.stack([torch.cat((each.keys, each.values)) for each in cache.layers]).cpu()

    def other_weights(self, layers, strength):
        """Adds noise to the layers' MLPs. No K or V projection changes."""
        generator = torch.Generator().manual_seed(0)
        weights = [each for n in layers for each in self._backbone.layers[n].mlp.parameters()]
        noise = (torch.randn(each.shape, generator=generator).to(each) for each in weights)
        return _replaced(
            [(w, w + strength * w.std() * n) for w, n in zip(weights, noise, strict=True)]
        )

    def other_rope(self, *, factor=1, theta_times=1):
        frequencies = self._backbone.rotary_emb.inv_freq
        steps = torch.arange(len(frequencies), device=self._device) / len(frequencies)
        return _replaced([(frequencies, frequencies / theta_times**steps / factor)])


@contextmanager
def _replaced(pairs):
    originals = [tensor.data for tensor, _ in pairs]
    for tensor, value in pairs:
        tensor.data = value.detach()
    try:
        yield
    finally:
        for (tensor, _), original in zip(pairs, originals, strict=True):
            tensor.data = original


def pages_of(kv, block_size):
    """[pages, layers, 2, heads, block size, head size]"""
    return kv.unflatten(3, (-1, block_size)).movedim(3, 0).contiguous()


def faults(engine, tokens, block_size):
    """By fault: the adapter that was asked for, the pages, and which of them are wrong.

    The engine needs the adapters `a` and `b`.
    """
    count, layers = len(tokens) // block_size, len(engine.kv(tokens[:1]))
    every, half = range(count), count // 2

    def pages(adapter=None):
        return pages_of(engine.kv(tokens, adapter), block_size)

    yield "another adapter", ("a", pages("b"), every)
    yield "no adapter", ("a", pages(), every)
    with engine.other_weights(range(layers // 2, layers // 2 + max(layers // 10, 1)), 0.1):
        changed = pages()
    yield "other weights", (None, changed, every)
    for name, setting in ("RoPE factor", {"factor": 2}), ("RoPE theta", {"theta_times": 10}):
        with engine.other_rope(**setting):
            changed = pages()
        yield name, (None, changed, every)
    honest = pages()
    order = [*range(count - 2), count - 1, count - 2]
    yield "swapped pages", (None, honest[order], range(count - 2, count))
    yield "zeroed page", (None, torch.cat((honest[:-1], 0 * honest[-1:])), range(count - 1, count))
    turns = (tokens[: half * block_size], "b"), (tokens[half * block_size :], "a")
    on_top = pages_of(engine.kv_in_turns(turns), block_size)
    mixed = torch.cat((pages("a")[:half], on_top[half:]))
    yield "foreign prefix", ("a", mixed, range(half, count))
