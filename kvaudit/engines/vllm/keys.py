"""vLLM's block hashes, and the folder names of its example connector."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from hashlib import md5
from operator import attrgetter

from kvaudit.core.request import Request
from kvaudit.core.scope import Scope
from kvaudit.schemes.chains import ALGORITHMS, Algorithm, ChainScheme, sha256_digest, whole_blocks
from kvaudit.schemes.encodings import CBOR, PICKLE, Tag
from kvaudit.schemes.table import (
    PROCESS_ROOT,
    BuiltIn,
    Generation,
    Option,
    Setup,
    adapter_field,
    string_field,
    utf8,
)


def _refuse_digests(request: Request) -> None:
    if request.digests:
        raise ValueError("vLLM has no digest tokens; it takes media as mm")


class ExampleConnector(BuiltIn):
    """One key for each prefix of whole blocks, though the engine stores only a prompt's longest."""

    fields = "lora_name,lora_path,lora_id:int,salt,mm"
    key_size = 16
    resumable = False
    last_only = True

    def keys(self, request: Request, block_size: int, parent: bytes | None = None) -> list[bytes]:
        self.refuse_parent(parent)
        _refuse_digests(request)
        if request.tokens.max(initial=0) >= 2**63:
            raise ValueError("vLLM's example connector takes only tokens below 2^63")
        # Every media id of the request is hashed, even of an input that lies past the prefix.
        media = utf8("-".join(item.id for item in sorted(request.media, key=attrgetter("offset"))))
        prefix, keys = md5(usedforsecurity=False), []
        for block in whole_blocks(request.tokens.astype("<u8"), block_size):
            prefix.update(block.data)
            whole = prefix.copy()
            whole.update(media)
            keys.append(whole.digest())
        return keys


DEFAULT_SEED = "vllm-none-hash"
_LORA, _MM, _SALT = Tag("lora"), Tag("mm"), Tag("cache_salt")


def _bare(tag: Tag, *values: object) -> object:
    return values[0]


def _untagged(tag: Tag, *values: object) -> object:
    return values[0] if len(values) == 1 else values


def _tagged(tag: Tag, *values: object) -> object:
    return (tag, *values)


@dataclass(frozen=True)
class KeyRules:
    """What sets one generation's keys apart from another's."""

    algorithms: Mapping[str, Algorithm]
    adapter: tuple[str, ...]
    """The fields that stand for an adapter."""
    item: Callable[..., object]
    """How `extra` spells an adapter, a media input with its offset, or a salt."""
    default_seed: tuple[str, ...] = ()
    """The algorithms whose root is not random when no seed is set."""
    last_media_from: int | None = 1
    """From this block on, one that is finished while decoding sees only the last media input."""
    media_overrun: int = 1
    """Tokens past its end at which such a block still sees that input."""


class VllmScheme(ChainScheme):
    fields = "lora_name,lora_path,lora_id:int,salt,mm"

    def __init__(self, rules: KeyRules, setup: Setup) -> None:
        super().__init__(setup)
        algo = self.settings["algo"]
        self._rules, self._algorithm = rules, rules.algorithms[algo]
        self.key_size = self._algorithm.key_size
        self.reach = int(self.settings.get("lookahead", 0))
        seed = self.settings.get("seed", DEFAULT_SEED if algo in rules.default_seed else None)
        self._root: bytes | None = None
        if "root" in self.settings:
            self._root = bytes.fromhex(self.settings["root"])
        elif seed is not None:
            self._root = self._algorithm.hash(seed)
        else:
            self.unstable = (
                "without PYTHONHASHSEED every process draws a random root; add seed=VALUE if the "
                "engine ran with that variable set, or root=HEX if you know the root"
            )

    def chain(self, request: Request, block_size: int, parent: bytes | None) -> bytes:
        _refuse_digests(request)
        tokens = request.tokens
        count = max(len(tokens) - self.reach, 0) // block_size
        adapter = self._adapter(request.scope)

        items: dict[int, list[object]] = {}
        for index, item in self._media(request, block_size, count, resumed=parent is not None):
            items.setdefault(index, []).append(item)
        salt = string_field(request.scope, "salt", "vLLM")
        if salt is not None and parent is None:
            items.setdefault(0, []).append(self._rules.item(_SALT, salt))

        extras: dict[int, object] = {i: (*(adapter or ()), *more) for i, more in items.items()}
        if self.reach:
            for index in range(count):
                end = (index + 1) * block_size
                extras[index] = (extras.get(index, adapter), *tokens[end:][: self.reach].tolist())
        root = parent or self._root or PROCESS_ROOT
        blocks = tokens[: count * block_size]
        return self._algorithm.chain(root, blocks, block_size, adapter, extras)

    def _adapter(self, scope: Scope) -> tuple[object] | None:
        """The `extra` of a block that has neither media nor a salt."""
        values = [adapter_field(scope, name) for name in self._rules.adapter]
        if values[0] is None:
            return None
        for name, value in zip(self._rules.adapter, values, strict=True):
            kind, wanted = (int, "an integer") if name == "lora_id" else (str, "a string")
            if not isinstance(value, kind):
                raise ValueError(f"vLLM takes only {wanted} as {name}")
        return (self._rules.item(_LORA, *values),)

    def _media(
        self, request: Request, block_size: int, count: int, *, resumed: bool
    ) -> Iterator[tuple[int, object]]:
        """Each media item with the number of a block that hashes it, in prompt order."""
        rules = self._rules
        first_decoded = count
        if rules.last_media_from is not None:
            in_prompt = request.prompt_length // block_size
            first_decoded = max(in_prompt, 0 if resumed else rules.last_media_from)
        inputs = sorted(request.media, key=attrgetter("offset"))
        for position, (name, offset, length) in enumerate(inputs, 1):
            for index in range(max((offset - self.reach) // block_size, 0), count):
                start, decoded = index * block_size, index >= first_decoded
                end = offset + length + (rules.media_overrun if decoded else 0)
                if start >= end or (decoded and position < len(inputs)):
                    break
                yield index, rules.item(_MM, name, offset - start)


_INTEGER_SHA256 = {"sha256": Algorithm(PICKLE, sha256_digest, 32, integer=True)}
_CBOR_64BIT = {"sha256_cbor_64bit": Algorithm(CBOR, sha256_digest, 8, skip=24, integer=True)}
_SHA256 = {name: ALGORITHMS[name] for name in ("sha256", "sha256_cbor")}

_V0_9 = KeyRules(_INTEGER_SHA256, ("lora_id",), _bare, last_media_from=0)
_V0_10 = replace(_V0_9, algorithms=_INTEGER_SHA256 | _CBOR_64BIT)
_V0_10_2 = replace(_V0_10, algorithms=_SHA256, last_media_from=1)
_V0_11_1 = replace(_V0_10_2, algorithms=ALGORITHMS, adapter=("lora_name",))
_V0_19 = replace(_V0_11_1, item=_untagged, media_overrun=0)
_V0_29 = replace(_V0_19, default_seed=tuple(_SHA256))
_V0_31 = replace(_V0_29, adapter=("lora_name", "lora_path"), item=_tagged, last_media_from=None)

_SEED = Option("seed", "the engine's PYTHONHASHSEED", pattern=r"[0-9]+|random", guesses=("0",))
_ROOT = Option(
    "root",
    "the random root hash of the engine's process, as 32 or 64 hex digits",
    pattern=r"([0-9a-f]{32}){1,2}",
    per_process=True,
    replaces="seed",
)
_LOOKAHEAD = Option(
    "lookahead",
    "the number of tokens after a block that a speculative drafter adds to its key",
    default="0",
    pattern=r"0|[1-9][0-9]{0,3}",
    since={"*": "0.33"},
    essential=True,
)
_BUILTIN = (
    "algo=builtin, the default up to 0.10.1, is Python's own hash() and cannot be recomputed. "
    "Pass algo=sha256 if the engine ran with that"
)


def _row(since: str, releases: str, rules: KeyRules, summary: str, *more: Option) -> Generation:
    had_builtin = rules.algorithms["sha256"].integer
    algo = Option(
        "algo",
        "the engine's --prefix-caching-hash-algo",
        default="builtin" if had_builtin else "sha256",
        choices=tuple(rules.algorithms),
        since={"xxhash": "0.13", "xxhash_cbor": "0.13"},
        refused={"builtin": _BUILTIN} if had_builtin else {},
        essential=True,
    )
    build, options = partial(VllmScheme, rules), (algo, _SEED, _ROOT, *more)
    return Generation(f"vllm-{since}", build, summary, releases, since, line="v1", options=options)


GENERATIONS = (
    Generation(
        "vllm-example",
        ExampleConnector,
        "Folder names of the example connector: a whole prefix, with no adapter or salt.",
        "all",
        unconfirmed="Media ids are hashed as from 0.10.1. Lookahead tokens are not covered.",
    ),
    _row("0.9", "0.9.x", _V0_9, "Integer keys. An adapter is hashed by its id."),
    _row("0.10", "0.10.0, 0.10.1", _V0_10, "Adds sha256_cbor_64bit."),
    _row("0.10.2", "0.10.2, 0.11.0", _V0_10_2, "Keys become bytes, and every key changes."),
    _row("0.11.1", "0.11.1 to 0.18", _V0_11_1, "An adapter is hashed by name, like a salt."),
    _row("0.19", "0.19 to 0.28", _V0_19, "Media gain their offset in the block."),
    _row("0.29", "0.29, 0.30", _V0_29, "The SHA-256 algorithms need no seed."),
    _row(
        "0.31",
        "0.31 to 0.36",
        _V0_31,
        "Adapter, media and salt are tagged, and an adapter's path is hashed.",
        _LOOKAHEAD,
    ),
)
