"""LMCache's rows in the catalog: inside the engine's process, and as a server of its own."""

from __future__ import annotations

from kvaudit.engines.lmcache import keys, mp_keys
from kvaudit.engines.lmcache.gds_store import GdsLayout
from kvaudit.engines.lmcache.mp_remote_store import RemoteL2Layout
from kvaudit.engines.lmcache.mp_store import L2Layout
from kvaudit.engines.lmcache.remote_store import RemoteLayout
from kvaudit.engines.lmcache.store import InProcessLayout
from kvaudit.engines.row import Engine, InFront, Installed, LostSalts
from kvaudit.schemes.table import Caveat

_VLLM = InFront("vllm", options="algo=sha256,seed=0", example="0.30")
_NO_REPORTS = {"LMCACHE_TRACK_USAGE": "false", "VLLM_NO_USAGE_STATS": "1"}
_EVIDENCE_ADVICE = (
    "Start LMCache on an empty store, and log each request's tokens, salt, adapter and tags in a "
    "folder DIR. If you use no tags, vLLM can do that: install kvaudit beside it, and set "
    "`KVAUDIT_TAP=DIR` and `KVAUDIT_TAP_TOKENS=1`. DIR then holds prompts and salts. Then pass "
    "--requests DIR."
)

ENGINE = Engine(
    name="lmcache",
    title="LMCache, in-process",
    newest_release="0.5.7",
    generations=keys.GENERATIONS,
    caveats=(Caveat("0.4.0", "0.4.1", "this release was not examined"),),
    guesses=keys.GUESSES,
    unconfirmed=(
        "Releases 0.3.8 and 0.4.0 were not examined.",
        "Without a seed, kvaudit assumes that algo=builtin runs with no vLLM installed. With vLLM "
        "and no PYTHONHASHSEED, its root hash is random: write seed=random.",
        "Blocks from the first media input on get no key. vLLM's xxhash algorithms, and the "
        "integer ones of vLLM up to 0.10.1, are not covered.",
    ),
    layouts=(InProcessLayout(), GdsLayout()),
    remote_layouts=(RemoteLayout(),),
    installed=Installed(f"{__package__}.installed", environment=_NO_REPORTS),
    in_front=_VLLM,
    evidence_advice=_EVIDENCE_ADVICE,
)

MP_ENGINE = Engine(
    name="lmcache-mp",
    title="LMCache, multiprocess",
    newest_release="0.5.7",
    generations=mp_keys.GENERATIONS,
    guesses=mp_keys.GUESSES,
    unconfirmed=(
        "Up to 0.4.5 the root hash of blake3 is random if the server can import a vLLM older than "
        "0.29 and PYTHONHASHSEED is unset. If you know the hash, pass root=HEX.",
        "Blocks from the first media input on get no key.",
    ),
    layouts=(L2Layout(),),
    remote_layouts=(RemoteL2Layout(),),
    installed=Installed(f"{__package__}.mp_installed", environment=_NO_REPORTS),
    in_front=_VLLM,
    evidence_advice=_EVIDENCE_ADVICE,
    lost_salts=LostSalts(
        "connector",
        "No file name in this store has a salt, which is what LMCache's TensorRT-LLM connector "
        "causes. If your connector does send salts, and these tenants' files were only evicted, "
        "add connector=vllm to --from.",
    ),
)
