"""The lines that an export writes, and the blocks that it leaves out."""

import json
import subprocess
import sys

import pytest

from kvaudit import NotEnoughEvidence
from kvaudit.integrations.vllm import LeftOut, snapshot, watch
from tests.captures import FIXTURES, read_lines
from tests.engines.vllm.export.scans import keys_by_status

SCHEMES = {
    "vllm-0.30-collision": "vllm-0.29:seed=0",
    "vllm-0.30-clean": "vllm-0.29:algo=sha256_cbor",
    "vllm-0.30-repoint": "vllm-0.29:algo=sha256_cbor,seed=0",
    "vllm-0.30-store": "vllm-0.29",
    "vllm-0.31-repoint-bytes": "vllm-0.31:algo=xxhash_cbor,seed=0",
}
MEDIA = [
    case
    for case in read_lines(FIXTURES / "vectors/vllm.jsonl")
    if case["scheme"] == "vllm-0.31:algo=xxhash_cbor,seed=0" and case["request"].get("mm")
]


def export(llm, out, **left_out):
    """Takes a snapshot, which must warn of exactly these blocks. Returns its lines."""
    if left_out:
        with pytest.warns(UserWarning, match="Left out because"):
            result = snapshot(llm, out)
    else:
        result = snapshot(llm, out)
    assert result.left_out == {LeftOut[why]: count for why, count in left_out.items()}
    lines = read_lines(out / "index.jsonl")
    assert result.pages == len(lines)
    return lines


def removed(*hashes):
    return {"type": "BlockRemoved", "block_hashes": list(hashes), "medium": "GPU"}


class Collision:
    """The capture's first two requests: an adapter's, then a salted one on its first block."""

    def __init__(self, llm):
        (self.adapter,), (self.salted,) = llm.batches[:2]
        self.first = self.adapter["block_hashes"][0]
        self.first_salted = self.salted | {
            "block_hashes": [self.first],
            "parent_block_hash": None,
            "token_ids": self.adapter["token_ids"][:16],
            "extra_keys": [["acme"]],
        }
        """What the salted request announces if it computes that block itself."""
        self.key, *self.tainted = llm.truth["requests"][1]["block_hashes"]
        self.adapters_own = llm.truth["requests"][0]["block_hashes"][1:]


@pytest.fixture
def collision(llm):
    watch(llm)
    return Collision(llm)


@pytest.mark.parametrize(("capture", "scheme"), SCHEMES.items())
def test_a_capture_gives_its_live_blocks(engine_of, out, capture, scheme):
    llm = engine_of(capture)
    watch(llm)
    llm.serve()

    lines = export(llm, out)

    assert len(lines) == llm.truth["live_blocks"]
    assert sorted({line["key"] for line in lines}) == llm.truth["live_hashes"]
    assert not any("foreign" in line for line in lines)
    assert json.loads((out / "manifest.json").read_text())["scheme"] == scheme
    found = keys_by_status(out, requests=llm.log)
    bad = {*llm.truth["shared_hashes"], *llm.truth["tainted_hashes"]}
    assert found.keys() <= ({"sound", "shared", "tainted"} if bad else {"sound"})
    assert not found["sound"] & bad


@pytest.mark.parametrize("capture", SCHEMES)
def test_each_line_has_its_writers_scope(engine_of, out, capture):
    llm, writers = engine_of(capture), {}
    for request, seen in zip(read_lines(llm.log), llm.truth["requests"], strict=True):
        fields = ("lora_name", "lora_path", "lora_id", "salt")
        scope = {field: request[field] for field in fields if request[field]}
        writers |= dict.fromkeys(seen["block_hashes"][seen["cached_tokens"] // 16 :], scope)
    watch(llm)
    llm.serve()

    for line in export(llm, out):
        assert line["scope"] == writers[line["key"]]


def test_the_publisher_loses_no_event(llm, out):
    watch(llm)
    watch(llm)
    llm.serve(llm.batches[:1])
    llm.pool.happen(llm.batches[1][0], None)

    assert len(export(llm, out)) == 5
    llm.serve([[], *llm.batches[2:]])
    assert llm.published == llm.batches


def test_evicted_blocks_are_forgotten(llm):
    watch(llm)
    llm.serve()

    assert len(llm.pool._kvaudit_watcher.history().live) == llm.truth["live_blocks"]


def test_a_random_root_is_in_the_scheme(llm, out):
    llm.hashing.get_none_hash_seed = lambda: "5e" * 32
    watch(llm)
    llm.serve()

    assert snapshot(llm, out).scheme == f"vllm-0.29:root={llm.truth['root']}"
    assert keys_by_status(out).keys() == {"sound", "shared", "tainted"}


def test_blocks_past_an_evicted_one_are_kept_and_unknown(llm, collision, out):
    llm.step(collision.adapter, collision.salted, removed(collision.first))

    lines = export(llm, out)

    assert [line["parent"] for line in lines].count(collision.key) == 2
    assert keys_by_status(out) == {"unknown": {*collision.tainted, *collision.adapters_own}}


def test_poison_is_not_hidden_by_a_first_block_that_is_written_again(llm, collision, out):
    llm.step(collision.adapter, collision.salted)
    llm.step(removed(*collision.adapter["block_hashes"]), collision.first_salted)

    export(llm, out, POISONED=1)

    assert keys_by_status(out) == {"sound": {collision.key}, "unknown": {collision.tainted[1]}}


def test_a_chain_that_is_computed_afresh_is_kept(llm, collision, out):
    llm.step(collision.adapter, collision.salted)
    llm.step(removed(*collision.adapter["block_hashes"], *collision.salted["block_hashes"]))
    llm.step(collision.first_salted, collision.salted)

    export(llm, out)

    assert keys_by_status(out) == {"sound": {collision.key, *collision.tainted}}


def test_one_hash_of_two_namespaces_gets_a_line_for_each(llm, collision, out):
    llm.step(collision.adapter, collision.first_salted, collision.salted)

    lines = [line for line in export(llm, out) if line["key"] == collision.key]

    assert [line["scope"].get("salt") for line in lines] == [None, "acme"]
    assert keys_by_status(out).keys() == {"shared", "tainted"}


def test_the_survivor_of_two_namespaces_blocks_is_nobodys(llm, collision, out):
    llm.step(collision.adapter, collision.first_salted, collision.salted, removed(collision.first))

    export(llm, out, AMBIGUOUS=1)

    assert keys_by_status(out).keys() == {"unknown"}


def test_blocks_from_before_the_watch_are_counted(llm, out):
    llm.serve(llm.batches[:1])
    watch(llm)
    with pytest.raises(NotEnoughEvidence, match="0 of 3 live blocks"):
        snapshot(llm, out)
    llm.serve(llm.batches[1:3])

    assert len(export(llm, out, NO_EVENT=5)) == len(llm.batches[2][0]["block_hashes"])


def test_a_reset_makes_a_late_watch_whole(llm, out):
    llm.serve(llm.batches[:1])
    watch(llm)
    llm.serve([[{"type": "AllBlocksCleared"}], *llm.batches])

    assert len(export(llm, out)) == llm.truth["live_blocks"]


def test_a_block_that_its_event_does_not_explain_is_left_out(llm, collision, out):
    """So it is with prompt embeddings, whose digest a line cannot hold."""
    tokens = list(collision.adapter["token_ids"])
    tokens[20] += 1
    llm.step(collision.adapter | {"token_ids": tokens})

    export(llm, out, UNEXPLAINED=2)

    assert keys_by_status(out) == {"sound": {collision.key}}


def test_an_unreadable_event_stops_the_snapshot_and_not_the_engine(llm, collision, out):
    llm.step(collision.adapter | {"token_ids": [object()]})

    with pytest.raises(NotEnoughEvidence, match="events are missing"):
        snapshot(llm, out)


@pytest.mark.parametrize("case", MEDIA)
def test_media_are_in_the_lines(engine_of, out, tmp_path, case):
    request, log = case["request"], tmp_path / "requests.jsonl"
    llm = engine_of("vllm-0.31-repoint-bytes", block_size=case["block_size"])
    llm.paths = {request.get("lora_id"): request.get("lora_path")}
    llm.learn(case["keys"])
    watch(llm)
    llm.step(announcement(request, case["keys"], case["block_size"]))
    log.write_text(json.dumps(request))

    assert any("mm" in line for line in export(llm, out))
    assert keys_by_status(out, requests=log) == {"sound": set(case["keys"])}


def announcement(request, keys, size):
    extras = [[request["lora_name"]] if request.get("lora_name") else [] for _ in keys]
    for item in request["mm"]:
        for index, items in enumerate(extras):
            if -item["length"] < item["offset"] - size * index < size:
                items.append([item["id"], item["offset"] - size * index])
    if request.get("salt"):
        extras[0].append(request["salt"])
    return {
        "type": "BlockStored",
        "block_hashes": list(map(bytes.fromhex, keys)),
        "parent_block_hash": None,
        "token_ids": (request["tokens"] + request.get("output_tokens", []))[: size * len(keys)],
        "block_size": size,
        "lora_id": request.get("lora_id"),
        "medium": "GPU",
        "lora_name": request.get("lora_name"),
        "extra_keys": extras,
    }


def test_importing_needs_neither_vllm_nor_torch():
    code = "import sys, kvaudit.integrations.vllm; assert not {'torch', 'vllm'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
