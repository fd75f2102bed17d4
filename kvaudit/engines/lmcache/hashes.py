"""The chunk hashes, roots and options that LMCache's two key systems have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from struct import Struct

from blake3 import blake3

from kvaudit.core.request import Tokens
from kvaudit.engines.vllm.keys import DEFAULT_SEED as VLLM_DEFAULT_SEED
from kvaudit.schemes import cpython
from kvaudit.schemes.chains import ALGORITHMS, sha256_chain, split, uint32_blocks, whole_blocks
from kvaudit.schemes.table import PROCESS_ROOT, Option

TITLE = "LMCache"
DIGESTS = ("sha256_cbor", "sha256")
"""The algorithms that LMCache borrows from vLLM."""

Extra = tuple[()] | None
"""What follows the tokens in a chunk's tuple."""

_INT64 = Struct(">q")
_NONE_BY_ADDRESS = int.from_bytes(PROCESS_ROOT[:7], "big")

SEED = Option(
    "seed",
    f"the PYTHONHASHSEED of the vLLM beside LMCache, or {VLLM_DEFAULT_SEED} where vLLM 0.29 or "
    "later runs without one",
    pattern=rf"[0-9]{{1,10}}|random|{VLLM_DEFAULT_SEED}",
)
ROOT = Option(
    "root",
    "the root hash, as 16 or 64 hex digits",
    pattern=r"[0-9a-f]{16}|[0-9a-f]{64}",
    per_process=True,
    replaces="seed",
)
PYTHON = Option(
    "python",
    "the engine's Python, such as 3.11; algo=builtin differs before 3.12",
    default="3.12",
    pattern=r"3\.([89]|[1-9][0-9])",
)

DIGEST_GUESSES: tuple[Mapping[str, str], ...] = tuple(
    {"algo": algo, "seed": seed} for algo in DIGESTS for seed in ("0", VLLM_DEFAULT_SEED)
)


class ChunkHash(ABC):
    """A hash chain over chunks, with its root."""

    key_size = 32
    root: bytes
    unstable: str | None = None

    @abstractmethod
    def chain(self, key: bytes, tokens: Tokens, chunk_size: int) -> bytes:
        """The keys of the whole chunks that follow `key`, end to end."""


class HexSha256(ChunkHash):
    root = b""

    def chain(self, key: bytes, tokens: Tokens, chunk_size: int) -> bytes:
        return sha256_chain(key, uint32_blocks(tokens, chunk_size, TITLE), chunk_size, in_hex=True)


class Blake3(ChunkHash):
    """Its root does not depend on a seed."""

    def __init__(self, settings: Mapping[str, str]) -> None:
        self.root = _given_root(settings) or blake3(bytes(12)).digest()

    def chain(self, key: bytes, tokens: Tokens, chunk_size: int) -> bytes:
        runs = split(uint32_blocks(tokens, chunk_size, TITLE, ">").tobytes(), 4 * chunk_size)
        return b"".join([key := blake3(key + run).digest() for run in runs])


class Digest(ChunkHash):
    """One of vLLM's algorithms. If `cut`, each digest becomes the integer of its first 8 bytes."""

    def __init__(self, settings: Mapping[str, str], extra: Extra, *, cut: bool = False) -> None:
        whole = ALGORITHMS[settings["algo"]]
        self._algorithm = replace(whole, key_size=8, integer=True) if cut else whole
        self._extra, self.key_size = extra, self._algorithm.key_size
        root = _given_root(settings)
        if "seed" in settings:
            root = whole.hash(settings["seed"])
        elif not root:
            self.unstable = (
                "without PYTHONHASHSEED, vLLM up to 0.28 draws a random root in every process; add "
                "seed=VALUE if the engine ran with that variable set, or "
                f"seed={VLLM_DEFAULT_SEED} if it ran on a later vLLM without it"
            )
        self.root = (root or PROCESS_ROOT)[: self.key_size]

    def chain(self, key: bytes, tokens: Tokens, chunk_size: int) -> bytes:
        return self._algorithm.chain(key, tokens, chunk_size, self._extra, {})


class Builtin(ChunkHash):
    """CPython's hash of `(parent, tokens, *extras)`.

    Where there is no vLLM to take a root from, it is the hash of `own_root`.
    """

    key_size = 8

    def __init__(
        self, settings: Mapping[str, str], *extras: Extra, own_root: tuple[object, ...] = ()
    ) -> None:
        python = tuple(map(int, settings.get("python", "3.12").split(".")))
        none = cpython.NONE if python >= (3, 12) else _NONE_BY_ADDRESS
        self._extras = tuple(none if extra is None else extra for extra in extras)
        seed = settings.get("seed")
        if seed is None:
            root = cpython.tuple_hash((*own_root, *self._extras)) if own_root else 0
            self.root = _given_root(settings) or _INT64.pack(root)
        elif seed.isdigit():
            self.root = _INT64.pack(cpython.string_hash(seed, int(seed), python))
        else:
            self.root = PROCESS_ROOT[:8]
            self.unstable = (
                "unless PYTHONHASHSEED is a number, algo=builtin has a different root hash in "
                "every process; give root=HEX in place of seed if you know the root"
            )
        if None in extras and none != cpython.NONE:
            self.unstable = (
                "before Python 3.12 the hash of None differs between processes, and algo=builtin "
                "hashes None in every chunk, so kvaudit cannot compute these keys"
            )

    def chain(self, key: bytes, tokens: Tokens, chunk_size: int) -> bytes:
        value = int.from_bytes(key, "big", signed=len(key) == self.key_size)
        hasher, pack, extras = cpython.tuple_hash, _INT64.pack, self._extras
        chunks = whole_blocks(tokens, chunk_size).tolist()
        return b"".join([pack(value := hasher((value, tuple(each), *extras))) for each in chunks])


def _given_root(settings: Mapping[str, str]) -> bytes:
    return bytes.fromhex(settings.get("root", ""))
