"""vLLM's row in the catalog."""

from __future__ import annotations

from kvaudit.engines.row import Engine, Installed
from kvaudit.engines.vllm.events import VllmReader
from kvaudit.engines.vllm.example_store import VllmConnectorLayout
from kvaudit.engines.vllm.keys import GENERATIONS
from kvaudit.engines.vllm.store import VllmLayout

ENGINE = Engine(
    name="vllm",
    title="vLLM",
    newest_release="0.36.0",
    generations=GENERATIONS,
    unconfirmed=(
        "Release 0.15 was not examined; those on both sides of it agree.",
        "Prompt embeddings, and hashes that a front end supplies (0.34 on), are not covered.",
    ),
    layouts=(VllmLayout(), VllmConnectorLayout()),
    event_readers=(VllmReader,),
    installed=Installed(f"{__package__}.installed", environment={"VLLM_NO_USAGE_STATS": "1"}),
    chat_rules={
        "drops_billing_line": (0, 32),
        "renders_for_echo": (0, 32),
        "follows_namespaces": (0, 33),
        "renders_for_prompt_text": (0, 35),
        "refusal_is_content": (0, 35),
        "truncation_keeps_added": (0, 36),
        "ignores_forwarded_ids": (0, 36),
    },
)
