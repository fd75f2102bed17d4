"""TensorRT-LLM's row in the catalog."""

from __future__ import annotations

from kvaudit.engines.row import Engine, Installed
from kvaudit.engines.trtllm.events import TrtllmJsonReader, TrtllmZmqReader
from kvaudit.engines.trtllm.hashes import SALT_IDS
from kvaudit.engines.trtllm.keys import GENERATIONS
from kvaudit.engines.trtllm.store import MooncakeLayout, TrtllmConnectorLayout
from kvaudit.schemes.table import Caveat

_MOONCAKE = MooncakeLayout()

ENGINE = Engine(
    name="trtllm",
    title="TensorRT-LLM",
    newest_release="1.3.0rc25",
    generations=GENERATIONS,
    caveats=(
        Caveat("1.0", "1.3.0", "releases before the 1.3.0 release candidates were not examined"),
        Caveat(
            "1.3.0rc15",
            "1.3.0rc25",
            "these release candidates differ in how a string salt becomes an id, so check the "
            "salt_id option",
        ),
        Caveat(
            "1.3.0rc26",
            None,
            "some of these builds hash the salt as a string, as the -strsalt schemes do",
        ),
    ),
    unconfirmed=(
        "Releases are inferred from the dates of upstream's merges; 1.2 was not examined.",
        "String salts became ids with blake3 until June 2026, and V2 uses sha256 since July. Which "
        "release candidate brought each change is not known.",
    ),
    layouts=(TrtllmConnectorLayout(), _MOONCAKE),
    remote_layouts=(_MOONCAKE,),
    event_readers=(TrtllmJsonReader, TrtllmZmqReader),
    installed=Installed(f"{__package__}.installed", options=("part",)),
    salt_ids=tuple(SALT_IDS.values()),
    tried_last=True,
)
