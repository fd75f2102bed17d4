"""`check`: probes a built-in scheme, a hasher or an installed engine before a release."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from kvaudit.core.errors import InputError
from kvaudit.core.findings import worst_first
from kvaudit.core.results import CheckResult
from kvaudit.core.scheme import Scheme
from kvaudit.engines.catalog import get_scheme
from kvaudit.files.output import check_output, write_output
from kvaudit.pipeline.installed import installed_subject
from kvaudit.pipeline.options import PathLike
from kvaudit.probes import scheme_hasher
from kvaudit.probes.examiner import Examiner
from kvaudit.probes.fields import Fields
from kvaudit.probes.hasher import KeyFunction as KeyFunction
from kvaudit.probes.hasher import find_python, hasher_subject
from kvaudit.probes.kit import Kit
from kvaudit.probes.lock import Lock
from kvaudit.probes.scoreboard import Sheet, Waiver
from kvaudit.probes.subject import (
    FEWEST_RESTARTS,
    Program,
    Question,
    Subject,
    in_this_process,
)
from kvaudit.schemes.table import BuiltIn

BLOCK_SIZES = range(4, 1025)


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


def check(
    scheme: str | Scheme | None = None,
    *,
    hasher: str | KeyFunction | None = None,
    fields: str | Iterable[str] | None = None,
    installed: str | None = None,
    python: str | None = None,
    seed: str | None = None,
    timeout: float | None = None,
    block_size: int = 16,
    lock: PathLike | None = None,
    update_lock: bool = False,
    waive: str | Iterable[str] = (),
) -> CheckResult:
    """Probes one of: a scheme, a `hasher` that takes `fields`, or an `installed` engine.

    Raises InputError if the subject crashes, hangs, returns nothing or refuses a plain request.
    """
    is_scheme = scheme is not None
    for is_wrong, complaint in (
        ([scheme, hasher, installed].count(None) != 2, "give one of SCHEME, --hasher, --installed"),
        ((hasher is None) != (fields is None), "--hasher and --fields go together"),
        (is_scheme and python is not None, "--python is for --hasher and --installed"),
        (is_scheme and seed is not None, "give a scheme's seed as SCHEME:seed=VALUE"),
        (
            timeout is not None and not 0 < timeout < 1e6,
            "--timeout is a positive number of seconds",
        ),
        (block_size not in BLOCK_SIZES, "--block-size must be between 4 and 1024"),
        (update_lock and lock is None, "--update-lock needs --lock FILE"),
    ):
        if is_wrong:
            raise InputError(complaint)
    waivers = [Waiver.parse(text) for text in ([waive] if isinstance(waive, str) else waive)]
    path = None if lock is None else Path(lock)
    locked = _open_lock(path, update_lock) if path else None

    notes: list[str] = []
    equals = None
    with ExitStack() as stack:
        if scheme is not None:
            chosen = get_scheme(scheme) if isinstance(scheme, str) else scheme
            subject = scheme_subject(chosen)
            notes += [f"{chosen.warning}."] if chosen.warning else []
        elif installed is not None:
            opened = installed_subject(
                installed, python=find_python(python), seed=seed, timeout=timeout
            )
            subject, equals = stack.enter_context(opened)
        else:
            assert hasher is not None
            parsed = Fields.parse(fields or "")
            subject = stack.enter_context(
                hasher_subject(hasher, parsed, python=python, seed=seed, timeout=timeout)
            )
        kit = Kit(subject.fields, block_size, subject.reach, subject.literals)
        sheet = Examiner(subject, kit).run()
        if path and update_lock:
            notes.append(_update_lock(path, subject, kit, sheet))
        elif path and locked:
            notes += _compare_lock(path, locked, subject, sheet)
    result = _result(subject, kit, sheet, waivers)
    known = chosen if is_scheme else get_scheme(equals[0]) if equals else None
    untested = (*result.untested, *(known.untested if known else ()))
    return replace(result, equals=equals, notes=tuple(notes), untested=untested)


def _open_lock(path: Path, update: bool) -> Lock | None:
    if not update:
        return Lock.read(path)
    check_output(path, [])
    if path.exists() and path.stat().st_size and not Lock.is_meant(path):
        raise InputError(f"{path} is not a lock file, and is left as it is")
    return None


def _update_lock(path: Path, subject: Subject, kit: Kit, sheet: Sheet) -> str:
    if any(rule == "unstable-key" for rule, _ in sheet.failed):
        sheet.doubts["lock"] = f"{path} was not written, since the keys do not repeat."
        return "Pin the keys with a seed, or make them stable, before locking them."
    write_output(path, [Lock.of(subject, kit).dumps().encode()], private=False)
    return f"Wrote {path}."


def _compare_lock(path: Path, locked: Lock, subject: Subject, sheet: Sheet) -> list[str]:
    for finding in locked.drift(subject, path):
        sheet.fail("stable", finding)
    unlocked = [name for name in subject.fields.kinds if name not in locked.fields]
    return [f"{path} has no case for {name}: --update-lock adds one." for name in unlocked]


def _result(subject: Subject, kit: Kit, sheet: Sheet, waivers: Sequence[Waiver]) -> CheckResult:
    found = list(sheet.findings.values())
    waived = [finding for finding in found if any(waiver.covers(finding) for waiver in waivers)]
    place = (subject.source,) if subject.source else ()
    standing, accepted = (
        worst_first(replace(finding, locations=finding.locations or place) for finding in some)
        for some in ([finding for finding in found if finding not in waived], waived)
    )
    return CheckResult(
        subject=subject.name,
        source=subject.source,
        block_size=kit.block_size,
        table=sheet.table(waived),
        requests=subject.asked,
        findings=standing,
        waived=accepted,
        stale_waivers=tuple(
            str(w) for w in dict.fromkeys(waivers) if not any(map(w.covers, found))
        ),
        untested=tuple(sheet.untested.values()),
        doubts=tuple(sheet.doubts.values()),
    )
