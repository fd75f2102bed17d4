"""SmolLM2-135M-Instruct: honest rounding passes, and each fault is caught."""

from pathlib import Path

import pytest
import torch
import transformers

from tests.recompute.caches import BLOCK, audit, scope_of, snapshot, statuses, wrong_content
from tests.recompute.engine import SMOL, Engine, faults, pages_of, write_adapter

pytestmark = pytest.mark.download

TEXT = (Path(__file__).parents[2] / "LICENSE").read_text().partition("2. Grant of")[2]


@pytest.fixture(scope="module")
def tokens():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    chat = [{"role": "user", "content": " ".join(TEXT.split()[:200])}]
    return tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False))[: 8 * BLOCK]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {
        name: write_adapter(SMOL, root / name, seed=seed, strength=0.05)
        for seed, name in enumerate("ab")
    }


@pytest.fixture(scope="module", params=[torch.float32, torch.bfloat16], ids=str)
def smol(request, folders):
    return Engine(SMOL, request.param, folders)


@pytest.fixture
def verify(kvaudit, tmp_path, folders):
    def run(cases):
        """Each case has a salt of its own, so that one snapshot holds them all."""
        chains = [
            (tokens, scope_of(adapter) | {"salt": f"case {number}"}, pages)
            for number, (tokens, adapter, pages) in enumerate(cases)
        ]
        paths = (f"--adapter-path={name}={folder}" for name, folder in folders.items())
        cache = snapshot(tmp_path / "cache", *chains)
        return audit(kvaudit, tmp_path, cache, "--model", SMOL, *paths)

    return run


def test_honest_pages_pass_whole_or_in_chunks(verify, smol, tokens):
    ways = (tokens, None), (tokens, 37), (tokens[:BLOCK], 1)
    run, _ = verify(
        (part, adapter, pages_of(smol.kv(part, adapter, chunk=chunk), BLOCK))
        for adapter in (None, "a")
        for part, chunk in ways
    )
    assert (run.code, run.json["recomputed"]["right"]) == (0, 34)


def test_each_fault_is_caught(verify, smol, tokens):
    cases = dict(faults(smol, tokens, BLOCK))
    run, lines = verify((tokens, adapter, pages) for adapter, pages, _ in cases.values())

    found = {name: statuses(lines[8 * n : 8 * n + 8]) for n, name in enumerate(cases)}
    assert found == {
        name: ["damaged" if depth in bad else "sound" for depth in range(8)]
        for name, (_, _, bad) in cases.items()
    }
    assert len(found) == 8
    entries = {each["message"]: each["entries"] for each in wrong_content(run)}
    for writer in ("adapter b", "the base model"):
        assert [count for text, count in entries.items() if f"what {writer} comp" in text] == [8]
