"""The lock file: a subject's keys for fixed requests, one case a line. See docs/formats.md."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from kvaudit.core.errors import InputError
from kvaudit.core.findings import Finding
from kvaudit.core.request import Location
from kvaudit.files.errors import PARSE_ERRORS, Malformed, bad_input
from kvaudit.files.fields import parse_tokens
from kvaudit.files.limits import MAX_BLOCK_SIZE
from kvaudit.files.objects import refuse_deep
from kvaudit.files.output import check_output, write_output
from kvaudit.files.text import TextInput
from kvaudit.probes.kit import ProbeKit
from kvaudit.probes.scoreboard import Scoreboard
from kvaudit.probes.stability import PLAIN, Case, by_kind, fields_of, fixed_cases
from kvaudit.probes.subject import Subject

FORMAT, VERSION = "kvaudit-lock", 1


class _Header(msgspec.Struct):
    format: str
    version: int


class _Locked(msgspec.Struct):
    kind: str
    keys: Annotated[list[str], msgspec.Meta(min_length=1)]
    request: dict[str, Any]
    name: str | None = None


class _Document(msgspec.Struct):
    block_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_BLOCK_SIZE)]
    cases: Annotated[list[_Locked], msgspec.Meta(min_length=1)]


@dataclass(frozen=True)
class Lock:
    """It stores its requests, so that a later kvaudit checks the same ones."""

    block_size: int
    cases: list[Case]
    keys: list[list[str]]
    names: list[str | None]
    """The stored name of each case's first block, if the subject had one."""
    lines: Sequence[int] = ()
    """Each case's line in the file that was read, even if that was reformatted."""

    @classmethod
    def of(cls, subject: Subject, kit: ProbeKit) -> Lock:
        cases = fixed_cases(kit)
        answers = subject.ask([(case.request, kit.block_size) for case in cases])
        kept = [(case, list(a.keys)) for case, a in zip(cases, answers, strict=True) if a.keys]
        cases = [case for case, _ in kept]
        names = [_stored_name(subject, case, kit.block_size) for case in cases]
        return cls(kit.block_size, cases, [keys for _, keys in kept], names)

    @classmethod
    def read(cls, path: Path) -> Lock:
        if not path.exists():
            raise InputError(f"{path}: no such file. Add --update-lock to create it")
        text = TextInput(path).whole()
        if conflicts := _lines(rb"(?m)^<{7}", text):
            place = Location(str(path), conflicts[0])
            raise InputError(f"{place}: has a merge conflict. Resolve it, or pass --update-lock")
        try:
            refuse_deep(text)
            header = msgspec.json.decode(text, type=_Header)
            if (header.format, header.version) != (FORMAT, VERSION):
                raise Malformed(f"not a {FORMAT} of version {VERSION}")
            document = msgspec.json.decode(text, type=_Document)
            for locked in document.cases:
                parse_tokens(locked.request.get("tokens"))
        except PARSE_ERRORS as error:
            raise bad_input(path, error) from None
        cases = [Case(locked.kind, locked.request) for locked in document.cases]
        keys = [locked.keys for locked in document.cases]
        names = [locked.name for locked in document.cases]
        return cls(document.block_size, cases, keys, names, _lines(rb'"keys"\s*:\s*\[', text))

    @staticmethod
    def is_lock_file(path: Path) -> bool:
        """True for a lock file with a merge conflict in it too."""
        return any(FORMAT.encode() in piece.data for piece in TextInput(path).pieces())

    def dumps(self) -> str:
        header = json.dumps({"format": FORMAT, "version": VERSION, "block_size": self.block_size})
        lines = (
            json.dumps(
                {"kind": case.kind, "keys": keys}
                | ({"name": name} if name else {})
                | {"request": case.request}
            )
            for case, keys, name in zip(self.cases, self.keys, self.names, strict=True)
        )
        return f'{header[:-1]}, "cases": [\n' + ",\n".join(lines) + "\n]}\n"

    @property
    def fields(self) -> tuple[str, ...]:
        return fields_of(self.cases)

    def drift(self, subject: Subject, path: Path) -> Iterator[Finding]:
        """A case with a field that the subject no longer takes counts as changed."""
        taken = {"tokens", *subject.fields.kinds}
        changed = [
            case
            for case, keys in zip(self.cases, self.keys, strict=True)
            if not taken.issuperset(case.request)
            or subject.ask([(case.request, self.block_size)])[0].keys != keys
        ]
        for kind, cases in by_kind(changed, self.cases).items():
            message = f"The keys of {kind} requests differ from {path}"
            yield self._finding(subject, path, cases, message)
        renamed = [
            (case, old, new)
            for case, old in zip(self.cases, self.names, strict=True)
            if old and case not in changed
            if (new := _stored_name(subject, case, self.block_size)) not in (None, old)
        ]
        for kind, cases in by_kind([case for case, *_ in renamed], self.cases).items():
            spellings = next(names for case, *names in renamed if case is cases[0])
            message = f"The stored names of {kind} requests differ from {path}"
            finding = self._finding(subject, path, cases, message)
            yield replace(
                finding,
                message=f"{finding.message} The keys are unchanged. One block's old and new name:",
                values=tuple(map(str, spellings)),
            )

    def gaps(self, subject: Subject, path: Path) -> Iterator[str]:
        """Notes on what the file lacks, and so cannot be compared."""
        for name in subject.fields.kinds:
            if name not in self.fields:
                yield f"{path} has no case for {name}: --update-lock adds one."
        plain = Case(PLAIN, {"tokens": self.cases[0].request["tokens"]})
        has_names = _stored_name(subject, plain, self.block_size) is not None
        if has_names and not any(self.names):
            yield f"{path} has no stored names, so only keys are compared: --update-lock adds them."
        elif any(self.names) and not has_names:
            yield f"The stored names of {subject.name} are not known, so only keys are compared."

    def _finding(self, subject: Subject, path: Path, cases: list[Case], change: str) -> Finding:
        return Finding(
            "key-drift",
            subject.name,
            f"{change}, so their stored pages become cache misses. If that is intended, say so in "
            "the release notes and pass --update-lock.",
            tuple(
                Location(str(path), line)
                for case, line in zip(self.cases, self.lines, strict=False)
                if case in cases
            ),
            fields=fields_of(cases),
        )


class LockFile:
    """`--lock` and `--update-lock`. Open it first, so that a bad file fails before the probes."""

    def __init__(self, path: Path, *, update: bool) -> None:
        self._path, self._locked = path, None if update else Lock.read(path)
        if update:
            check_output(path, [])
            if path.exists() and path.stat().st_size and not Lock.is_lock_file(path):
                raise InputError(f"{path} is not a lock file, so kvaudit will not overwrite it")

    def compare_or_update(self, subject: Subject, kit: ProbeKit, board: Scoreboard) -> list[str]:
        """Records drift on the board, and returns notes."""
        path = self._path
        if self._locked:
            for finding in self._locked.drift(subject, path):
                board.fail("stable", finding)
            return list(self._locked.gaps(subject, path))
        if any(rule == "unstable-key" for rule, _ in board.failed):
            board.doubts["lock"] = (
                f"{path} was not written, because the same request does not always get the same "
                "keys."
            )
            return ["Pin the keys with a seed, or make them stable, before locking them."]
        write_output(path, [Lock.of(subject, kit).dumps().encode()], private=False)
        return [f"Wrote {path}."]


def _stored_name(subject: Subject, case: Case, block_size: int) -> str | None:
    return subject.stored_name(case.request, block_size) if subject.stored_name else None


def _lines(pattern: bytes, text: bytes) -> list[int]:
    return [text.count(b"\n", 0, match.start()) + 1 for match in re.finditer(pattern, text)]
