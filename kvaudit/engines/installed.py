"""Helpers for the programs that call an installed engine's key code, for `check --installed`.

`probes/worker.py` runs such a program in the engine's environment, which lacks kvaudit's
dependencies. So it imports only the standard library, the engine, this module and other such
programs. It has two functions:

- `setup(options)` takes the user's options. It returns `release` and `reach`, and where keys
  depend on them, `algo`, this process's `root` as hex and the version of `python`. It may add the
  `fields` that this build takes, the `kind` of its keys, and what stays `untested`.
- `block_keys(request, block_size)` spells keys as the built-in schemes do: hex, then the suffix.

No program computes a hash or decides which field goes into one. If the engine no longer looks as
expected, the program gives up, because a guess could pass a broken release.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from traceback import extract_tb
from typing import Any


class Intercepted(BaseException):
    """Stops the engine once it has made a key's input, even inside its `except Exception`."""


def intercepted(call: Callable[..., object], *arguments: object) -> Any:
    """The value with which `call` was stopped, or None if it ran to its end."""
    try:
        call(*arguments)
    except Intercepted as stop:
        return stop.args[0]
    return None


@cache
def find(name: str, *modules: str) -> Any:
    """`name` from the first of `modules` that has it."""
    for module in filter(exists, modules):
        if hasattr(import_module(module), name):
            return getattr(import_module(module), name)
    raise AttributeError(f"there is no {name} in {modules[0]}")


def exists(module: str) -> bool:
    package = module.rpartition(".")[0]
    if package and not exists(package):
        return False
    if module in sys.modules:
        return True
    # Any folder of that name, such as a checkout, counts as a package without an origin.
    spec = find_spec(module)
    return spec is not None and bool(package or spec.origin)


@cache
def parameters(function: Callable[..., object]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def accepted(function: Callable[..., object], **arguments: object) -> dict[str, object]:
    """The `arguments` that this release takes. Never pass a key's field: it could be dropped."""
    return {name: value for name, value in arguments.items() if name in parameters(function)}


def without_init(kind: Any, **state: object) -> Any:
    """An instance made without its constructor, which would need a model or a server."""
    return object.__new__(type(kind.__name__, (kind,), state))


@contextmanager
def loading(package: str, supported: str) -> Iterator[str]:
    """Yields the installed release's number, and turns any error into a one-line message."""
    if not exists(package):
        raise SystemExit(
            f"{package} is not installed for {sys.executable}. "
            "Pass --python with the Python of an environment that has it"
        )
    try:
        release = metadata.version(package)
    except metadata.PackageNotFoundError:
        release = "(from source)"
    try:
        yield release
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        if error.__cause__:
            cause += f": {error.__cause__}"
        importing = any(frame.name == "<module>" for frame in extract_tb(error.__traceback__))
        if importing or isinstance(error, (ImportError, OSError, RuntimeError)):
            raise SystemExit(f"release {release} does not run here ({cause:.300})") from None
        raise SystemExit(
            f"the key code of release {release} is not recognised ({cause:.300}). kvaudit supports "
            f"releases {supported}. For any other, wrap its key function and pass --hasher"
        ) from None


def self_test(
    block_keys: Callable[[dict[str, Any], int], list[str]],
    scope: Mapping[str, object],
    *,
    short_blocks: bool = False,
) -> None:
    """Fails early if the engine has changed. A later failure would look like a refused request."""
    for fields, block_size in ({}, 4), (scope, 2):
        keys = block_keys({"tokens": list(range(1, 10)), **fields}, block_size)
        blocks = 8 // block_size + short_blocks
        if len(keys) != blocks:
            raise LookupError(f"the engine returned {len(keys)} keys for {blocks} blocks")
