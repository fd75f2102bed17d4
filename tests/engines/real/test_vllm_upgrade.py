"""Real vLLM, upgraded from 0.30 over a store that 0.30 poisoned."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.engines.real.install import REPOSITORY
from tests.engines.real.launch import serve_with_vllm
from tests.migration.folders import contents

pytestmark = pytest.mark.engines

CAPTURE = REPOSITORY / "fixtures/captures/vllm-0.30-store"
LOG = CAPTURE / "requests.jsonl"
REQUESTS = [json.loads(line) for line in LOG.read_text().splitlines()]
TRUTH = json.loads((CAPTURE / "truth.json").read_text())


def serve(release, models, store):
    return serve_with_vllm(release, REQUESTS, cwd=models, model="demo/tiny-llama", store=store)


def column(records, field):
    return [record[field] for record in records]


@pytest.fixture(scope="module", params=["0.31.0", "0.35.0", "0.36.0"])
def release(request):
    return request.param


@pytest.fixture(scope="module")
def cold_store(release, tmp_path_factory):
    return tmp_path_factory.mktemp(f"cold-{release}")


@pytest.fixture(scope="module")
def cold(release, models, cold_store):
    return serve(release, models, cold_store)


def test_a_migrated_store_is_warm_and_right(release, cold, cold_store, models, tmp_path):
    source, out = shutil.copytree(CAPTURE / "store", tmp_path / "store"), tmp_path / "migrated"
    options = ["--requests", LOG, "--to", f"vllm@{release}", "--trust-log", "--out", out]
    if release != "0.31.0":  # The store's folder has another name from 0.34.
        options += ["--like", *cold_store.glob("*/config.json")]
    subprocess.run([sys.executable, "-m", "kvaudit", "migrate", source, *options], check=True)

    warm = serve(release, models, out)

    assert sum(column(cold, "cached_tokens")) == 96
    assert sum(column(warm, "cached_tokens")) == 368
    assert column(warm, "output_tokens") == column(cold, "output_tokens")
    # The two stores share files by hard link, so this holds only if vLLM rewrites none in place.
    assert contents(source) == contents(CAPTURE / "store")


def test_the_old_release_answered_four_requests_wrongly(cold):
    wrong = [
        number
        for number, (logged, right) in enumerate(zip(REQUESTS, cold, strict=True))
        if logged["output_tokens"] != right["output_tokens"]
    ]
    assert (len(wrong), len(REQUESTS)) == (4, 15)
    assert wrong == TRUTH["cross_namespace_requests"]


def test_the_old_release_repeats_the_capture(models, tmp_path):
    """Shows that the model and the stand-ins here are those that the capture was made with."""
    answers = serve("0.30.0", models, tmp_path)

    assert column(answers, "output_tokens") == column(REQUESTS, "output_tokens")
    assert column(answers, "cached_tokens") == column(TRUTH["requests"], "cached_tokens")
    assert contents(tmp_path).keys() == contents(CAPTURE / "store").keys()
