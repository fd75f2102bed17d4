"""`check --server` finds the faults that real releases have, and no others."""

import secrets
import subprocess

import pytest

import kvaudit
from tests.engines.real.servers import litellm_proxy, vllm_serve

pytestmark = pytest.mark.engines

SALT_DROPPED = "field-dropped", ("salt",)
NAME_MEETS_SALT = "namespace-collision", ("lora_name", "salt")


def faults(result):
    return {str(each.locations[0]): (each.rule, each.fields) for each in result.findings}


def statuses(result):
    return {each.route: each.status for each in result.routes}


def test_an_adapter_meets_a_salt_in_0_30(models, tmp_path):
    with vllm_serve("0.30.0", models, tmp_path) as url:
        result = kvaudit.check(server=url, routes="completions")
        (finding,) = result.findings
        script = "\n".join(finding.commands)
        again = subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True)
    assert faults(result) == {"/v1/completions": NAME_MEETS_SALT}
    assert '"cached_tokens":16' in again.stdout


@pytest.fixture(scope="module")
def vllm_0_31(models, tmp_path_factory):
    with vllm_serve("0.31.0", models, tmp_path_factory.mktemp("vllm")) as url:
        yield url


def test_only_scoring_drops_the_salt_in_0_31(vllm_0_31):
    result = kvaudit.check(server=vllm_0_31)
    assert faults(result) == {"/generative_scoring": SALT_DROPPED}
    clean = dict.fromkeys(("completions", "chat", "responses", "messages"), "clean")
    assert statuses(result) == clean | {"scoring": "findings"}
    assert result.requests <= 2000


def test_litellm_drops_the_salt_on_responses(vllm_0_31, tmp_path, monkeypatch):
    key = f"sk-{secrets.token_hex(32)}"
    monkeypatch.setenv("OPENAI_API_KEY", key)
    with litellm_proxy(vllm_0_31, key, tmp_path) as url:
        result = kvaudit.check(server=url, routes=("chat", "responses"))
    assert faults(result) == {"/v1/responses": SALT_DROPPED}
    assert statuses(result) == {"chat": "clean", "responses": "findings"}


def test_cohere_drops_the_salt_in_0_35(models, tmp_path):
    with vllm_serve("0.35.0", models, tmp_path, environment={"VLLM_ENABLE_COHERE_API": "1"}) as url:
        result = kvaudit.check(server=url, routes=("cohere", "scoring"))
    assert faults(result) == {"/cohere/v2/chat": SALT_DROPPED}
    assert statuses(result) == {"cohere": "findings", "scoring": "clean"}
