"""An installed engine as the subject of `check`, and the built-in schemes that give its keys."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from importlib import import_module
from itertools import product
from pathlib import Path

from kvaudit.core.errors import InputError
from kvaudit.core.scheme import Scheme
from kvaudit.engines.catalog import all_engines, candidates, get_engine, get_scheme
from kvaudit.engines.row import Installed
from kvaudit.engines.scheme_hasher import scheme_keys
from kvaudit.probes.fields import Fields, Record
from kvaudit.probes.subject import Answer, Process, Program, Question, Subject
from kvaudit.schemes.spec import did_you_mean, parse_options

IMPORT_TIMEOUT = 300.0
"""An engine takes a minute to import on a cold disk, and may then compile its hash."""
OFFLINE = {"DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1"}

_TOKENS = [0, 7, 23, 24, 255, 256, 65_535, 65_536, 151_643, *range(1000, 1031)]
"""Covers every width that pickle or CBOR gives to a token of a real vocabulary."""
_SEVERAL: Record = {
    "tags": {"user": "alice", "region": "eu"},
    "mm": [{"id": "a1" * 32, "offset": 1, "length": 5}, {"id": "b2", "offset": 7, "length": 12}],
}


@contextmanager
def installed_subject(
    spec: str, *, python: str, seed: str | None, timeout: float | None
) -> Iterator[tuple[Subject, tuple[str, ...]]]:
    """Starts `ENGINE[:option=value,...]` under `python`.

    Yields it with the built-in schemes that give the same keys, newest first.
    """
    engine, installed, options = _parse(spec, seed)
    # Where the installer wrote no bytecode, every restart would compile the engine again.
    bytecode = {"PYTHONDONTWRITEBYTECODE": os.getenv("PYTHONDONTWRITEBYTECODE", "")}
    program = Program(
        label=engine,
        file=Path(inspect.getfile(import_module(installed.module))),
        function="block_keys",
        python=python,
        seed=options.pop("seed", None),
        timeout=IMPORT_TIMEOUT if timeout is None else timeout,
        options=options,
        environment={**OFFLINE, **installed.environment, **bytecode},
    )
    with closing(Process(program)) as process:
        facts = process.facts
        fields = Fields.parse(facts.get("fields") or candidates(engine, "storage")[0].fields)
        name = f"{engine} {facts['release']}"
        subject = Subject(name, fields, process.exchange, program, facts["reach"])
        subject.untested = facts.get("untested", ())
        yield subject, tuple(map(str, _equal_schemes(engine, subject, program, facts)))


def _parse(spec: str, seed: str | None) -> tuple[str, Installed, dict[str, str]]:
    engine, _, text = spec.strip().partition(":")
    known = {each.name: each.installed for each in all_engines() if each.installed}
    if engine not in known:
        hint = did_you_mean(engine, known)
        raise InputError(f"--installed takes one of {', '.join(known)}, not {engine!r}.{hint}")
    options = parse_options(text, (*known[engine].options, "seed"), engine)
    if seed is not None and options.setdefault("seed", seed) != seed:
        raise InputError(f"{engine}: seed is set twice")
    if "seed" in options and not _is_hash_seed(options["seed"]):
        raise InputError(f"{engine}: seed sets PYTHONHASHSEED: give a number below 2^32, or random")
    return engine, known[engine], options


def _is_hash_seed(text: str) -> bool:
    return text == "random" or bool(re.fullmatch("[0-9]{1,10}", text) and int(text) < 2**32)


def _equal_schemes(
    engine: str, subject: Subject, program: Program, facts: Mapping[str, str]
) -> list[Scheme]:
    """The schemes that give the engine's keys, with as few options set as possible.

    If the engine's root is random, the schemes are given that root for the comparison.
    """
    questions = _questions(subject.fields)
    special = (scope for scheme in candidates(engine) for scope in scheme.special_scopes)
    questions += [({"tokens": _TOKENS, **scope}, 4) for scope in special]
    answers, kind = subject.ask(questions), facts.get("kind", "storage")

    def schemes(**settings: str | None) -> Iterator[Scheme]:
        return _generations(engine, kind, {"algo": facts.get("algo"), **settings})

    def equal(**settings: str | None) -> list[Scheme]:
        return [scheme for scheme in schemes(**settings) if _agrees(scheme, questions, answers)]

    seeds = (program.seed, None, *(guess.get("seed") for guess in get_engine(engine).guesses))
    for python, seed in dict.fromkeys(product((None, facts.get("python")), seeds)):
        if found := equal(seed=seed, python=python):
            return found

    found = equal(root=facts["root"]) if "root" in facts else []
    if found and _has_random_root(program, facts["root"]):
        names = {scheme.name for scheme in found}
        for seed in None, "random":
            if drawing := [s for s in schemes(seed=seed) if s.unstable and s.name in names]:
                return drawing
    return found


def _has_random_root(program: Program, root: str) -> bool:
    with closing(Process(program)) as second:
        return bool(second.facts["root"] != root)


def _generations(engine: str, kind: str, settings: Mapping[str, str | None]) -> Iterator[Scheme]:
    """Newest first, each with those of `settings` that it has options for."""
    for row in reversed(get_engine(engine).generations):
        values = ((option.name, settings.get(option.name)) for option in row.options)
        text = ",".join(f"{name}={value}" for name, value in values if value is not None)
        if row.kind == kind:
            with suppress(InputError):  # It has no such algorithm.
                yield get_scheme(f"{row.name}:{text}")


def _questions(fields: Fields) -> list[Question]:
    """Requests with no field, with each field alone, and with all fields."""
    scopes = [fields.samples(names) for names in ((), *fields.units, fields.kinds)]
    scopes.append({name: _SEVERAL.get(name, value) for name, value in scopes[-1].items()})
    return [({"tokens": _TOKENS, **scope}, size) for scope in scopes for size in (4, 16)]


def _agrees(scheme: Scheme, questions: Sequence[Question], answers: Sequence[Answer]) -> bool:
    for (record, block_size), answer in zip(questions, answers, strict=True):
        try:
            keys = scheme_keys(scheme, record, block_size)
        except ValueError:
            keys = []
        if keys != list(answer.keys):
            return False
    return True
