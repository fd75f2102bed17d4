"""Snapshots of the pool of real vLLM, after the workload in which 0.30's keys collide."""

import json

import pytest

from tests.captures import CAPTURES, read_lines, truth
from tests.engines.real.launch import run_python
from tests.engines.vllm.export.scans import keys_by_status, pages_of
from tests.migration.folders import contents

pytestmark = pytest.mark.engines

LOG = CAPTURES / "vllm-0.30-collision/requests.jsonl"
TRUTH = truth("vllm-0.30-collision")
LIVE = set(TRUTH["live_hashes"])
SHARED, TAINTED = (LIVE & set(TRUTH[f"{kind}_hashes"]) for kind in ("shared", "tainted"))


def export(release, models, out, environment, **options):
    pool = {"model": "demo/tiny-llama", "kv_cache_memory_bytes": TRUTH["pool_blocks"] * 4096}
    job = out / "job.json"
    job.write_text(json.dumps({"options": pool | options, "requests": read_lines(LOG)}))
    script = ("-m", "tests.engines.real.vllm_snapshot", job)
    run_python("vllm", release, *script, cwd=models, environment=environment)
    return out


@pytest.fixture(scope="module")
def old(models, tmp_path_factory):
    """As the capture was made."""
    return export("0.30.0", models, tmp_path_factory.mktemp("old"), {"PYTHONHASHSEED": "0"})


@pytest.fixture(scope="module")
def new(models, tmp_path_factory):
    """With a random root, and whole hashes in its events."""
    out, whole = tmp_path_factory.mktemp("new"), {"VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES": "0"}
    return export("0.31.0", models, out, whole, prefix_caching_hash_algo="xxhash_cbor")


@pytest.fixture(params=["old", "new"])
def either(request):
    return request.getfixturevalue(request.param)


def read(path):
    return json.loads(path.read_text())


def test_the_snapshot_has_exactly_the_live_hashes(old):
    lines = read_lines(old / "watched/index.jsonl")

    assert sorted(line["key"] for line in lines) == TRUTH["live_hashes"]
    assert not any("foreign" in line for line in lines)
    assert read(old / "watched/manifest.json")["scheme"] == "vllm-0.29:seed=0"


def test_watching_changes_no_answer(old):
    answers = read(old / "report.json")["answers"]

    assert [a["output_tokens"] for a in answers] == [r["output_tokens"] for r in read_lines(LOG)]
    assert [a["cached_tokens"] for a in answers] == [r["cached_tokens"] for r in TRUTH["requests"]]


def test_no_shared_or_tainted_block_is_sound(old):
    found = keys_by_status(old / "watched", requests=[LOG])

    assert found.keys() == {"sound", "shared", "tainted"}
    assert found["shared"] == SHARED
    assert found["tainted"] >= TAINTED


def test_the_index_alone_misses_only_the_silent_hit(old):
    silent = TRUTH["requests"][TRUTH["cross_namespace_requests"][-1]]["block_hashes"]

    assert keys_by_status(old / "watched")["sound"] & (SHARED | TAINTED) == set(silent)


def test_every_block_of_the_new_release_is_sound(new):
    found = keys_by_status(new / "watched", requests=[LOG], to_scheme="vllm@0.31:seed=0")

    assert found.keys() == {"sound"}
    scheme = read(new / "watched/manifest.json")["scheme"]
    assert scheme.startswith("vllm-0.31:algo=xxhash_cbor,root=")


def test_pages_are_the_pools_own_bytes(either):
    import torch
    from safetensors.torch import load_file

    pool, pages = load_file(either / "pool.safetensors"), pages_of(either / "watched")

    assert read(either / "watched/manifest.json")["layout"] == "HND"
    assert {line["key"] for line, _ in pages} == pool.keys()
    for line, page in pages:
        assert page.shape == (2, 2, 1, 16, 32)
        assert torch.equal(page.view(torch.int16), pool[line["key"]].view(torch.int16))


def test_the_published_events_give_the_same_snapshot(either):
    assert contents(either / "replayed") == contents(either / "watched")


def test_a_reset_and_a_request_in_flight_are_noticed(either):
    report = read(either / "report.json")

    assert (report["left_out"], report["pages_after_reset"]) == (0, 0)
    assert "requests in flight (1)" in report["in_flight"]
    assert not (either / "busy").exists()
