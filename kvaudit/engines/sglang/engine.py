"""SGLang's row in the catalog."""

from __future__ import annotations

from kvaudit.engines.row import Engine, Installed, Server
from kvaudit.engines.sglang.events import SglangReader
from kvaudit.engines.sglang.keys import GENERATIONS
from kvaudit.engines.sglang.log import SglangLog
from kvaudit.engines.sglang.mooncake_store import SglangMooncakeLayout
from kvaudit.engines.sglang.store import SglangLayout

ENGINE = Engine(
    name="sglang",
    title="SGLang",
    newest_release="1.0.1",
    generations=GENERATIONS,
    one_manager=True,
    unconfirmed=(
        "Without lora_id, the id is derived from lora_name and lora_path. That holds for adapters "
        "given at start-up. An adapter loaded later has a random id, so the log must have its "
        "lora_id.",
        "Blocks from the first media input on get no key, and elastic expert parallelism is not "
        "covered.",
        "The event schemes do not cover 1.0.1's reserved salts, or its tokens from 1,000,000 up.",
    ),
    layouts=(SglangLayout(),),
    remote_layouts=(SglangMooncakeLayout(),),
    evidence_advice=(
        "Start SGLang on an empty store with `--log-requests --log-requests-level 3`, and save its "
        "log in a folder DIR. That log holds prompts, and has tokens only for requests that are "
        "sent as token ids; for others, log the request bodies and add --tokenizer. Then pass "
        "--requests DIR."
    ),
    # Given a bare adapter name, SGLang runs the base model and reports no error.
    server=Server("--enable-cache-report", adapter_prefix="{base}:"),
    event_readers=(SglangReader,),
    log_reader=SglangLog,
    installed=Installed(f"{__package__}.installed"),
)
