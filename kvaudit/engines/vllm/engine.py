"""vLLM's row in the catalog."""

from __future__ import annotations

from kvaudit.engines.row import Engine, Installed, Server
from kvaudit.engines.vllm.chat import rules_since
from kvaudit.engines.vllm.events import VllmReader
from kvaudit.engines.vllm.example_store import VllmConnectorLayout
from kvaudit.engines.vllm.keys import GENERATIONS
from kvaudit.engines.vllm.log import VllmLog
from kvaudit.engines.vllm.store import VllmLayout

_TIER = VllmLayout()
"""The object tier has the names of the filesystem tier."""

ENGINE = Engine(
    name="vllm",
    title="vLLM",
    newest_release="0.36.0",
    generations=GENERATIONS,
    unconfirmed=(
        "Release 0.15 was not examined; those on both sides of it agree.",
        "Prompt embeddings, and hashes that a front end supplies (0.34 on), are not covered.",
    ),
    layouts=(_TIER, VllmConnectorLayout()),
    remote_layouts=(_TIER,),
    evidence_advice=(
        "Install kvaudit beside vLLM, and start it on an empty store with "
        "`KVAUDIT_TAP=DIR vllm serve ...`. The tap writes each request's keys to DIR, and no "
        "prompts or salts. Then pass --requests DIR."
    ),
    server=Server("--enable-prompt-tokens-details"),
    chat_rules=rules_since,
    event_readers=(VllmReader,),
    log_reader=VllmLog,
    installed=Installed(f"{__package__}.installed", environment={"VLLM_NO_USAGE_STATS": "1"}),
)
