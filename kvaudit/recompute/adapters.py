"""Loads LoRA adapters into a model, and switches between them."""

from __future__ import annotations

from itertools import count
from pathlib import Path
from typing import Any

import msgspec
import peft
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import load_file

from kvaudit.core.errors import InputError
from kvaudit.core.pages import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Unsupported

_MAX_LOADED = 16
_INFERENCE_SETTINGS = (
    *("r", "lora_alpha", "target_modules", "exclude_modules", "fan_in_fan_out", "use_rslora"),
    *("layers_to_transform", "layers_pattern", "rank_pattern", "alpha_pattern", "use_dora"),
)
"""Other settings are for training. Some rewrite the base weights, and one imports a module."""
_BEYOND_LORA = (
    *("modules_to_save", "layer_replication", "alora_invocation_tokens", "lora_bias"),
    *("trainable_token_indices", "target_parameters"),
)


class Adapters:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._loaded: dict[str, str] = {}
        """Each folder's adapter name in the model, least recently used first."""
        self._names = (f"adapter{number}" for number in count())

    def activate(self, folder: str | None) -> None:
        if folder is not None:
            self._loaded[folder] = self._loaded.pop(folder, "") or self._load(folder)
        if len(self._loaded) > _MAX_LOADED:
            oldest = self._loaded.pop(next(iter(self._loaded)))
            for layer in self._layers():
                layer.delete_adapter(oldest)
        for layer in self._layers():
            layer.set_adapter([] if folder is None else [self._loaded[folder]])

    def _layers(self) -> list[Any]:
        return [module for module in self._model.modules() if isinstance(module, BaseTunerLayer)]

    def _load(self, folder: str) -> str:
        name = next(self._names)
        try:
            peft.inject_adapter_in_model(_config(Path(folder, ADAPTER_CONFIG)), self._model, name)
            weights = {
                key.removeprefix("base_model.model."): tensor
                for key, tensor in load_file(Path(folder, ADAPTER_WEIGHTS)).items()
            }
            report: Any = peft.set_peft_model_state_dict(self._model, weights, name)
            if report.unexpected_keys or not weights:
                raise ValueError("its weights do not match this model's modules")
        except Unsupported:
            raise
        except Exception as error:  # each library on the way has errors of its own
            raise InputError(f"--adapter-path: {folder}: {first_line(error)}") from None
        self._model.eval()
        return name


def _config(path: Path) -> Any:
    settings = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    is_plain = (settings.get("peft_type", "LORA"), settings.get("bias", "none")) == ("LORA", "none")
    if not is_plain or any(map(settings.get, _BEYOND_LORA)):
        raise Unsupported("their adapter is not a plain LoRA")
    return peft.LoraConfig(**{key: settings[key] for key in _INFERENCE_SETTINGS if key in settings})


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
