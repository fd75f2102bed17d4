"""What a journal records about its command: two digests that identify it, and its report.

Released versions wrote these, and their interrupted runs must still resume. So every field name,
and the order and spelling of all that is digested, is frozen here and follows no other type.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, TypedDict

import msgspec

from kvaudit.core.errors import InputError
from kvaudit.core.findings import RULES, Finding
from kvaudit.core.request import Location
from kvaudit.core.results import Recomputed, ScanResult, SchemeSummary
from kvaudit.files.walk import walk
from kvaudit.migration.journal import Header

_MAX_FINDINGS = 1000
"""The worst ones are kept. The header is one line, and a line's length is limited."""
_CONCEALED = "This finding was recorded with --reveal, and is shown only with it."

_PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class RunSettings:
    """The options that decide a run's result, apart from the contents of the files they name."""

    from_scheme: str | None = None
    to_scheme: str | None = None
    block_size: int | None = None
    adapter_paths: Mapping[str, str] = field(default_factory=dict)
    fields: Mapping[str, str] = field(default_factory=dict)
    skip_bad_lines: bool = False
    tokenizer: _PathLike | None = None
    chat_template: _PathLike | None = None
    only: str | None = None
    min_coverage: float = 0.95
    like: _PathLike | None = None
    same_layout: bool = False
    model: _PathLike | None = None
    engine: str | None = None
    new_adapter_paths: Mapping[str, str] = field(default_factory=dict)
    model_name: str | None = None

    def command_digest(self, intent: object) -> str:
        moved = [sorted(self.new_adapter_paths.items())] if self.new_adapter_paths else []
        named = filter(None, [self.model_name])
        return _digest(intent, self.to_scheme, self.only, str(self.like), *moved, *named)

    def inputs_digest(self, file_versions: Sequence[object]) -> str:
        settings = [
            *(self.from_scheme, self.to_scheme, self.block_size, self.adapter_paths, self.fields),
            *(self.skip_bad_lines, self.tokenizer, self.chat_template, self.only),
            *(self.min_coverage, self.like, self.same_layout, self.model),
            None,  # --sample, which no command that writes takes
        ]
        # Later options count only when they are set, so that older journals still match.
        settings += filter(None, (self.engine, self.new_adapter_paths))
        return _digest(settings, *file_versions)

    def as_on_command_line(self) -> RunSettings:
        """A digest tells a `str` from a `Path`. These are the types that the first release used."""
        return replace(
            self,
            tokenizer=self.tokenizer and os.fspath(self.tokenizer),
            model=self.model and os.fspath(self.model),
            chat_template=self.chat_template and Path(self.chat_template),
            like=self.like and Path(self.like),
        )


class RunFingerprint:
    """Recognises the journal of an earlier run of the same command.

    `intent` is the command's name, and for `invalidate` what it selects. `evidence` lists the
    files of `--requests`, `--events`, `--prompts` and `--salt-file`, in that order.
    """

    def __init__(self, intent: object, settings: RunSettings, evidence: Sequence[Path]) -> None:
        weights = [settings.model, *settings.adapter_paths.values()] if settings.model else []
        others = [settings.chat_template, settings.like, *filter(os.path.isdir, weights)]
        versions = [_version_of(Path(path)) for path in (*evidence, *others) if path]
        spellings = settings.as_on_command_line(), settings  # the second is a Python caller's
        self._commands = [each.command_digest(intent) for each in spellings]
        self._inputs = [each.inputs_digest(versions) for each in spellings]

    def same_command(self, header: Header) -> bool:
        return header.command in self._commands

    def same_inputs(self, header: Header) -> bool:
        return header.evidence in self._inputs

    def header(self, result: ScanResult, *, reveal: bool) -> Header:
        kept = replace(result, findings=result.findings[:_MAX_FINDINGS])
        report = msgspec.to_builtins(msgspec.convert(kept, _Report, from_attributes=True))
        return Header(self._commands[0], self._inputs[0], report, reveal)


def _digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()


def _version_of(path: Path) -> object:
    if str(path) != "-" and os.path.isdir(path):
        return [(file.name, _version_of_file(path / file.name)) for file in walk(path)]
    return _version_of_file(path)


def _version_of_file(path: Path) -> object:
    if str(path) == "-" or not os.path.isfile(path):
        return os.urandom(16)  # a pipe may hold other data each time, so it never matches
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class _Entries(TypedDict):
    total: int
    sound: int
    shared: int
    tainted: int
    unknown: int
    damaged: int


class _Actions(TypedDict):
    keep: int
    rekey: int
    invalidate: int


class _Finding(msgspec.Struct):
    rule: str
    scheme: str | None
    message: str
    locations: tuple[tuple[str, int], ...] = ()
    namespaces: tuple[str, ...] = ()
    impact: Literal["wrong output", "leak", "misrouting"] | None = None
    entries: int = 0
    pattern: str | None = None
    cause: str | None = None
    fields: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.rule not in RULES:
            raise ValueError("unknown rule")

    def restored(self) -> Finding:
        return Finding(
            rule=self.rule,
            scheme=self.scheme,
            message=self.message,
            locations=tuple(Location(*place) for place in self.locations),
            namespaces=self.namespaces,
            impact=self.impact,
            entries=self.entries,
            pattern=self.pattern,
            cause=self.cause,
            fields=self.fields,
        )


class _SchemeSummary(msgspec.Struct):
    scheme: str
    colliding: int
    order_sensitive: int


class _Recomputed(msgspec.Struct):
    model: str
    right: int = 0
    wrong: int = 0
    unchecked: dict[str, int] = {}


class _Report(msgspec.Struct):
    """Version 1 of the report. A field may be added only with a default."""

    command: str
    target: str
    kind: Literal["snapshot", "store"]
    from_scheme: str | None
    to_scheme: str | None
    block_size: int | None
    entries: _Entries
    actions: _Actions
    findings: tuple[_Finding, ...]
    requests: int
    namespaces: int
    schemes: tuple[_SchemeSummary, ...] = ()
    doubts: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    needs_trust: bool = False
    can_migrate: bool = True
    unattributed: int | None = None
    recomputed: _Recomputed | None = None
    obstacles: tuple[str, ...] = ()
    prompts: int | None = None


def recorded_result(header: Header, target: str, *, reveal: bool) -> ScanResult:
    """The result of the run that wrote the header. `target` is where the cache is now."""
    try:
        report = msgspec.convert(header.report, _Report)
    except msgspec.ValidationError:
        raise InputError(f"{target}: its journal holds no valid report") from None
    if header.reveals and not reveal:
        report.findings = tuple(
            _Finding(f.rule, f.scheme, _CONCEALED, cause="concealed") for f in report.findings
        )
        report.notes = ()
    model = report.recomputed
    return ScanResult(
        command=report.command,
        target=target,
        kind=report.kind,
        from_scheme=report.from_scheme,
        to_scheme=report.to_scheme,
        block_size=report.block_size,
        entries=msgspec.to_builtins(report.entries),
        actions=msgspec.to_builtins(report.actions),
        findings=tuple(finding.restored() for finding in report.findings),
        requests=report.requests,
        namespaces=report.namespaces,
        schemes=tuple(
            SchemeSummary(s.scheme, s.colliding, s.order_sensitive) for s in report.schemes
        ),
        doubts=report.doubts,
        notes=report.notes,
        needs_trust=report.needs_trust,
        can_migrate=report.can_migrate,
        unattributed=report.unattributed,
        written=target,
        in_place=True,
        recomputed=Recomputed(model.model, model.right, model.wrong, model.unchecked)
        if model
        else None,
        obstacles=report.obstacles,
        prompts=report.prompts,
    )
