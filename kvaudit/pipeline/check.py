"""`check`: probes a built-in scheme, a hasher or an installed engine before a release."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from kvaudit.core.findings import Finding, worst_first
from kvaudit.core.results import CheckResult
from kvaudit.core.scheme import Scheme
from kvaudit.engines import scheme_hasher
from kvaudit.engines.catalog import get_scheme
from kvaudit.pipeline.installed import installed_subject
from kvaudit.pipeline.options import CheckOptions, names
from kvaudit.probes.examiner import Examiner
from kvaudit.probes.fields import Fields
from kvaudit.probes.hasher import find_python, hasher_subject
from kvaudit.probes.kit import ProbeKit
from kvaudit.probes.lock import LockFile
from kvaudit.probes.scoreboard import Scoreboard, Waiver, waive
from kvaudit.probes.subject import (
    FEWEST_RESTARTS,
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
    with _open(options) as opened:
        subject = opened.subject
        kit = ProbeKit(subject.fields, options.block_size, subject.reach, subject.literals)
        board = Examiner(subject, kit).run()
        notes = lock_file.compare_or_update(subject, kit, board) if lock_file else []
    return _result(opened, options.block_size, board, waivers, notes)


@contextmanager
def _open(options: CheckOptions) -> Iterator[_Opened]:
    scheme, python, seed, timeout = options.scheme, options.python, options.seed, options.timeout
    if scheme is not None:
        chosen = get_scheme(scheme) if isinstance(scheme, str) else scheme
        notes = [f"{chosen.warning}."] if chosen.warning else []
        yield _Opened(_scheme_subject(chosen), notes, chosen.untested)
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
        with hasher_subject(hasher, fields, python=python, seed=seed, timeout=timeout) as subject:
            yield _Opened(subject)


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
