"""SGLang's page keys, `SHA-256(parent + tokens)`, and the 64-bit hashes of its events."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from hashlib import sha256
from uuid import NAMESPACE_URL, uuid5

from kvaudit.core.request import Request
from kvaudit.core.scheme import MissingField
from kvaudit.core.scope import ADAPTER_FIELDS, Scope
from kvaudit.schemes.chains import (
    ChainScheme,
    sha256_chain,
    split,
    text_tokens,
    uint32_blocks,
    whole_blocks,
)
from kvaudit.schemes.cpython import tuple_hash
from kvaudit.schemes.table import (
    BuiltIn,
    Generation,
    Option,
    Settings,
    Setup,
    string_field,
    utf8,
)

FIELDS = "lora_id,salt,extra_key"

_TITLE = "SGLang"
_BIGRAM = "sha256-bigram"
_EVENT_NAMESPACE = b"sglang-kv-event-namespace-v1"
_CACHE_NAMESPACE = b"sglang-cache-namespace-v1"
_RESERVED_SALTS = ("sglang-mm-v1:", "sglang-mm-page-v1:")
_FIRST_MEDIA_TOKEN = 1_000_000

Seed = Callable[[Scope], bytes]
"""The bytes that a hash takes from a scope. They may be empty."""


class UnknownAdapterId(MissingField):
    def __str__(self) -> str:
        return (
            "the record names an adapter, and the adapter's id is part of the key, but the record "
            f"has no lora_id, and no {self.field} to derive it from"
        )


def composed_key(scope: Scope) -> str | None:
    """`extra_key + lora_id`, with no separator. Every release that hashes it joins it so."""
    return (string_field(scope, "extra_key", _TITLE) or "") + _lora_id(scope) or None


def _lora_id(scope: Scope) -> str:
    if given := string_field(scope, "lora_id", _TITLE):
        return given
    name, path = (string_field(scope, field, _TITLE) for field in ("lora_name", "lora_path"))
    if name and path:
        return _start_up_id(utf8(f"{name}\0{path}"))
    if name or path:
        raise UnknownAdapterId("lora_path" if name else "lora_name")
    return ""


@lru_cache(maxsize=1024)
def _start_up_id(name_and_path: bytes) -> str:
    """The id of an adapter in `--lora-paths`. One loaded at run time has a random id."""
    return uuid5(NAMESPACE_URL, name_and_path.decode()).hex


def _namespace(tag: bytes, *parts: str | None) -> bytes:
    if not any(parts):
        return b""
    encoded = (utf8(part or "") for part in parts)
    framed = (b"\1" + len(part).to_bytes(8, "little") + part if part else b"\0" for part in encoded)
    return sha256(tag + b"".join(framed)).digest()


def _nothing(scope: Scope) -> bytes:
    return b""


def _whole_scope(tag: bytes, scope: Scope) -> bytes:
    return _namespace(tag, composed_key(scope), string_field(scope, "salt", _TITLE))


def _escaped_scope(scope: Scope) -> bytes:
    """1.0.1 derives salts for media, and escapes a request's salt that looks like one of those."""
    salt = string_field(scope, "salt", _TITLE)
    if salt and salt.startswith(_RESERVED_SALTS):
        salt = f"sglang-mm-page-v1:user:{salt}"
    return _namespace(_CACHE_NAMESPACE, composed_key(scope), salt)


def _salt(scope: Scope) -> bytes:
    salt = string_field(scope, "salt", _TITLE)
    return sha256(b"sglang-cache-salt-v1\0" + utf8(salt)).digest() if salt else b""


def _adapter(scope: Scope) -> bytes:
    if all(scope.get(name) is None for name in ADAPTER_FIELDS):
        return b""
    return _namespace(_EVENT_NAMESPACE, composed_key(scope), None)


class Pages(ChainScheme):
    """Storage keys. With bigrams a page holds pairs, and its last pair ends in the next page."""

    fields = FIELDS
    key_size = 32

    def __init__(self, root: Seed, setup: Setup) -> None:
        super().__init__(setup)
        self._root = root
        self.reach = int(self.settings["algo"] == _BIGRAM)

    def chain(self, request: Request, block_size: int, parent: bytes | None) -> bytes:
        tokens = text_tokens(request, _TITLE)
        if self.reach:
            tokens, block_size = tokens.repeat(2)[1:-1], 2 * block_size
        blocks = uint32_blocks(tokens, block_size, _TITLE)
        return sha256_chain(parent or self._root(request.scope), blocks, block_size)


class MediaAwarePages(Pages):
    """1.0.1 takes a large token for a media placeholder, and derives a salt for that prompt."""

    special_scopes = tuple({"salt": f"{prefix}a"} for prefix in _RESERVED_SALTS)
    untested = (
        "Prompts with a token id of 1,000,000 or more, for which SGLang derives a salt of its own.",
        "Prompts with a bidirectional prefix, which SGLang hashes under other tags.",
    )

    @property
    def key_label(self) -> str:
        return f"{self.name}:algo={_BIGRAM}" if self.reach else self.name

    def why_no_keys(self, request: Request) -> str | None:
        prompt = request.tokens[: request.prompt_length]
        if prompt.max(initial=0) >= _FIRST_MEDIA_TOKEN:
            return "kvaudit computes no key for a prompt with a token id of 1,000,000 or more"
        return None

    def chain(self, request: Request, block_size: int, parent: bytes | None) -> bytes:
        return b"" if self.why_no_keys(request) else super().chain(request, block_size, parent)


class Events(Pages):
    """The first 8 bytes of each key of a chain, hashed once more if the scope has a `wrapper`."""

    key_size = 8
    resumable = False

    def __init__(self, root: Seed, wrapper: Seed, setup: Setup) -> None:
        super().__init__(root, setup)
        self._wrapper = wrapper

    def chain(self, request: Request, block_size: int, parent: bytes | None) -> bytes:
        self.refuse_parent(parent)
        keys = split(super().chain(request, block_size, None), 32)
        if seed := self._wrapper(request.scope):
            keys = [sha256(seed + key[:8]).digest() for key in keys]
        return b"".join([key[:8] for key in keys])


class UnchainedEvents(BuiltIn):
    """CPython's hash of each page's own tokens."""

    fields = FIELDS
    key_size = 8
    chained = False

    def keys(self, request: Request, block_size: int, parent: bytes | None = None) -> list[bytes]:
        pages = whole_blocks(text_tokens(request, _TITLE), block_size).tolist()
        return [tuple_hash(tuple(page)).to_bytes(8, "big", signed=True) for page in pages]


_ALGO = Option(
    "algo",
    f"{_BIGRAM} if the engine decodes with EAGLE, which hashes pairs of tokens",
    default="sha256",
    choices=("sha256", _BIGRAM),
    since={_BIGRAM: "0.5.5"},
    essential=True,
)
_DTYPE = Option(
    "dtype",
    "torch's name for the KV cache's dtype, such as bfloat16, float16, float8_e4m3fn or "
    "float8_e5m2",
    pattern=r"bfloat16|float(16|32)|float8_e4m3fn(uz)?|float8_e5m2(fnuz)?|float4_e2m1fn_x2|u?int8",
)
_storage = partial(Generation, line="storage", options=(_ALGO,))
_event = partial(Generation, kind="event", line="events", options=(_ALGO,))

# Detection reads this from the end, so the likeliest come last.
GENERATIONS = (
    _event(
        "sglang-0.5.22-events-dynamo",
        partial(Events, _salt, partial(_whole_scope, _EVENT_NAMESPACE)),
        'With "format": "dynamo": sglang-0.5.18-events, hashed again with salt, extra key and '
        "adapter.",
        "from 0.5.22",
        line=None,
    ),
    _event(
        "sglang-0.4.10-events",
        UnchainedEvents,
        "Python's hash of a page's own tokens, with no prefix or namespace.",
        "0.4.10 to 0.5.5",
        since="0.4.10",
        options=(),
    ),
    _event(
        "sglang-0.5.6-events",
        partial(Events, _nothing, _nothing),
        "The first 8 bytes of an sglang-0.4.10 key.",
        "0.5.6 to 0.5.17",
        since="0.5.6",
    ),
    _event(
        "sglang-0.5.18-events",
        partial(Events, _salt, _nothing),
        "The root hashes the salt. Adapter and extra key are left out.",
        "0.5.18 to 0.5.22",
        since="0.5.18",
    ),
    _event(
        "sglang-0.5.23-events",
        partial(Events, _salt, _adapter),
        "An adapter's keys are hashed again with its id. The base model's keys leave out the extra "
        "key.",
        "0.5.23 to 1.0.1",
        since="0.5.23",
    ),
    _storage(
        "sglang-0.4.10",
        partial(Pages, _nothing),
        "Tokens alone: no salt, extra key or adapter.",
        "0.4.10 to 0.5.19",
        since="0.4.10",
        upgrade="sglang-0.5.20",  # 1.0.1 needs a dtype, and it separates no more namespaces.
    ),
    _storage(
        "sglang-0.5.20",
        partial(Pages, partial(_whole_scope, _CACHE_NAMESPACE)),
        "The root hashes the salt, and extra key and adapter id as one string. Keys without any "
        "of them stay.",
        "0.5.20 to 0.5.23",
        since="0.5.20",
        upgrade="sglang-0.5.20",
    ),
    _storage(
        "sglang-1.0.1",
        partial(MediaAwarePages, _escaped_scope),
        "Every file name gains the KV dtype. Keys stay, except for salts that start with "
        "sglang-mm-v1: or sglang-mm-page-v1:.",
        "1.0.1",
        since="1.0.1",
        options=(_ALGO, _DTYPE),
        unconfirmed="A prompt with a token id of 1,000,000 or more gets no key. Bidirectional "
        "prefixes, and the salts that the engine derives for media, are not covered.",
    ),
)


def scheme(name: str, settings: Settings) -> BuiltIn:
    return next(row for row in GENERATIONS if row.name == name).scheme("sglang", settings)
