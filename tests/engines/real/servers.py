"""Starts a real `vllm serve`, or a LiteLLM proxy, on 127.0.0.1."""

import json
import os
import shlex
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from tests.engines.real.install import ENGINES, LITELLM, REPOSITORY
from tests.engines.real.launch import PRIVATE, TIMEOUT_SECONDS, python_with
from tests.evidence.requests.bodies import write_tokenizer

VLLM_FLAGS = shlex.split(
    """--dtype bfloat16 --enforce-eager --compilation-config '{"custom_ops": ["none"]}'
    --distributed-executor-backend uni --no-async-scheduling --gpu-memory-utilization 0.1
    --max-model-len 512 --max-num-batched-tokens 512 --max-num-seqs 4 --block-size 16
    --kv-cache-memory-bytes 67108864 --enable-prefix-caching --enable-prompt-tokens-details
    --enable-lora --max-lora-rank 8 --max-loras 4 --lora-modules acme=adapters/acme sql=adapters/sql
    --override-generation-config '{"temperature": 0}'"""
)


@contextmanager
def vllm_serve(release, models, scratch, *flags, environment=None):
    """Serves `tiny_llama` from `models`, with the adapters `acme` and `sql`. Gives the URL."""
    from tests.engines.tiny_llama import MODEL

    tokenizer = write_tokenizer(scratch / "tokenizer")
    command = [python_with(scratch, f"vllm-{release}"), "-m", "tests.engines.real.vllm_serve"]
    command += [MODEL, "--tokenizer", tokenizer, *VLLM_FLAGS, *flags]
    own = {"VLLM_CACHE_ROOT": str(ENGINES / "cache" / f"vllm-{release}"), **(environment or {})}
    with _listening(command, models, scratch / "vllm.log", own) as url:
        yield url


def store_flags(store):
    """The flags with which `vllm serve` keeps its pages in the folder `store`."""
    tier = {"type": "fs", "root_dir": str(store), "n_read_threads": 2, "n_write_threads": 2}
    extra = {"spec_name": "TieringOffloadingSpec", "block_size": 16, "cpu_bytes_to_use": 2 << 20}
    config = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both"}
    config["kv_connector_extra_config"] = extra | {"secondary_tiers": [tier]}
    return "--kv-transfer-config", json.dumps(config)


def server_processes(url):
    """The processes of a server that this process has started."""
    port = url.rpartition(":")[2]
    (server,) = (each for each in psutil.Process().children() if each.cmdline()[-1:] == [port])
    return [*server.children(recursive=True), server]


def project():
    return pytest.importorskip("tomllib").loads((REPOSITORY / "pyproject.toml").read_text())[
        "project"
    ]


def offer_plugin(folder):
    """Gives an engine that starts in `folder` kvaudit's entry points, as an installation would."""
    metadata = folder / "kvaudit-0.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: kvaudit\nVersion: 0\n")
    with (metadata / "entry_points.txt").open("w") as file:
        for group, points in project()["entry-points"].items():
            print(f"[{group}]", *map(" = ".join, points.items()), sep="\n", file=file)


@contextmanager
def litellm_proxy(backend, key, scratch):
    """Offers the base model of the vLLM at `backend` as `tiny`. Never send it a /cohere/ path."""
    from tests.engines.tiny_llama import MODEL

    if not LITELLM.exists():
        pytest.skip("LiteLLM is not under .engines/: run `make test-engines`")
    route = {"model": f"hosted_vllm/{MODEL}", "api_base": f"{backend}/v1", "api_key": "unused"}
    config = {"model_list": [{"model_name": "tiny", "litellm_params": route}]}
    (scratch / "litellm.yaml").write_text(json.dumps(config))
    command = [LITELLM, "--config", "litellm.yaml", "--telemetry", "False"]
    offline = {
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    }
    with _listening(
        command, scratch, scratch / "litellm.log", offline | {"LITELLM_MASTER_KEY": key}
    ) as url:
        yield url


@contextmanager
def _listening(command, cwd, log, environment):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    with log.open("w") as output:
        server = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            cwd=cwd,
            env=os.environ | environment | PRIVATE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + TIMEOUT_SECONDS
        while not _answers(url):
            if server.poll() is not None or time.monotonic() > deadline:
                pytest.fail(f"the server did not start:\n{log.read_text()[-6000:]}", False)
            time.sleep(0.5)
        yield url
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _answers(url):
    try:
        httpx.get(f"{url}/v1/models", trust_env=False)
    except httpx.TransportError:
        return False
    return True
