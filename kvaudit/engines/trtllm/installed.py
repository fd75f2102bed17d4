"""TensorRT-LLM's key functions, found by importing them, since builds share release numbers.

These calls follow upstream's source. They have run against stand-ins, not the real package.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any, NamedTuple

from kvaudit.engines.installed import loading, parameters, self_test

_PACKAGE = "tensorrt_llm"
_V2 = f"{_PACKAGE}.runtime.kv_cache_manager_v2"
_V1 = f"{_PACKAGE}.bindings.internal.batch_manager"
_V1_PYTHON = f"{_PACKAGE}.runtime.kv_cache_hash"
_MOONCAKE = f"{_PACKAGE}._torch.pyexecutor.connectors.mooncake_store.keys"

_ADAPTER, _INTEGER_SALT, _STRING_SALT = "lora_id:int", "salt:int", "salt"
_SAMPLES: dict[str, dict[str, object]] = {
    _ADAPTER: {"lora_id": 1},
    _INTEGER_SALT: {"salt": 2},
    _STRING_SALT: {"salt": "a"},
}
_DERIVED_SALT = (
    "The step from a request's salt to the scope's (KVCacheManagerV2._derive_reuse_salt), which "
    "some models override."
)
# The native bindings raise TypeError for a value that does not fit, and the Python code asserts.
_REFUSALS = (AssertionError, OverflowError, RuntimeError, TypeError, ValueError)


class Hasher(NamedTuple):
    keys: Callable[[list[int], int, Any, Any], Iterable[bytes]]
    """Takes the tokens, the block size, the adapter's id and the salt."""
    fields: tuple[str, ...]
    untested: tuple[str, ...] = ()


class Part(NamedTuple):
    title: str
    module: str
    load: Callable[[Any], Hasher]
    kind: str = "storage"
    short_blocks: bool = True


def _v2(package: Any) -> Hasher:
    name = "sequence_to_blockchain_keys"
    tree = package if hasattr(package, name) else import_module(f"{_V2}._block_radix_tree")
    chain, scope = getattr(tree, name), getattr(tree, "ReuseScope", None)
    if scope is None:
        names = parameters(chain)
        if len(names) != 3 or any("scope" in each for each in names):
            raise LookupError(f"{name} takes more than an adapter id, and there is no ReuseScope")

    def keys(tokens: list[int], size: int, adapter: Any, salt: Any) -> Iterable[bytes]:
        root = adapter if scope is None else scope(lora_id=adapter, salt=salt)
        # The first pair is the root, which has no tokens.
        return [key for block, key in chain(size, root, tokens) if len(block)]

    if scope is None:
        return Hasher(keys, (_ADAPTER, _INTEGER_SALT))
    try:
        keys([1], 4, None, "a")
    except _REFUSALS:
        return Hasher(keys, (_ADAPTER, _INTEGER_SALT), (_DERIVED_SALT,))
    return Hasher(keys, (_ADAPTER, _STRING_SALT), (_DERIVED_SALT,))


def _v1(bindings: Any) -> Hasher:
    def block_hash(block: list[int], parent: int, adapter: Any, salt: Any) -> Any:
        return bindings.BlockKeyHasher.hash(bindings.BlockKey(block, adapter), parent)

    return _chained(block_hash, (_ADAPTER,), "The salt: the BlockKey binding does not take one.")


def _v1_python(module: Any) -> Hasher:
    function = module.hash_v1_block_key

    def block_hash(block: list[int], parent: int, adapter: Any, salt: Any) -> Any:
        more = {} if adapter is None else {"lora_task_id": adapter}
        return function(block, parent_hash=parent, cache_salt_id=salt, **more)

    if "lora_task_id" in parameters(function):
        return _chained(block_hash, (_ADAPTER, _INTEGER_SALT))
    return _chained(block_hash, (_INTEGER_SALT,), "The adapter: hash_v1_block_key takes none.")


def _chained(block_hash: Callable[..., int], fields: tuple[str, ...], *untested: str) -> Hasher:
    def keys(tokens: list[int], size: int, adapter: Any, salt: Any) -> Iterable[bytes]:
        parent = 0
        for start in range(0, len(tokens), size):
            parent = block_hash(tokens[start : start + size], parent, adapter, salt)
            yield parent.to_bytes(8, "big")

    return Hasher(keys, fields, untested)


def _mooncake(module: Any) -> Hasher:
    scope = getattr(module, "ReuseScope", None)
    # Most revisions have no place for the adapter. An adapter then gets the base model's keys.
    adapter_fields = parameters(scope) & {"lora_task_id", "lora_id"} if scope else frozenset()

    def keys(tokens: list[int], size: int, adapter: Any, salt: Any) -> Sequence[bytes]:
        root = scope(cache_salt=salt, **dict.fromkeys(adapter_fields, adapter)) if scope else salt
        return list(module.BlockHashChain(size, root).extend(tokens))

    untested = "Whether the connector's scheduler keeps requests with an adapter out of the store."
    return Hasher(keys, (_ADAPTER, _STRING_SALT), () if adapter_fields else (untested,))


PARTS = {
    "v2": Part("V2 manager", _V2, _v2),
    "v1": Part("V1 manager", _V1, _v1, kind="event"),
    "v1-python": Part("V1 hash in Python", _V1_PYTHON, _v1_python, kind="event"),
    "mooncake": Part("Mooncake connector", _MOONCAKE, _mooncake, short_blocks=False),
}

_hasher: Hasher
_root: str


def setup(options: Mapping[str, str]) -> dict[str, object]:
    global _hasher, _root
    if options.get("part", "v2") not in PARTS:
        raise SystemExit(f"part must be one of {', '.join(PARTS)}")
    with loading(_PACKAGE, "1.0 to 1.3") as release:
        spec: Any = find_spec(_PACKAGE)
        _root, failure = os.path.dirname(spec.origin), _import_package()
        present = [name for name, part in PARTS.items() if _is_present(part.module)]
        name = options.get("part") or next(iter(present), "v2")
        part = PARTS[name]
        if name not in present:
            raise failure or LookupError(f"there is no {part.module}")
        if failure or part.module == _MOONCAKE:
            _skip_packages_above(part.module)
        _hasher = part.load(import_module(part.module))
        scope = {k: v for field in _hasher.fields for k, v in _SAMPLES[field].items()}
        self_test(block_keys, scope, short_blocks=part.short_blocks)
        others = (
            f"This build's {PARTS[other].title}: pass --installed trtllm:part={other}."
            for other in present
            if other != name
        )
        return {
            "release": f"{release}, {part.title}",
            "reach": 0,
            "kind": part.kind,
            "fields": ",".join(_hasher.fields),
            "untested": [*_hasher.untested, *others],
        }


def block_keys(request: dict[str, Any], block_size: int) -> list[str]:
    arguments = request["tokens"], block_size, request.get("lora_id"), request.get("salt")
    try:
        return [key.hex() for key in _hasher.keys(*arguments)]
    except _REFUSALS as error:
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise ValueError(reason).with_traceback(error.__traceback__) from None


def _import_package() -> Exception | None:
    """Returns the error if its native libraries do not load, as without a GPU driver."""
    try:
        import_module(_PACKAGE)
    except (ImportError, OSError, RuntimeError) as error:
        return error
    return None


def _is_present(module: str) -> bool:
    """Imports nothing, so a part that does not load here cannot stop the check of another."""
    if module == _V1:  # All bindings are in one native library.
        module = f"{_PACKAGE}.bindings"
    package, _, name = module.rpartition(".")
    return module in sys.modules or PathFinder.find_spec(name, [_folder(package)]) is not None


def _skip_packages_above(module: str) -> None:
    """Lets a module of plain Python be imported without running the packages around it."""
    while module := module.rpartition(".")[0]:
        empty = ModuleType(module)
        empty.__path__ = [_folder(module)]
        sys.modules.setdefault(module, empty)


def _folder(package: str) -> str:
    return os.path.join(_root, *package.split(".")[1:])
