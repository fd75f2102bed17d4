"""LMCache inside the engine's process: a hash of tokens alone, with the tags spelled beside it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from kvaudit.core.request import Request
from kvaudit.core.scope import Scope
from kvaudit.engines.lmcache.hashes import (
    DIGEST_GUESSES,
    DIGESTS,
    PYTHON,
    ROOT,
    SEED,
    TITLE,
    Builtin,
    ChunkHash,
    Digest,
    Extra,
    HexSha256,
)
from kvaudit.schemes.chains import ChainScheme, text_tokens
from kvaudit.schemes.table import Generation, Option, Settings, Setup


class InProcess(ChainScheme):
    fields = "lora_name,salt,tags"
    behind = "vllm"

    def __init__(self, chunk_hash: Callable[[Settings], ChunkHash], setup: Setup) -> None:
        super().__init__(setup)
        self._hash = chunk_hash(self.settings)
        self.key_size, self.unstable = self._hash.key_size, self._hash.unstable
        self.short_blocks = self.settings["unfull"] == "true"

    def chain(self, request: Request, block_size: int, parent: bytes | None) -> bytes:
        tokens, root = text_tokens(request, TITLE), parent or self._hash.root
        keys = self._hash.chain(root, tokens, block_size)
        rest = tokens[len(tokens) // block_size * block_size :]
        if self.short_blocks and len(rest) and not request.media:
            keys += self._hash.chain(keys[-self.key_size :] or root, rest, len(rest))
        return keys


class Tagged(InProcess):
    respell: Callable[[str], str] = str
    """How a store's file names change a suffix."""

    def suffix(self, scope: Scope) -> str:
        """The tags in the request's order. LMCache escapes nothing."""
        return self.respell("".join(f"@{name}%{value}" for name, value in scope.tags))


def _hex_sha256(settings: Settings) -> ChunkHash:
    return HexSha256()


def _tuple_hash(settings: Settings, extra: Extra, cut: bool = False) -> ChunkHash:
    if settings["algo"] in DIGESTS:
        return Digest(settings, extra, cut=cut)
    return Builtin(settings, extra)


_algo = partial(Option, "algo", "the engine's pre_caching_hash_algorithm", essential=True)
_UNFULL = Option(
    "unfull",
    "the engine's save_unfull_chunk, which was on by default up to 0.3.10",
    default="false",
    choices=("false", "true"),
)
_row = partial(
    Generation,
    line="in-process",
    options=(_algo("builtin", ("builtin", *DIGESTS)), SEED, ROOT, PYTHON, _UNFULL),
)
_GUESSES = ({}, {"seed": "0"}, {"seed": "0", "python": "3.10"}, *DIGEST_GUESSES)
GUESSES = tuple({**guess, "unfull": unfull} for unfull in _UNFULL.choices for guess in _GUESSES)

GENERATIONS = (
    _row(
        "lmcache-0.3.1",
        partial(InProcess, _hex_sha256),
        "SHA-256 of the parent in hex, and the tokens.",
        "0.3.1, 0.3.2",
        since="0.3.1",
        options=(_UNFULL,),
    ),
    _row(
        "lmcache-0.3.3",
        partial(InProcess, Builtin),
        "Python's hash of parent and tokens.",
        "0.3.3",
        since="0.3.3",
        options=(_algo("builtin", ("builtin",)), ROOT, _UNFULL),
    ),
    _row(
        "lmcache-0.3.4",
        partial(Tagged, partial(_tuple_hash, extra=None)),
        "The name holds the tags beside the hash. Every key changes.",
        "0.3.4 to 0.3.15",
        since="0.3.4",
    ),
    _row(
        "lmcache-0.4.1",
        partial(Tagged, partial(_tuple_hash, extra=())),
        "An empty tuple takes the place of None. Every key changes.",
        "0.4.1 to 0.4.5",
        since="0.4.1",
    ),
    _row(
        "lmcache-0.4.6",
        partial(Tagged, partial(_tuple_hash, extra=(), cut=True)),
        "Digests are cut to 64 bits. As in every generation, adapter and salt are left out.",
        "0.4.6 to 0.5.7",
        since="0.4.6",
    ),
)
