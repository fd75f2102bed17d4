"""TensorRT-LLM's tree keys, its 64-bit event hashes, and its connectors' keys."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from hashlib import blake2b, sha256

from kvaudit.core.request import Request, Tokens
from kvaudit.core.scope import Scope
from kvaudit.engines.trtllm import hashes as roots
from kvaudit.engines.trtllm.hashes import SALT_IDS, v1_chain
from kvaudit.schemes.chains import ChainScheme, sha256_chain, split, whole_blocks
from kvaudit.schemes.cpython import tuple_hash
from kvaudit.schemes.table import BuiltIn, Generation, Option, Setup

Seed = Callable[[Scope, str], bytes]

_STRING_SALT_FIELDS = "lora_id:int,salt"


class TrtllmScheme(BuiltIn):
    fields = "lora_id:int,salt:int"
    key_size = 8
    short_blocks = True

    @property
    def _salt_rule(self) -> str:
        return self.settings.get("salt_id", "sha256")


class Tree(TrtllmScheme, ChainScheme):
    """The V2 manager: `SHA-256(parent + tokens)`, from a root for each scope."""

    key_size = 32

    def __init__(self, seed: Seed, token_size: int, setup: Setup) -> None:
        super().__init__(setup)
        self._seed, self._token_size = seed, token_size

    def reuse_root(self, scope: Scope) -> bytes:
        return sha256(self._seed(scope, self._salt_rule)).digest()

    def chain(self, request: Request, block_size: int, parent: bytes | None) -> bytes:
        if parent is None:
            _refuse_bare_media(request)
        size = self._token_size
        tokens = _int32(request.tokens) if size == 4 else request.tokens
        tokens, key = (
            tokens.astype(f"<u{size}", copy=False),
            parent or self.reuse_root(request.scope),
        )
        if not request.digests:
            return sha256_chain(key, tokens, block_size)
        runs = split(tokens.tobytes(), block_size * size)
        # Last first: a digest is wider than its slot, and would move those after it.
        for position, digest in sorted(request.digests.items(), reverse=True):
            index, slot = divmod(position, block_size)
            runs[index] = runs[index][: slot * size] + digest + runs[index][(slot + 1) * size :]
        return b"".join([key := sha256(key + run).digest() for run in runs])


class StringSaltTree(Tree):
    fields = _STRING_SALT_FIELDS


class V1(TrtllmScheme):
    """The V1 manager's 64-bit hash. It takes media as `mm`, beside the tokens."""

    def keys(self, request: Request, block_size: int, parent: bytes | None = None) -> list[bytes]:
        _refuse_digests(request)
        ids = roots.lora_id(request.scope), roots.salt_id(request.scope, self._salt_rule)
        start = int.from_bytes(parent or b"", "big")
        return v1_chain(_int32(request.tokens), block_size, *ids, request.media, start)


class V1StringSalt(V1):
    fields = _STRING_SALT_FIELDS

    @property
    def _salt_rule(self) -> str:
        return "libstdcxx"


class ShortTreeKeys(TrtllmScheme):
    """The first 8 bytes of each V2 key."""

    resumable = False

    def __init__(self, setup: Setup, seed: Seed = roots.scope_seed) -> None:
        super().__init__(setup)
        self._tree = Tree(seed, 4, setup)

    def keys(self, request: Request, block_size: int, parent: bytes | None = None) -> list[bytes]:
        self.refuse_parent(parent)
        return [key[:8] for key in self._tree.keys(request, block_size)]


class ShortStringSaltKeys(ShortTreeKeys):
    fields = _STRING_SALT_FIELDS


class V1OfTree(ShortTreeKeys):
    """V2 announcing V1 hashes, up to the first block that holds a digest token."""

    def keys(self, request: Request, block_size: int, parent: bytes | None = None) -> list[bytes]:
        keys = super().keys(request, block_size, parent)
        count = min(request.digests) // block_size if request.digests else len(keys)
        text = request.tokens[: count * block_size]
        return v1_chain(text, block_size, *self._ids(request.scope)) + keys[count:]

    def _ids(self, scope: Scope) -> tuple[int | None, int | None]:
        return roots.lora_id(scope), roots.salt_id(scope, self._salt_rule)


class Collapsed(V1OfTree):
    def _ids(self, scope: Scope) -> tuple[None, None]:
        return None, None


class Connector(TrtllmScheme):
    """CPython's hash of each full block's own tokens."""

    chained = False
    short_blocks = False

    def keys(self, request: Request, block_size: int, parent: bytes | None = None) -> list[bytes]:
        _refuse_digests(request)
        blocks = whole_blocks(request.tokens, block_size).tolist()
        return [abs(tuple_hash(tuple(block))).to_bytes(8, "big") for block in blocks]


class Mooncake(TrtllmScheme):
    """The Mooncake store connector's own chain over whole blocks. The adapter is not in it."""

    fields = _STRING_SALT_FIELDS
    key_size = 16
    short_blocks = False

    def __init__(self, seed: Callable[[Request], bytes], setup: Setup) -> None:
        super().__init__(setup)
        self._seed = seed

    def keys(self, request: Request, block_size: int, parent: bytes | None = None) -> list[bytes]:
        if request.digests:
            raise ValueError("TensorRT-LLM's Mooncake connector takes media as mm, not as digests")
        blocks = whole_blocks(request.tokens, block_size)
        if blocks.itemsize > 4 and blocks.max(initial=0) >= 2**63:
            raise ValueError("TensorRT-LLM's Mooncake connector takes only tokens below 2^63")
        key = parent or self._hash(self._seed(request))
        return [key := self._hash(key + block.tobytes()) for block in blocks.astype("<i8")]

    def _hash(self, data: bytes) -> bytes:
        return blake2b(data, digest_size=self.key_size).digest()


def _early_mooncake_seed(request: Request) -> bytes:
    return b"salt" + (roots.salt_bytes(request.scope) or b"")


def _mooncake_seed(request: Request) -> bytes:
    salt = roots.salt_bytes(request.scope)
    try:
        media = [bytes.fromhex(item.id) for item in sorted(request.media, key=lambda m: m.offset)]
    except ValueError:
        raise ValueError("TensorRT-LLM takes only hex digits as a media id") from None
    parts = [b"\0" if salt is None else b"\1" + salt, *media]
    return b"".join(len(part).to_bytes(4, "little") + part for part in parts)


def _int32(tokens: Tokens) -> Tokens:
    if len(tokens) and tokens.max() >= 2**31:
        raise ValueError("this generation of TensorRT-LLM takes only tokens below 2^31")
    return tokens


def _refuse_digests(request: Request) -> None:
    if request.digests:
        raise ValueError("only TensorRT-LLM's V2 manager has digest tokens")


def _refuse_bare_media(request: Request) -> None:
    # Hashing the placeholders alone would show a collision that the engine does not have.
    if request.media and not request.digests:
        raise ValueError("TensorRT-LLM's V2 manager takes media as digest tokens, not as mm")


_SALT_ID = Option("salt_id", "how a string salt becomes an integer", "sha256", tuple(SALT_IDS))
_storage = partial(Generation, options=(_SALT_ID,))
_event = partial(Generation, options=(_SALT_ID,), kind="event")

_RETYPED = "Taken from reading upstream's source. No upstream code was run to confirm the keys."

# Detection reads this from the end, so the likeliest come last.
GENERATIONS = (
    _storage(
        "untagged",
        partial(Tree, roots.untagged_seed, 8),
        "No engine shipped this. It is kvaudit's own teaching scheme: trtllm-v2-scope without the "
        "byte that says which fields are set, and with the values in the request's order.",
        "none",
        upgrade="trtllm-v2-scope",
        joins=True,
    ),
    Generation(
        "trtllm-connector-pyhash",
        Connector,
        "File names of the example connector: a block's own tokens, with no prefix or scope.",
        "1.1.0 candidates on",
        unconfirmed="Later revisions of the example use other names; their releases are not known.",
    ),
    Generation(
        "trtllm-mooncake-0",
        partial(Mooncake, _early_mooncake_seed),
        "An early revision of the Mooncake store connector. Adapter and media are left out.",
        "not known",
        line="mooncake",
        unconfirmed=_RETYPED,
    ),
    Generation(
        "trtllm-mooncake",
        partial(Mooncake, _mooncake_seed),
        "The Mooncake store connector. The root hashes salt and media. The adapter is left out.",
        "not known",
        line="mooncake",
        unconfirmed=f"{_RETYPED} Other revisions of the connector have other keys.",
    ),
    _event(
        "trtllm-v1-collapsed",
        Collapsed,
        "trtllm-v2-event-v1 without adapter and salt: a regression on a feature branch.",
        "none known",
        upgrade="trtllm-v2-event-v1",
    ),
    _event(
        "trtllm-v1",
        V1,
        "The V1 manager's hash, with an integer salt id.",
        "1.0 to June 2026",
        since="1.0",
        line="v1",
        unconfirmed="No test vector has media. Extra token ids are not covered.",
    ),
    Generation(
        "trtllm-v1-strsalt",
        V1StringSalt,
        "The V1 manager's hash, with C++'s std::hash of a string salt.",
        "from June 2026",
        since="1.3.0rc25",
        kind="event",
        line="v1",
        unconfirmed="Holds for GCC's C++ library on 64-bit Linux.",
    ),
    _event(
        "trtllm-v2-event-64",
        ShortTreeKeys,
        "The first 8 bytes of a trtllm-v2-scope-u32 key (hash_algo v2_sha256_64, and ZeroMQ).",
        "from 1.3.0rc25",
        line="event-64",
    ),
    Generation(
        "trtllm-v2-event-64-strsalt",
        partial(ShortStringSaltKeys, seed=roots.string_salt_seed),
        "The first 8 bytes of a trtllm-v2-scope-strsalt key.",
        "some builds after 1.3.0rc25",
        kind="event",
        line="event-64",
        variant=True,
        unconfirmed=_RETYPED,
    ),
    _event(
        "trtllm-v2-event-v1",
        V1OfTree,
        "The V2 manager, with V1 hashes in its events (hash_algo v1_block_key).",
        "1.3.0 candidates on",
    ),
    _storage(
        "trtllm-v2-lora",
        partial(Tree, roots.lora_seed, 8),
        "The root hashes the adapter's id. The salt is left out.",
        "up to 1.3.0rc14",
        since="1.2",
        line="v2",
    ),
    _storage(
        "trtllm-v2-taskid",
        partial(Tree, roots.taskid_seed, 8),
        "The root hashes adapter and salt. Only salted keys change.",
        "probably none",
        line="v2",
        unconfirmed="The salted seed matches upstream's tests. That the root is a second hash of "
        "the seed is inferred, and was not tested.",
    ),
    _storage(
        "trtllm-v2-tagged",
        partial(Tree, roots.tagged_seed, 8),
        "Each field of the root has a text tag. Only on the feat/deepseek_v4 branch.",
        "none",
        line="v2",
    ),
    _storage(
        "trtllm-v2-scope",
        partial(Tree, roots.scope_seed, 8),
        "ReuseScope: a byte says which fields are set. Every key changes.",
        "1.3.0rc15 to rc24",
        since="1.3.0rc15",
        line="v2",
    ),
    _storage(
        "trtllm-v2-scope-u32",
        partial(Tree, roots.scope_seed, 4),
        "Tokens take 4 bytes instead of 8. Every key changes.",
        "from 1.3.0rc25",
        since="1.3.0rc25",
        line="v2",
        unconfirmed="Upstream has proposed a third field, the locality domain. Keys of requests "
        "that set it would differ.",
    ),
    Generation(
        "trtllm-v2-scope-strsalt",
        partial(StringSaltTree, roots.string_salt_seed, 4),
        "The root hashes the salt's string instead of its id. Only salted keys change.",
        "some builds after 1.3.0rc25",
        line="v2",
        variant=True,
        unconfirmed=_RETYPED,
    ),
)
