"""Makes a subject for `check` of a built-in scheme, a hasher file or a function."""

from __future__ import annotations

import inspect
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from kvaudit.core.errors import InputError
from kvaudit.core.request import Location
from kvaudit.core.scheme import Scheme
from kvaudit.probes import scheme_hasher
from kvaudit.probes.fields import Fields, Record
from kvaudit.probes.lookalikes import source_literals
from kvaudit.probes.process import DEFAULT_TIMEOUT, Process, Program
from kvaudit.probes.subject import FEWEST_RESTARTS, Question, Subject, in_this_process
from kvaudit.schemes.table import BuiltIn

KeyFunction = Callable[[Record, int], object]


def scheme_subject(scheme: Scheme) -> Subject:
    program = Program(
        str(scheme),
        Path(scheme_hasher.__file__),
        "block_keys",
        options={"scheme": str(scheme)},
        search_path=sys.path,
    )
    return Subject(
        str(scheme),
        Fields.parse(scheme.fields),
        partial(_ask_scheme, scheme),
        program if isinstance(scheme, BuiltIn) else None,
        reach=scheme.reach,
        most_restarts=FEWEST_RESTARTS,
    )


def _ask_scheme(scheme: Scheme, questions: Sequence[Question]) -> list[dict[str, Any]]:
    """A refusal is its reason alone: the line that raised it is ours, and no help to the user."""
    replies = in_this_process(partial(scheme_hasher.scheme_keys, scheme))(questions)
    for reply in replies:
        if "refused" in reply:
            reply["refused"] = re.sub(r"^\w+: | \(\S+:\d+\)$", "", reply["refused"])
    return replies


@contextmanager
def hasher_subject(
    hasher: str | KeyFunction,
    fields: Fields,
    *,
    python: str | None,
    seed: str | None,
    timeout: float | None,
) -> Iterator[Subject]:
    """A function runs in this process, with its fixtures, unless an option needs another."""
    program = _named_program(hasher) if isinstance(hasher, str) else _program_of(hasher)
    if not isinstance(hasher, str) and (python, seed, timeout) == (None, None, None):
        code = getattr(hasher, "__code__", None)
        source = Location(code.co_filename, code.co_firstlineno) if code else None
        name = program.label if program else getattr(hasher, "__qualname__", "the function")
        literals = source_literals(Path(source.file)) if source else []
        yield Subject(
            name, fields, in_this_process(hasher), program, source=source, literals=literals
        )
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


def _named_program(spec: str) -> Program:
    file, _, function = spec.rpartition(":")
    if not (file and function):
        raise InputError(f"--hasher takes FILE.py:FUNCTION, such as {spec.rstrip(':')}:block_keys")
    if not Path(file).is_file():
        raise InputError(f"--hasher {file}: no such file")
    return Program(spec, Path(file), function)


def _program_of(function: KeyFunction) -> Program | None:
    module, name = sys.modules.get(function.__module__), getattr(function, "__qualname__", "")
    file = getattr(module, "__file__", None)
    # Importing a script would run it again, and that may well call `check`.
    if not (file and inspect.isfunction(function)) or function.__module__ == "__main__":
        return None
    if getattr(module, name, None) is not function:
        return None
    return Program(f"{Path(file).name}:{name}", Path(file), name, search_path=sys.path)
