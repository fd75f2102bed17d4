"""The JSON report. Within one `schema`, fields are added and never removed or changed."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import Any

from kvaudit.core.findings import Finding
from kvaudit.core.result import ScanResult

SCHEMA = 1


def dumps(result: ScanResult) -> str:
    return json.dumps(document(result), indent=2) + "\n"


def document(result: ScanResult) -> dict[str, Any]:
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
        "requests": result.requests,
        "namespaces": result.namespaces,
        "schemes": [asdict(summary) for summary in result.schemes],
        "findings": [finding_document(finding) for finding in result.findings],
        "doubts": list(result.doubts),
        "notes": list(result.notes),
        "needs_trust_log": result.needs_trust,
        "written": result.written,
    }


def finding_document(finding: Finding) -> dict[str, Any]:
    return {
        "rule": finding.rule,
        "severity": finding.severity,
        "scheme": finding.scheme,
        "message": finding.message,
        "locations": [str(location) for location in finding.locations],
        "namespaces": list(finding.namespaces),
        "impact": finding.impact,
        "entries": finding.entries,
    }
