"""LMCache as a server of its own: a hash of tokens alone, with the salt spelled beside it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial
from hashlib import sha256

from kvaudit.core.request import Request
from kvaudit.core.scope import Scope
from kvaudit.engines.lmcache.hashes import (
    DIGEST_GUESSES,
    DIGESTS,
    PYTHON,
    ROOT,
    SEED,
    TITLE,
    Blake3,
    Builtin,
    ChunkHash,
    Digest,
)
from kvaudit.engines.sglang import keys as sglang
from kvaudit.schemes.chains import ChainScheme, text_tokens
from kvaudit.schemes.table import Generation, Option, Setup, string_field, utf8

_SALT = re.compile(r"[^@/\\\0]{1,128}")


class Multiprocess(ChainScheme):
    fields = "lora_name,salt"
    behind: str | None = "vllm"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._hash = _chunk_hash(self.settings)
        self.key_size, self.unstable = self._hash.key_size, self._hash.unstable
        self._connector = self.settings.get("connector", "saltless")
        if self._connector == "sglang":
            self.fields, self.behind = sglang.FIELDS, None

    def chain(self, request: Request, block_size: int, parent: bytes | None) -> bytes:
        self.suffix(request.scope)  # A request whose salt is refused stores nothing.
        return self._hash.chain(parent or self._hash.root, text_tokens(request, TITLE), block_size)

    def suffix(self, scope: Scope) -> str:
        if self._connector == "saltless":
            return ""
        salt = string_field(scope, "salt", TITLE) or ""
        if self._connector == "sglang" and (extra := sglang.composed_key(scope)):
            salt = sha256(utf8(f"{salt}\0{extra}")).hexdigest()
        if utf8(salt) and not _SALT.fullmatch(salt):
            raise ValueError("LMCache takes a salt of up to 128 characters, without @ / \\ or NUL")
        return f"@{salt}" if salt else ""


def _chunk_hash(settings: Mapping[str, str]) -> ChunkHash:
    if settings["algo"] in DIGESTS:
        return Digest(settings, None)
    if settings["algo"] == "builtin":
        return Builtin(settings, None, own_root=(0, (0,)))
    return Blake3(settings)


_ALGO = Option(
    "algo",
    "the server's --hash-algorithm",
    default="blake3",
    choices=("blake3", "builtin", *DIGESTS),
    essential=True,
)
_OPTIONS = (_ALGO, SEED, ROOT, PYTHON)
_connector = partial(
    Option,
    "connector",
    "what the engine's connector sends as the salt: the request's (vllm), a digest that adds "
    "extra key and adapter (sglang), or nothing (saltless)",
    "vllm",
)
_row = partial(Generation, build=Multiprocess, line="multiprocess")

GENERATIONS = (
    _row(
        "lmcache-mp-0.4.2",
        summary="Tokens alone: no salt or adapter.",
        releases="0.3.14 to 0.4.3",
        since="0.3.14",
        options=_OPTIONS,
    ),
    _row(
        "lmcache-mp-0.4.4",
        summary="The name holds the salt beside the hash. Unsalted names do not change.",
        releases="0.4.4 to 0.4.6",
        since="0.4.4",
        options=(*_OPTIONS, _connector(("vllm", "saltless"))),
    ),
    _row(
        "lmcache-mp-0.4.7",
        summary="The keys stay, and names gain an object group. Adapters still share keys.",
        releases="0.4.7 to 0.5.7",
        since="0.4.7",
        options=(
            *_OPTIONS,
            _connector(("vllm", "sglang", "saltless"), since={"sglang": "0.5.6"}),
        ),
    ),
)
GUESSES: tuple[Mapping[str, str], ...] = (
    {},
    {"algo": "builtin"},
    {"algo": "builtin", "seed": "0"},
    *DIGEST_GUESSES,
    {"connector": "sglang"},
    {"connector": "saltless"},
)
