"""A user's key function or digest function as the subject of `check`."""

from __future__ import annotations

import inspect
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvaudit.core.errors import InputError
from kvaudit.core.request import Location
from kvaudit.probes.fields import Fields, Record
from kvaudit.probes.lookalikes import source_literals
from kvaudit.probes.subject import (
    DEFAULT_TIMEOUT,
    Process,
    Program,
    Subject,
    in_this_process,
)

KeyFunction = Callable[[Record, int], object]
DigestFunction = Callable[[Any], object]


@contextmanager
def hasher_subject(
    hasher: str | KeyFunction | DigestFunction,
    fields: Fields,
    *,
    flag: str = "--hasher",
    python: str | None,
    seed: str | None,
    timeout: float | None,
) -> Iterator[Subject]:
    """A function runs in this process, with its fixtures, unless an option needs another."""
    is_digest = flag == "--digest"
    program = _named_program(hasher, flag) if isinstance(hasher, str) else _program_of(hasher)
    program = program and replace(program, is_digest=is_digest)
    if not isinstance(hasher, str) and (python, seed, timeout) == (None, None, None):
        code = getattr(hasher, "__code__", None)
        source = Location(code.co_filename, code.co_firstlineno) if code else None
        name = program.label if program else getattr(hasher, "__qualname__", "the function")
        literals = source_literals(Path(source.file)) if source else []
        exchange = in_this_process(hasher, is_digest=is_digest)
        yield Subject(name, fields, exchange, program, source=source, literals=literals)
        return
    if program is None:
        raise InputError("python, seed and timeout need a function that can be imported by name")
    program = replace(
        program, python=find_python(python), seed=seed, timeout=timeout or DEFAULT_TIMEOUT
    )
    with closing(Process(program)) as process:
        source, literals = Location(str(program.file), process.line), source_literals(program.file)
        yield Subject(
            program.label, fields, process.exchange, program, source=source, literals=literals
        )


def find_python(given: str | None) -> str:
    """An interpreter, by its path, its name on PATH, or its virtual environment."""
    if given is None:
        return sys.executable
    found = shutil.which(given) or shutil.which(str(Path(given, "bin", "python")))
    if found is None:
        raise InputError(f"--python {given}: no such program or virtual environment")
    return found


def _named_program(spec: str, flag: str) -> Program:
    file, _, function = spec.rpartition(":")
    if not (file and function):
        usual = "digest" if flag == "--digest" else "block_keys"
        raise InputError(f"{flag} takes FILE.py:FUNCTION, such as {spec.rstrip(':')}:{usual}")
    if not Path(file).is_file():
        raise InputError(f"{flag} {file}: no such file")
    return Program(spec, Path(file), function)


def _program_of(function: KeyFunction | DigestFunction) -> Program | None:
    module, name = sys.modules.get(function.__module__), getattr(function, "__qualname__", "")
    file = getattr(module, "__file__", None)
    # Importing a script would run it again, and that may well call `check`.
    if not (file and inspect.isfunction(function)) or function.__module__ == "__main__":
        return None
    if getattr(module, name, None) is not function:
        return None
    return Program(f"{Path(file).name}:{name}", Path(file), name, search_path=sys.path)
