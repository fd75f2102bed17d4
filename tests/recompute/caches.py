"""A tiny model, and snapshots and stores that hold what an engine computed with it."""

import json
import struct

import numpy as np
import torch
import transformers
from safetensors.torch import save

from kvaudit import Request, get_scheme, write_snapshot
from tests.captures import read_lines
from tests.recompute.engine import pages_of

BLOCK, LAYERS, HEADS, HEAD_SIZE, VOCABULARY = 16, 4, 2, 32, 512
TOKENS, OTHER_TOKENS = np.random.default_rng(7).integers(VOCABULARY, size=(2, 4 * BLOCK)).tolist()
SCHEME = "vllm-0.31"


def write_model(folder, *, seed=0, kind="llama", **changes):
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": HEADS,
        "head_dim": HEAD_SIZE,
        "max_position_embeddings": 256,
        "initializer_range": 0.1,
    }
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **settings | changes)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    return folder


def scope_of(adapter):
    return {"lora_name": adapter, "lora_path": f"/served/{adapter}"} if adapter else {}


def keys_of(scheme, record):
    return [key.hex() for key in get_scheme(scheme).keys(Request.of(record), BLOCK)]


def snapshot(folder, *chains, layout="HND", scheme=SCHEME, **more):
    """Each chain is its tokens, its scope and its pages."""
    index = []
    for tokens, scope, _ in chains:
        keys = keys_of(scheme, {"tokens": tokens, **scope})
        for depth, (key, parent) in enumerate(zip(keys, [None, *keys], strict=False)):
            own = tokens[depth * BLOCK : (depth + 1) * BLOCK]
            line = {"key": key, "parent": parent, "tokens": own, "scope": scope}
            index.append(line | {"page": len(index)} | more)
    pool = torch.cat([pages for _, _, pages in chains])
    pool = pool.transpose(3, 4).contiguous() if layout == "NHD" else pool
    write_snapshot(folder, pool, index, scheme=scheme, block_size=BLOCK, layout=layout)
    return folder


def chain(engine, tokens, adapter=None, *, computed_by=...):
    kv = engine.kv(tokens, adapter if computed_by is ... else computed_by)
    return tokens, scope_of(adapter), pages_of(kv, BLOCK)


def audit(kvaudit, tmp_path, *arguments, command="verify"):
    """The run, and its line for each entry."""
    entries = tmp_path / "entries.jsonl"
    entries.unlink(missing_ok=True)
    run = kvaudit(command, *arguments, "--format", "json", "--entries", entries)
    assert run.out, run.err
    return run, read_lines(entries)


def statuses(lines):
    return [line["status"] for line in lines]


def wrong_content(run):
    return [each for each in run.json["findings"] if each["rule"] == "wrong-content"]


def raw(kv, axes):
    """The bytes of [Layer, K or V, Head, N tokens, Dimension], in the order of `axes`."""
    ordered = kv.permute(["LKHND".index(axis) for axis in axes]).contiguous()
    return ordered.view(torch.uint8).numpy().tobytes()


def _blocks(scheme, tokens, kv, ranks=1):
    for depth, key in enumerate(keys_of(scheme, {"tokens": tokens})):
        page = kv[:, :, :, depth * BLOCK : (depth + 1) * BLOCK]
        heads = page.repeat_interleave(max(ranks // HEADS, 1), dim=2).chunk(ranks, dim=2)
        yield from ((key, rank, own) for rank, own in enumerate(heads))


def _dtype(kv):
    return str(kv.dtype).removeprefix("torch.")


def vllm_files(tokens, kv, axes="LHKND", *, ranks=1, padding=1, **changes):
    layers = [f"model.layers.{number}.self_attn.attn" for number in range(len(kv))]
    config = {
        "model_name": "tiny",
        "dtype": _dtype(kv),
        "inference_engine": "vllm",
        "kv_cache_groups": [{"layer_names": layers, "tokens_per_block": BLOCK}],
        "blocks_per_file": 1,
        "tokens_per_hash": BLOCK,
        "tp_size": ranks,
        "pp_size": 1,
        "pcp_size": 1,
        "dcp_size": 1,
    }
    yield "tiny_0123456789ab/config.json", json.dumps(config | changes).encode()
    for key, rank, page in _blocks(SCHEME, tokens, kv, ranks):
        data = raw(page, axes)
        name = f"tiny_0123456789ab_r{rank}/{key[:3]}/{key[3:5]}_g0/{key}.bin"
        yield name, data + bytes(-len(data) % padding)


def sglang_files(tokens, kv, axes="KNLHD", *, ranks=1, model="tiny"):
    for key, rank, page in _blocks("sglang-0.5.20", tokens, kv, ranks):
        yield f"{key}_{model}_{rank}_{ranks}.bin", raw(page, axes)


def lmcache_files(tokens, kv, ending="data", *, ranks=1, has_header=True, by_layer=False):
    for key, rank, page in _blocks("lmcache-0.4.6:unfull=true", tokens, kv, ranks):
        number = int.from_bytes(bytes.fromhex(key), "big", signed=True)
        parts = {f"@{n}": page[n : n + 1] for n in range(LAYERS)} if by_layer else {"": page}
        for layer, part in parts.items():
            data = raw(part, "LNKHD" if by_layer else "KLNHD")
            shape = 2, len(part), part.shape[3], part.shape[2] * HEAD_SIZE
            header = struct.pack("<7i", len(data), 1, 3, *shape) if has_header else b""
            yield f"tiny@{ranks}@{rank}@{number:x}@{_dtype(kv)}{layer}.{ending}", header + data


def lmcache_l2_files(tokens, kv, *, ranks=1):
    for key, rank, page in _blocks("lmcache-mp-0.4.7", tokens, kv, ranks):
        worker = (ranks << 8 | rank) * 0x10001
        yield f"tiny@0x{worker:08x}@0@{key}.data", raw(page, "KLNHD")


def example_files(tokens, kv, axes="LNHKD"):
    key = keys_of("vllm-example", {"tokens": tokens})[-1]
    for number in range(LAYERS):
        data = torch.frombuffer(bytearray(raw(kv[number : number + 1], axes)), dtype=kv.dtype)
        tensor = {"kv_cache": data.view(len(tokens), -1)}
        yield f"{key}/model.layers.{number}.self_attn.attn.safetensors", save(tensor)
