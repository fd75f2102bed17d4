"""The tap inside real vLLM."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import Distribution
from itertools import product

import httpx
import pytest
from packaging.requirements import Requirement

import kvaudit
from tests.captures import read_lines, store_and_log, truth
from tests.engines.real.install import RELEASES, release_folder
from tests.engines.real.launch import require, serve_with_vllm
from tests.engines.real.servers import (
    offer_plugin,
    project,
    server_processes,
    store_flags,
    vllm_serve,
)

pytestmark = pytest.mark.engines

MODEL = "demo/tiny-llama"
STORE, _, LOG = store_and_log("vllm-0.30-store")
ROWS, TRUTH = read_lines(LOG), truth("vllm-0.30-store")
SMALL_POOL = "--num-gpu-blocks-override", "40"
"""Too small for two long requests at once, so that the engine preempts one."""


@pytest.fixture(autouse=True)
def plugin(models, monkeypatch):
    offer_plugin(models)
    for name in ("KVAUDIT_TAP_KEY", "KVAUDIT_TAP_TOKENS", "PYTHONHASHSEED"):
        monkeypatch.delenv(name, raising=False)


def body(row):
    given = {"model": row.get("lora_name") or MODEL, "prompt": row["tokens"]}
    given |= {"cache_salt": row["salt"]} if row.get("salt") else {}
    return given | {"max_tokens": row["max_tokens"], "ignore_eos": True, "return_token_ids": True}


def complete(client, row):
    answer = client.post("/v1/completions", json=body(row)).raise_for_status().json()
    cached = (answer["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return {"id": answer["id"], "cached": cached, "output": answer["choices"][0]["token_ids"]}


def serve_rows(client):
    """`support` is loaded at run time."""
    adapter = {"lora_name": "support", "lora_path": "adapters/support"}
    client.post("/v1/load_lora_adapter", json=adapter).raise_for_status()
    return [complete(client, row) for row in ROWS]


def long_row(first):
    return {"tokens": list(range(first, first + 300)), "salt": "a-busy-tenant", "max_tokens": 40}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_killed_engine_is_upgraded_from_its_ledger_alone(models, tmp_path):
    tap, store, out = (tmp_path / name for name in ("tap", "store", "migrated"))
    environment = {"KVAUDIT_TAP": str(tap), "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}

    def records():
        return [line for file in tap.glob("*.jsonl") for line in read_lines(file) if "keys" in line]

    flags = *store_flags(store), *SMALL_POOL
    with (
        vllm_serve("0.30.0", models, tmp_path, *flags, environment=environment) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=300) as client,
    ):
        served = serve_rows(client)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda first: complete(client, long_row(first)), (1000, 2000)))
        endless = {"tokens": list(range(3000, 3020)), "max_tokens": 490}
        streamed = {
            "method": "POST",
            "url": "/v1/completions",
            "json": body(endless) | {"stream": True},
        }
        with client.stream(**streamed) as aborted:
            next(aborted.iter_lines())
        wait_until(lambda: len(records()) == len(ROWS) + 3)
        with client.stream(**streamed) as in_flight:
            lines = in_flight.iter_lines()
            next(lines)
            for process in server_processes(url):
                process.kill()

    by_number = {record["n"]: record for record in records()}
    assert [by_number[n + 1]["cached_tokens"] for n in range(len(ROWS))] == [
        answer["cached"] for answer in served
    ]
    assert sum("cached_tokens" not in record for record in records()) == 1  # the preempted one

    scan = kvaudit.scan(store, requests=tap)
    assert any(note.startswith("Unfinished requests: 1 ") for note in scan.notes)
    assert (scan.from_scheme, scan.entries["shared"], scan.doubts) == ("vllm-0.29", 4, ())
    (ledger,) = tap.glob("*.jsonl")
    lines = read_lines(ledger)
    readers = [lines[at.line - 1] for each in scan.exposures for at in each.locations]
    assert {each.basis for each in scan.exposures} == {"observed"}
    assert sorted(record["n"] - 1 for record in readers) == TRUTH["cross_namespace_requests"]
    assert all(each["request_id"].startswith(served[each["n"] - 1]["id"]) for each in readers)
    assert sum(each.tokens for each in scan.exposures) == sum(
        served[number]["cached"] for number in TRUTH["cross_namespace_requests"]
    )

    for file in (*tap.iterdir(), tmp_path / "vllm.log"):
        text = file.read_text()
        numbers = " ".join(re.findall(r"\d+", text))
        assert "tenant-red" not in text
        assert "a-busy-tenant" not in text
        assert not any(" ".join(map(str, row["tokens"][:4])) in numbers for row in ROWS)

    kvaudit.migrate(store, requests=tap, to_scheme="vllm@0.31", trust_log=True, out=out)
    cold = serve_with_vllm("0.31.0", ROWS, cwd=models, model=MODEL)
    with (
        vllm_serve("0.31.0", models, tmp_path, *store_flags(out), environment=environment) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=300) as client,
    ):
        warm = serve_rows(client)
        wait_until(lambda: len(records()) == 2 * len(ROWS) + 3)
    assert [answer["output"] for answer in warm] == [answer["output_tokens"] for answer in cold]
    assert [answer["output"] for answer in warm] != [answer["output"] for answer in served]
    assert sum(answer["cached_tokens"] for answer in cold) == 96
    assert sum(answer["cached"] for answer in warm) == 368
    assert not any(record.get("unconfirmed") for record in records())


@pytest.mark.parametrize(
    ("release", "algo", "scheme"),
    [
        ("0.30.0", "xxhash", "vllm-0.29:algo=xxhash"),
        ("0.35.0", "sha256_cbor", "vllm-0.31:algo=sha256_cbor"),
        ("0.36.0", "sha256", "vllm-0.31"),
    ],
)
def test_the_ledger_explains_the_store(models, tmp_path, release, algo, scheme):
    """Without a seed, xxhash has a random root."""
    tap, store = tmp_path / "tap", tmp_path / "store"
    options = {"model": MODEL, "store": store, "prefix_caching_hash_algo": algo}
    serve_with_vllm(release, ROWS, cwd=models, environment={"KVAUDIT_TAP": str(tap)}, **options)
    scan = kvaudit.scan(store, requests=tap)
    assert (scan.from_scheme, scan.requests, scan.doubts) == (scheme, len(ROWS), ())
    assert (scan.entries["unknown"], scan.entries["shared"]) == (0, 4 * (release == "0.30.0"))
    assert scan.can_migrate == (algo != "xxhash")
    assert "unconfirmed" not in json.dumps(read_lines(*tap.glob("*.jsonl")))


@pytest.mark.parametrize("release", RELEASES["vllm"])
def test_kvaudit_can_be_installed_beside_it(release):
    require("vllm", release)
    (metadata,) = release_folder("vllm", release).glob("vllm-*.dist-info")
    theirs = list(map(Requirement, Distribution.at(metadata).requires))
    shared = [
        (ours, other)
        for ours, other in product(map(Requirement, project()["dependencies"]), theirs)
        if ours.name == other.name.lower().replace("_", "-")
    ]
    assert len(shared) > 4
    for ours, other in shared:
        both = ours.specifier & other.specifier
        named = [bound.version.removesuffix(".*") for bound in both]
        assert any(both.filter([*named, *(f"{each}.1" for each in named)])), (ours, other)
