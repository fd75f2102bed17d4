"""The seeded model and adapters behind the vLLM captures in `fixtures/captures`.

The captured pages were computed from these very weights, so the seed, the shapes and the order of
the draws must not change.
"""

import json

import torch
from safetensors.torch import save_file

MODEL = "demo/tiny-llama"
ADAPTERS = ("acme", "acme-v2", "support", "sql")

LAYERS, HIDDEN, HEAD, INTERMEDIATE, VOCABULARY, RANK = 2, 64, 32, 128, 70_000, 8
PROJECTIONS = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (HEAD, HIDDEN),
    "self_attn.v_proj": (HEAD, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (INTERMEDIATE, HIDDEN),
    "mlp.up_proj": (INTERMEDIATE, HIDDEN),
    "mlp.down_proj": (HIDDEN, INTERMEDIATE),
}
ADAPTED = ("q_proj", "k_proj", "v_proj")

MODEL_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "head_dim": HEAD,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ADAPTER_CONFIG = {
    "peft_type": "LORA",
    "r": RANK,
    "lora_alpha": RANK,
    "bias": "none",
    "target_modules": ADAPTED,
}


def write_models(folder):
    """Write `MODEL` and `adapters/NAME` under `folder`."""
    generator = torch.Generator().manual_seed(0)

    def draw(shape, scale):
        return (torch.randn(shape, generator=generator) * scale).bfloat16()

    _save(folder / MODEL, "", MODEL_CONFIG, _model_weights(draw))
    for name in ADAPTERS:
        _save(folder / "adapters" / name, "adapter_", ADAPTER_CONFIG, _adapter_weights(draw))


def _model_weights(draw):
    yield "model.embed_tokens.weight", draw((VOCABULARY, HIDDEN), 0.1)
    yield "model.norm.weight", torch.ones(HIDDEN).bfloat16()
    for layer in range(LAYERS):
        for name, shape in PROJECTIONS.items():
            yield f"model.layers.{layer}.{name}.weight", draw(shape, 0.15)
        for name in ("input_layernorm", "post_attention_layernorm"):
            yield f"model.layers.{layer}.{name}.weight", torch.ones(HIDDEN).bfloat16()


def _adapter_weights(draw):
    for layer in range(LAYERS):
        for name in ADAPTED:
            outputs, inputs = PROJECTIONS[f"self_attn.{name}"]
            module = f"base_model.model.model.layers.{layer}.self_attn.{name}"
            yield f"{module}.lora_A.weight", draw((RANK, inputs), 0.25)
            yield f"{module}.lora_B.weight", draw((outputs, RANK), 0.25)


def _save(folder, prefix, config, weights):
    folder.mkdir(parents=True)
    (folder / f"{prefix}config.json").write_text(json.dumps(config))
    save_file(dict(weights), folder / f"{prefix}model.safetensors", {"format": "pt"})
