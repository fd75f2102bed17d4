"""Prints how far honest rounding takes a page from the model's KV, and how far each fault does.

python -m benchmarks.margins [--model NAME_OR_DIR] [--device DEVICE] [--tokens N]
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import transformers

from kvaudit.core.pages import PageLayout
from kvaudit.recompute.comparison import TOLERANCES, compare
from kvaudit.recompute.model import Reference
from tests.recompute.engine import SMOL, Engine, faults, pages_of, write_adapter

BLOCK_SIZE = 16
FAULT_TOKENS = 128
DECODED_TOKENS = 64
REPOSITORY = Path(__file__).parents[1]


def prompts(model, length):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    texts = {
        "prose": (REPOSITORY / "LICENSE").read_text(),
        "code": Path(argparse.__file__).read_text()[5000:30000],
        "chat": tokenizer.apply_chat_template(
            [{"role": "user", "content": "Say it again, and again. " * length}], tokenize=False
        ),
    }
    found = {
        name: tokenizer.encode(text, truncation=True, max_length=length)
        for name, text in texts.items()
    }
    found["random"] = np.random.default_rng(1).integers(len(tokenizer), size=length).tolist()
    return [tokens[: len(tokens) // BLOCK_SIZE * BLOCK_SIZE] for tokens in found.values()]


def distances(reference, pages, tokens, folder):
    """By page, in its worst layer: the median token's error, the worst's, and the excess."""
    reference.run(np.array(tokens, np.uint32), folder)
    layers, heads, size = reference.geometry
    dtype = str(pages.dtype).removeprefix("torch.")
    layout = PageLayout("LKHND", dtype, tuple(range(layers)), tuple(range(heads)), size, BLOCK_SIZE)
    found = []
    for number, page in enumerate(pages, 1):
        data = page.view(torch.uint8).numpy().tobytes()
        seen = compare(reference, data, layout, number * BLOCK_SIZE)
        found.append([seen.error.median(2).values.max(), seen.error.max(), seen.excess.max()])
    return torch.tensor(found)


def measure(reference, engine, texts, folders):
    """Distances of the honest pages, and by fault, of the wrong ones."""
    honest, wrong = [], defaultdict(list)
    for tokens in texts:
        for adapter in (None, "a"):
            for length, chunk in (len(tokens), None), (len(tokens), 100), (DECODED_TOKENS, 1):
                pages = pages_of(engine.kv(tokens[:length], adapter, chunk=chunk), BLOCK_SIZE)
                honest.append(distances(reference, pages, tokens[:length], folders.get(adapter)))
        head = tokens[:FAULT_TOKENS]
        for name, (adapter, pages, bad) in faults(engine, head, BLOCK_SIZE):
            wrong[name].append(distances(reference, pages, head, folders.get(adapter))[list(bad)])
    return torch.cat(honest), {name: torch.cat(each) for name, each in wrong.items()}


def figure(number):
    return np.format_float_positional(number, precision=2, fractional=False, trim="-")


def rows(dtype, honest, wrong):
    def row(name, found, pick):
        median, worst, excess = pick(found, 0).tolist()
        counts = f"{int((found[:, 2] > 1).sum())} of {len(found)}"
        return dtype, name, *map(figure, (median, worst, excess)), counts

    yield row("honest, largest", honest, torch.amax)
    yield dtype, "tolerance", *map(figure, TOLERANCES[dtype]), "1", ""
    yield from (row(f"{name}, smallest", found, torch.amin) for name, found in wrong.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=SMOL, help="one with Llama's modules")
    parser.add_argument("--device", default="cpu", help="of the engine; the reference is the CPU")
    parser.add_argument("--tokens", type=int, default=1024, help="of each honest prompt")
    parser.add_argument("--strength", type=float, default=0.05, help="of the adapters")
    parser.add_argument("--dtype", choices=list(TOLERANCES), action="append")
    given = parser.parse_args()
    transformers.utils.logging.disable_progress_bar()

    reference, texts = Reference(given.model, "cpu"), prompts(given.model, given.tokens)
    print("| dtype | Pages | Median token | Worst token | Times the tolerance | Called wrong |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    with tempfile.TemporaryDirectory() as scratch:
        folders = {
            name: write_adapter(given.model, f"{scratch}/{name}", seed=n, strength=given.strength)
            for n, name in enumerate("ab")
        }
        for dtype in given.dtype or TOLERANCES:
            engine = Engine(given.model, getattr(torch, dtype), folders, given.device)
            for row in rows(dtype, *measure(reference, engine, texts, folders)):
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
