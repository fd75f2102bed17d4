"""What both of LMCache's installed programs need: its vLLM connectors, and their requests."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

from kvaudit.engines.installed import exists, find
from kvaudit.engines.vllm.installed import engine_request

MODEL = "model"

_load_order: dict[str, int] = {}


def require_algo(algo: str, function: object) -> None:
    """Fails if LMCache fell back to `builtin`. LMCache itself only logs that."""
    if function is hash and algo != "builtin":
        raise SystemExit(
            f"LMCache fell back to builtin, because it could not get algo {algo!r} from vLLM"
            + ("" if _has_vllm() else ", which is not installed there")
        )


def setup_result(release: str, algo: str, root: bytes) -> dict[str, object]:
    python = "{}.{}".format(*sys.version_info)
    return {"release": release, "algo": algo, "reach": 0, "root": root.hex(), "python": python}


def find_connector(name: str, *modules: str) -> Any:
    if _has_vllm():
        return find(name, *modules)
    with _stub_vllm():
        return find(name, *modules)


def connector_request(request: Mapping[str, Any]) -> Any:
    """vLLM's `Request`, or without vLLM, an object with the attributes that connectors read."""
    tags = {f"lmcache.tag.{name}": value for name, value in request.get("tags", {}).items()}
    extra_args = {"kv_transfer_params": tags} if tags else None
    name, tokens, adapter = request.get("lora_name"), request["tokens"], {}
    if name is not None:
        number = _load_order.setdefault(name, len(_load_order) + 1)
        adapter = {"lora_id": number, "lora_path": f"/adapters/{name}"}
    if _has_vllm():
        return engine_request({**request, **adapter}, extra_args=extra_args)
    lora_request = adapter and SimpleNamespace(
        lora_name=name, lora_int_id=adapter["lora_id"], lora_path=adapter["lora_path"]
    )
    return SimpleNamespace(
        request_id="probe",
        prompt_token_ids=tokens,
        all_token_ids=tokens,
        num_prompt_tokens=len(tokens),
        num_tokens=len(tokens),
        num_computed_tokens=0,
        sampling_params=SimpleNamespace(extra_args=extra_args),
        lora_request=lora_request or None,
        cache_salt=request.get("salt"),
        mm_features=[],
        block_hashes=[],
        status=None,
    )


class KeyFormatter:
    """Turns a stored name into hash and suffix. The first name must be a plain request's."""

    def __init__(self) -> None:
        self._around: tuple[str, str] | None = None

    def spell(self, name: str, digest: bytes, written: str) -> str:
        """`written` is the digest as the name has it."""
        if self._around is None:
            before, after = name.split(written)
            self._around = before, after
        plain = written.join(self._around)
        # A name that differs elsewhere than at its end is kept whole, so no difference is lost.
        return digest.hex() + name.removeprefix(plain)


@cache
def _has_vllm() -> bool:
    return exists("vllm")


@contextmanager
def _stub_vllm() -> Iterator[None]:
    """Lets a connector be imported without vLLM. Afterwards vLLM must be missing again."""
    finder = _EmptyVllm()
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
            del sys.modules[name]


class _Name(type):
    """Stands in for a class or constant of vLLM. It cannot be called, so it affects no key."""

    def __call__(cls, *_: object, **__: object) -> NoReturn:
        raise ImportError(f"its connector needs {cls.__name__}: install vLLM beside it")

    def __getattr__(cls, name: str) -> _Name:
        if not name.isupper():
            raise AttributeError(name)
        return _Name(name, (), {})

    def __getitem__(cls, _: object) -> _Name:
        return cls


class _EmptyVllm(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.split(".")[0] == "vllm" else None

    def exec_module(self, module: ModuleType) -> None:
        def any_name(name: str) -> _Name:
            if name.startswith("__"):
                raise AttributeError(name)
            return _Name(name, (), {})

        vars(module).update(__getattr__=any_name, __version__="0")
