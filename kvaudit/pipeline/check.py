"""`check`: probes a built-in scheme, a hasher, an installed engine or a digest function."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from kvaudit.core.errors import InputError
from kvaudit.core.findings import Finding, worst_first
from kvaudit.core.results import CheckResult
from kvaudit.core.scheme import Scheme
from kvaudit.engines import scheme_hasher
from kvaudit.engines.catalog import get_scheme
from kvaudit.pipeline.installed import installed_subject
from kvaudit.pipeline.options import CheckOptions, names
from kvaudit.probes.digests import REQUIREMENTS, DigestExaminer
from kvaudit.probes.examiner import Examiner
from kvaudit.probes.fields import Fields, Record
from kvaudit.probes.hasher import DigestFunction, KeyFunction, find_python, hasher_subject
from kvaudit.probes.kit import ProbeKit
from kvaudit.probes.lock import LockFile
from kvaudit.probes.scoreboard import Scoreboard, Waiver, waive
from kvaudit.probes.subject import (
    FEWEST_RESTARTS,
    Exchange,
    Program,
    Question,
    Subject,
    in_this_process,
)
from kvaudit.schemes.table import BuiltIn


class _Opened(NamedTuple):
    """A subject, and what the report says about it besides the outcome of the probes."""

    subject: Subject
    notes: Sequence[str] = ()
    untested: Sequence[str] = ()
    equals: tuple[str, ...] | None = None


def check_keys(options: CheckOptions) -> CheckResult:
    waivers = [Waiver.parse(text) for text in names(options.waive)]
    lock = options.lock
    lock_file = None if lock is None else LockFile(Path(lock), update=options.update_lock)
    with _open(options) as opened, _open_against(options, opened.subject.fields) as against:
        subject = opened.subject
        kit = ProbeKit(subject.fields, options.block_size, subject.reach, subject.literals)
        other, notes = (against.subject, list(against.notes)) if against else (None, [])
        if other:
            kit = replace(kit, literals=[*dict.fromkeys((*subject.literals, *other.literals))])
        board = Examiner(subject, kit, other).run()
        notes += lock_file.compare_or_update(subject, kit, board) if lock_file else []
    result = _result(opened, options.block_size, board, waivers, notes)
    return replace(result, against=other.name if other else None)


def check_digest(options: CheckOptions) -> CheckResult:
    waivers = [Waiver.parse(text) for text in names(options.waive)]
    assert options.digest is not None
    with _function(options.digest, Fields({}), "--digest", options) as subject:
        examiner = DigestExaminer(subject)
        board = examiner.run()
    result = _result(_Opened(subject), 0, board, waivers, examiner.notes)
    return replace(result, requirements=REQUIREMENTS)


@contextmanager
def _open(options: CheckOptions) -> Iterator[_Opened]:
    scheme, python, seed, timeout = options.scheme, options.python, options.seed, options.timeout
    if scheme is not None:
        yield _open_scheme(scheme)
    elif options.installed is not None:
        engine = installed_subject(
            options.installed, python=find_python(python), seed=seed, timeout=timeout
        )
        with engine as (subject, equals):
            untested = get_scheme(equals[0]).untested if equals else ()
            yield _Opened(subject, untested=untested, equals=equals)
    else:
        hasher, fields = options.hasher, Fields.parse(options.fields or "")
        assert hasher is not None
        with _function(hasher, fields, "--hasher", options) as subject:
            yield _Opened(subject)


@contextmanager
def _open_against(options: CheckOptions, fields: Fields) -> Iterator[_Opened | None]:
    against = options.against
    if against is None:
        yield None
    elif callable(against) or (isinstance(against, str) and options.against_file):
        with _function(against, fields, "--against", options) as subject:
            yield _Opened(subject)
    else:
        try:
            opened = _open_scheme(against)
        except InputError as error:
            raise InputError(f"--against takes FILE.py:FUNCTION or a scheme: {error}") from None
        opened.subject.exchange = _with_whole_adapters(opened.subject, fields)
        yield opened


def _with_whole_adapters(scheme: Subject, given: Fields) -> Exchange:
    """Makes up the adapter fields that the scheme needs and the subject lacks, one for one."""
    exchange, kinds = scheme.exchange, scheme.fields.kinds
    lacking = [name for name in scheme.fields.adapter if name not in given.kinds]

    def whole(request: Record) -> Record:
        adapter = [request[name] for name in given.adapter if name in request]
        number = 1 + xxh3_64_intdigest(ascii(adapter).encode()) // 4
        made_up = {name: number if kinds[name] == "int" else f"{number:x}" for name in lacking}
        return request | made_up if adapter else request

    return lambda questions: exchange([(whole(request), size) for request, size in questions])


def _function(
    function: str | KeyFunction | DigestFunction, fields: Fields, flag: str, options: CheckOptions
) -> AbstractContextManager[Subject]:
    python, seed, timeout = options.python, options.seed, options.timeout
    return hasher_subject(function, fields, flag=flag, python=python, seed=seed, timeout=timeout)


def _open_scheme(scheme: str | Scheme) -> _Opened:
    chosen = get_scheme(scheme) if isinstance(scheme, str) else scheme
    notes = [f"{chosen.warning}."] if chosen.warning else []
    return _Opened(_scheme_subject(chosen), notes, chosen.untested)


def _scheme_subject(scheme: Scheme) -> Subject:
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
        routes_only=scheme.kind == "router",
        stored_name=partial(scheme_hasher.stored_name, scheme),
    )


def _ask_scheme(scheme: Scheme, questions: Sequence[Question]) -> list[dict[str, Any]]:
    """Strips the exception type and our source line from a refusal, since users need neither."""
    replies = in_this_process(partial(scheme_hasher.scheme_keys, scheme))(questions)
    for reply in replies:
        if "refused" in reply:
            reply["refused"] = re.sub(r"^\w+: | \(\S+:\d+\)$", "", reply["refused"])
    return replies


def _result(
    opened: _Opened, block_size: int, board: Scoreboard, waivers: list[Waiver], notes: list[str]
) -> CheckResult:
    subject, found = opened.subject, list(board.findings.values())
    waived, stale = waive(waivers, found)
    source = (subject.source,) if subject.source else ()

    def located(findings: Iterable[Finding]) -> tuple[Finding, ...]:
        return worst_first(replace(each, locations=each.locations or source) for each in findings)

    return CheckResult(
        subject=subject.name,
        source=subject.source,
        block_size=block_size,
        table=board.table(waived),
        requests=subject.asked,
        findings=located(finding for finding in found if finding not in waived),
        waived=located(waived),
        stale_waivers=tuple(stale),
        untested=(*board.untested.values(), *opened.untested),
        doubts=tuple(board.doubts.values()),
        notes=(*opened.notes, *notes),
        equals=opened.equals,
    )
