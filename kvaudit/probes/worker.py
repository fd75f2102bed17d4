"""Answers questions about one key function, in a process of its own.

This file is run by path, under any Python from 3.8, and imports only the standard library: that
environment need not have kvaudit. It reads one JSON line and writes one, again and again. The first
line says what to load; each later one is `[request, block_size]`. For a digest function, the
request holds one value, as a Python expression.

If the first line has options, the file is one of kvaudit's own programs. Its `setup(options)` is
called, and the result is passed on. Such a program may give up with `SystemExit(reason)`.
"""

from __future__ import annotations

import importlib.util
import json
import numbers
import os
import struct
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.realpath(__file__))


def answer(function: Callable[..., Any], request: dict[str, Any], size: int) -> dict[str, Any]:
    try:
        keys = function(request, size)
        if isinstance(keys, (str, bytes, Mapping)) or not isinstance(keys, Iterable):
            return {"crashed": f"it returned {type(keys).__name__}, not a list of keys"}
        return {"keys": [_spell(key) for key in keys]}
    except ValueError as error:
        return {"refused": _describe(error)}
    except (OverflowError, struct.error, IndexError) as error:  # the last is C++'s out_of_range
        return {"overflowed": _describe(error)}
    except (Exception, SystemExit) as error:
        return {"crashed": _describe(error)}


def answer_digest(function: Callable[..., Any], request: dict[str, Any], _: int) -> dict[str, Any]:
    """A digest function may take only some kinds of value, so any exception is a refusal."""
    try:
        # The expression is one of kvaudit's own, from media_values.py.
        text = request["value"]
        value = eval(text, {"np": importlib.import_module("numpy")} if "np." in text else {})
        return {"keys": [_spell(function(value))]}
    except (Exception, SystemExit) as error:
        return {"refused": _describe(error)}


def _spell(key: object) -> str:
    if isinstance(key, (bytes, bytearray, memoryview)) and len(key):
        return bytes(key).hex()
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        return str(int(key))
    if isinstance(key, str) and key:
        return key
    raise TypeError(f"a key must be bytes, int or str, and not empty; got {key!r:.40}")


def _describe(error: BaseException) -> str:
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename != __file__ and not frame.filename.startswith("<")
    ]
    place = f" ({os.path.basename(frames[-1].filename)}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {' '.join(str(error).split()):.300}{place}"


def _import(path: str) -> ModuleType:
    """Imports a file as its own package would, so that relative imports work."""
    folder, name = os.path.split(os.path.splitext(os.path.abspath(path))[0])
    parts = [name]
    while os.path.isfile(os.path.join(folder, "__init__.py")):
        folder, package = os.path.split(folder)
        parts.insert(0, package)
    # The folder that holds kvaudit stays off the path: its libraries would hide the engine's.
    if parts[0] != "kvaudit" or "kvaudit" not in sys.modules:
        sys.path.insert(0, folder)
        sys.path += [os.path.dirname(os.path.abspath(path)), os.getcwd()]
    if len(parts) > 1:
        return importlib.import_module(".".join(parts[:-1] if name == "__init__" else parts))
    return _import_file(name, path)


def _import_file(name: str, path: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("not a Python file")
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(name, module)
    spec.loader.exec_module(module)
    return module


def _load(job: dict[str, Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
    sys.path += job["search_path"]
    if job["options"] is None:
        module, facts = _import(job["file"]), {}
    else:
        _import_file("kvaudit", os.path.join(os.path.dirname(_HERE), "__init__.py"))
        module = _import(job["file"])
        facts = module.setup(job["options"])
    function: Any = reduce(getattr, job["function"].split("."), module)
    if not callable(function):
        raise TypeError(f"{job['function']} is not a function")
    line = getattr(getattr(function, "__code__", None), "co_firstlineno", 1)
    return function, {"facts": facts, "line": line}


def serve() -> None:
    # The subject may print or read, so talk on descriptors that it does not know.
    questions, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.path[:] = [folder for folder in sys.path if os.path.realpath(folder) != _HERE]

    def send(message: dict[str, Any]) -> None:
        print(json.dumps(message), file=answers, flush=True)

    job = json.loads(questions.readline())
    try:
        function, loaded = _load(job)
    except (Exception, SystemExit) as error:
        explained = isinstance(error, SystemExit) and isinstance(error.code, str)
        send({"crashed": " ".join(str(error).split()) if explained else _describe(error)})
        return
    send(loaded)
    reply = answer_digest if job["is_digest"] else answer
    for line in questions:
        send(reply(function, *json.loads(line)))


if __name__ == "__main__":
    serve()
