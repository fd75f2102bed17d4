"""The JSON report. Within one `schema`, fields are added and never removed or changed."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any

import msgspec

from kvaudit.core.entries import Action, Status
from kvaudit.core.findings import Finding
from kvaudit.core.results import CheckResult, Exposure, Recomputed, ScanResult
from kvaudit.report.common import Result, Run

SCHEMA = 1


def dumps(result: Result, run: Run) -> str:
    document = _check(result) if isinstance(result, CheckResult) else _scan(result)
    return json.dumps(_as_unicode(document), indent=2) + "\n"


def _as_unicode(value: Any) -> Any:
    """Escapes the lone surrogates of a file name that is not UTF-8: strict parsers refuse them."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_as_unicode(name): _as_unicode(each) for name, each in value.items()}
    return list(map(_as_unicode, value)) if isinstance(value, list | tuple) else value


def _scan(result: ScanResult) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "command": result.command,
        "target": result.target,
        "kind": result.kind,
        "verdict": result.verdict,
        "from": result.from_scheme,
        "to": result.to_scheme,
        "block_size": result.block_size,
        "entries": dict(result.entries),
        "actions": dict(result.actions),
        "coverage": result.coverage,
        "recomputed": _recomputed(result.recomputed) if result.recomputed else None,
        "requests": result.requests,
        "namespaces": result.namespaces,
        "schemes": [asdict(summary) for summary in result.schemes],
        "findings": [_finding(finding) for finding in result.findings],
        "exposures": None if result.exposures is None else list(map(_exposure, result.exposures)),
        "doubts": list(result.doubts),
        "notes": list(result.notes),
        "obstacles": list(result.obstacles),
        "needs_trust_log": result.needs_trust,
        "inventory": msgspec.to_builtins(result.inventory),
        "unattributed": result.unattributed,
        "written": result.written,
        "in_place": result.in_place,
    }


def _exposure(exposure: Exposure) -> dict[str, Any]:
    first, last = msgspec.to_builtins((exposure.first, exposure.last))
    places = [str(location) for location in exposure.locations]
    return vars(exposure) | {"first": first, "last": last, "locations": places}


def _recomputed(recomputed: Recomputed) -> dict[str, Any]:
    return asdict(recomputed) | {"checked": recomputed.checked}


def _check(result: CheckResult) -> dict[str, Any]:
    return {
        "schema": SCHEMA,
        "command": "check",
        "verdict": result.verdict,
        "from": result.subject,
        "to": None,
        "block_size": result.block_size or None,
        "entries": {"total": 0} | {status.name.lower(): 0 for status in Status},
        "actions": {action.name.lower(): 0 for action in Action},
        "source": str(result.source) if result.source else None,
        "equals": result.equals,
        "requests": result.requests,
        "table": {field: dict(row) for field, row in result.table.items()},
        "routes": [asdict(route) for route in result.routes],
        "findings": [_finding(finding) for finding in result.findings],
        "waived": [_finding(finding) for finding in result.waived],
        "stale_waivers": list(result.stale_waivers),
        "untested": list(result.untested),
        "doubts": list(result.doubts),
        "notes": list(result.notes),
    } | ({"against": result.against} if result.against else {})


def _finding(finding: Finding) -> dict[str, Any]:
    shown = {"commands": finding.commands, "values": finding.values}
    return {
        "rule": finding.rule,
        "severity": finding.severity,
        "scheme": finding.scheme,
        "message": finding.message,
        "locations": [str(location) for location in finding.locations],
        "namespaces": list(finding.namespaces),
        "impact": finding.impact,
        "entries": finding.entries,
        "fields": list(finding.fields),
        "example": asdict(finding.example) if finding.example else None,
    } | {name: list(lines) for name, lines in shown.items() if lines}
