"""The KV that a model, with or without a LoRA adapter, computes for some tokens."""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers

from kvaudit.core.errors import InputError
from kvaudit.core.pages import ADAPTER_CONFIG, Geometry, Unsupported
from kvaudit.core.request import Tokens, common_length
from kvaudit.recompute.adapters import Adapters, first_line

CHUNK_TOKENS = 512
_PROBE_TOKENS = 32
_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


class Reference:
    """The model. It runs in float32, so that any rounding in a comparison is the engine's."""

    _cache: Any
    _tokens: Tokens
    _adapter: str | None
    _rounded: dict[str, Any]
    """By dtype: a cache of the same tokens."""

    def __init__(self, name: str, device: str) -> None:
        self.device = _device(device)
        with _loading(name):
            whole = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        config = whole.get_text_config(decoder=True)
        _require_plain_kv(whole, config)
        model = _load(name, config).to(self.device).eval()
        self._backbone, self._adapters = model.base_model, Adapters(model)
        arguments = inspect.signature(self._backbone.forward).parameters
        self._cache_argument = "cache" if "cache" in arguments else "past_key_values"
        self.vocabulary: int = model.get_input_embeddings().weight.shape[0]
        self.longest: int | None = getattr(config, "max_position_embeddings", None)
        kinds = getattr(config, "layer_types", None)
        self.has_window = (
            set(kinds) != {"full_attention"} if kinds else bool(_setting(config, "sliding_window"))
        )
        self.has_experts = any(_setting(config, each) for each in _EXPERTS)

        self._reset(None)
        probe = self._probe(config.num_hidden_layers)
        self.geometry = Geometry(probe.shape[0], probe.shape[2], probe.shape[4])
        self.usual_power = probe.square().mean(3, keepdim=True)
        """Each channel's mean square over arbitrary tokens."""

    def run(self, tokens: Tokens, adapter: str | None) -> None:
        """Computes the KV of the tokens, reusing the prefix that they share with the last run."""
        if adapter != self._adapter:
            with _quiet():
                self._adapters.activate(adapter)
            self._reset(adapter)
        known = common_length(tokens, self._tokens)
        if known == len(tokens):
            return
        if not known:
            self._reset(adapter)
        elif known < len(self._tokens):
            self._cache.crop(known - len(self._tokens))
        self._extend(self._cache, tokens[known:])
        self._tokens, self._rounded = tokens, {}

    def kv(self, start: int, end: int) -> torch.Tensor:
        """The KV of the last run: [layers, 2, heads, tokens, head size]."""
        return _slice(self._cache, start, end)

    def rounded_kv(self, start: int, end: int, dtype: str) -> torch.Tensor:
        """Like `kv`, but with every module's output rounded to `dtype`."""
        if dtype not in self._rounded:
            self._rounded[dtype] = transformers.DynamicCache()
            with _rounding(self._backbone, getattr(torch, dtype)):
                self._extend(self._rounded[dtype], self._tokens)
        return _slice(self._rounded[dtype], start, end)

    def _extend(self, cache: Any, tokens: Tokens) -> None:
        ids = torch.from_numpy(tokens.astype(np.int64)).to(self.device)
        with torch.no_grad(), _quiet():
            for chunk in torch.split(ids[None], CHUNK_TOKENS, dim=1):
                self._backbone(input_ids=chunk, use_cache=True, **{self._cache_argument: cache})

    def _reset(self, adapter: str | None) -> None:
        # Without a configuration, the cache keeps what has left a sliding window too.
        self._cache = transformers.DynamicCache()
        self._tokens = np.zeros(0, np.uint32)
        self._adapter, self._rounded = adapter, {}

    def _probe(self, layers: int) -> torch.Tensor:
        count = min(_PROBE_TOKENS, self.longest or _PROBE_TOKENS)
        tokens = np.random.default_rng(0).integers(self.vocabulary, size=count, dtype=np.uint32)
        try:
            self.run(tokens, None)
            probe = self.kv(0, count + 1)
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            if isinstance(error, torch.cuda.OutOfMemoryError):
                raise
            probe = None
        if probe is None or probe.ndim != 5 or (len(probe), probe.shape[3]) != (layers, count):
            raise Unsupported("the model does not keep K and V of one shape in every layer")
        return probe


def _slice(cache: Any, start: int, end: int) -> torch.Tensor:
    parts = (part for layer in cache.layers for part in (layer.keys, layer.values))
    return torch.unflatten(torch.stack([part[0, :, start:end] for part in parts]), 0, (-1, 2))


@contextmanager
def _rounding(model: Any, dtype: torch.dtype) -> Iterator[None]:
    def rounded(module: object, inputs: object, output: object) -> object:
        if isinstance(output, torch.Tensor) and output.is_floating_point():
            return output.to(dtype).float()
        return output

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(rounded))
        yield


def _require_plain_kv(whole: Any, config: Any) -> None:
    rope = _setting(config, "rope_parameters") or _setting(config, "rope_scaling") or {}
    if _setting(config, "kv_lora_rank"):
        raise Unsupported(
            "the model caches a latent (MLA), which each engine stores in its own format"
        )
    if set(_setting(config, "layer_types") or ()) - _ATTENTION:
        raise Unsupported("the model is a hybrid, with layers that keep a state in place of KV")
    if _setting(whole, "is_encoder_decoder"):
        raise Unsupported("the model has an encoder")
    if _setting(whole, "quantization_config"):
        raise Unsupported("the model is quantised, so its KV depends on the engine's kernels")
    if rope.get("rope_type", rope.get("type")) in ("dynamic", "longrope"):
        raise Unsupported(
            "the model's RoPE depends on the length of the prompt, and engines compute that "
            "differently"
        )


def _setting(config: Any, name: str) -> Any:
    return getattr(config, name, None)


def _load(name: str, config: Any) -> Any:
    loader: Any = transformers.AutoModelForCausalLM
    # Only eager attention caps logits. Always pass it, or a configuration could fetch a kernel.
    attention = "eager" if _setting(config, "attn_logit_softcapping") else None
    # A configuration or a shard index can name a pickle, whatever `use_safetensors` says.
    no_pickles = patch("torch.load", side_effect=ValueError("its weights are a pickle"))
    with _loading(name), no_pickles:
        model, report = loader.from_pretrained(
            name,
            dtype=torch.float32,
            attn_implementation=attention,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    # Transformers fills these at random, and then every page would look wrong.
    if missing := sorted(key for key in report["missing_keys"] if "lm_head" not in key):
        raise InputError(f"--model {name}: its weights lack {missing[0]}")
    return model


def _device(name: str) -> torch.device:
    try:
        torch.zeros(1, device=name).cpu()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise InputError(f"--device {name}: {first_line(error)}") from None
    return torch.device(name)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    if os.path.isfile(os.path.join(name, ADAPTER_CONFIG)):
        raise InputError(f"--model {name}: this is an adapter. Give it with --adapter-path")
    if not os.path.isdir(name) and (os.path.lexists(name) or name.startswith(("/", ".", "~"))):
        raise InputError(f"--model {name}: no such folder")
    try:
        with _quiet():
            yield
    except Exception as error:  # each library on the way has errors of its own
        raise InputError(
            f"--model {name}: cannot be loaded. kvaudit reads only safetensors, and never runs a "
            f"model's own code: {first_line(error)}"
        ) from None


@contextmanager
def _quiet() -> Iterator[None]:
    logging: Any = transformers.utils.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            if has_bars:
                logging.enable_progress_bar()
