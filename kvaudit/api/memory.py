"""What a journal remembers of its command: enough to know it again, and to report as it would."""

from __future__ import annotations

import dataclasses
import hashlib
import os
from dataclasses import replace
from pathlib import Path

import msgspec

from kvaudit.api.options import Options
from kvaudit.api.summary import STATUS_ORDER
from kvaudit.core.entries import Action
from kvaudit.core.errors import InputError
from kvaudit.core.findings import RULES, Finding
from kvaudit.core.result import ScanResult
from kvaudit.files.walk import walk
from kvaudit.migration.journal import Header

_FINDINGS_KEPT = 1000
"""The worst ones. The header is one line, and a line has a limit."""
_CONCEALED = "This finding was recorded with --reveal, and is shown only with it."
_IMMATERIAL = {
    *("requests", "events", "prompts", "salt_files"),  # these count by their files' status
    *("entries", "reveal", "pictures", "jobs", "executor", "scheduler", "device"),
}
_ADDED_LATER = ("engine", "new_adapter_paths")
"""These count only when set, so that the digests in older journals still match."""


class Memory:
    """`intent` is all that decides what the command does, beside its options."""

    def __init__(self, intent: object, options: Options) -> None:
        self._reveals = options.reveal
        moved = [sorted(options.new_adapter_paths.items())] if options.new_adapter_paths else []
        self._command = _digest(intent, options.to_scheme, options.only, str(options.like), *moved)
        names = (field.name for field in dataclasses.fields(options))
        values = ((name, getattr(options, name)) for name in names if name not in _IMMATERIAL)
        settings = [value for name, value in values if value or name not in _ADDED_LATER]
        files = [*options.inputs, *([Path(options.like)] if options.like else [])]
        self._evidence = _digest(settings, *map(_version_of, files + options.weights))

    def header(self, result: ScanResult) -> Header:
        kept = replace(result, findings=result.findings[:_FINDINGS_KEPT], pictures=None)
        report = msgspec.to_builtins(kept)
        return Header(self._command, self._evidence, report, self._reveals)

    def has_command(self, header: Header) -> bool:
        return header.command == self._command

    def has_evidence(self, header: Header) -> bool:
        return header.evidence == self._evidence

    def report(self, header: Header, root: Path) -> ScanResult:
        try:
            result = msgspec.convert(header.report, ScanResult)
        except msgspec.ValidationError:
            result = None
        if result is None or not _is_complete(result):
            raise InputError(f"{root}: its journal holds no valid report")
        if header.reveals and not self._reveals:
            findings = tuple(Finding(f.rule, f.scheme, _CONCEALED) for f in result.findings)
            result = replace(result, findings=findings, notes=())
        return replace(result, target=str(root), written=str(root))


def _is_complete(result: ScanResult) -> bool:
    return (
        result.entries.keys() == {"total", *STATUS_ORDER}
        and result.actions.keys() == {action.name.lower() for action in Action}
        and all(finding.rule in RULES for finding in result.findings)
    )


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()


def _version_of(path: Path) -> object:
    """A pipe cannot show that it is as it was, so it never is."""
    if str(path) != "-" and os.path.isdir(path):
        return [(file.name, _version_of_file(path / file.name)) for file in walk(path)]
    return _version_of_file(path)


def _version_of_file(path: Path) -> object:
    if str(path) == "-" or not os.path.isfile(path):
        return os.urandom(16)
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
