"""The SARIF document: one run, with every rule and a located result for each finding."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from kvaudit.core.findings import RULES, Finding, Severity
from kvaudit.core.request import Location
from kvaudit.report import manual
from kvaudit.report.rules import GUIDES, INCONCLUSIVE
from kvaudit.report.run import Result, Run, details, notes, release, untested, waived
from kvaudit.report.sarif import identity
from kvaudit.report.terminal import printable

Json = dict[str, Any]

SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
# As many as GitHub shows. It refuses a whole upload that is far over them.
MOST_RESULTS = 5000
MOST_LOCATIONS = 100

LEVELS: dict[Severity, str] = {"high": "error", "medium": "warning", "low": "note"}
SCORES: dict[Severity, str] = {"high": "8.0", "medium": "5.0", "low": "2.0"}
WAIVER = {"kind": "external", "status": "accepted", "justification": "Waived with --waive."}


def dumps(result: Result, run: Run) -> str:
    root = identity.repository()
    invocation: Json = {
        "executionSuccessful": not result.doubts,
        "toolExecutionNotifications": list(_notifications(result)),
    }
    if run.fail_on:
        invocation["exitCode"] = result.exit_code(run.fail_on)
    driver: Json = {"name": "kvaudit"}
    if version := release():
        driver["version"] = version
    driver["rules"] = list(map(_rule, GUIDES))
    analysis = {
        "tool": {"driver": driver},
        "automationDetails": {"id": identity.category(result, root)},
        "originalUriBaseIds": {identity.FILESYSTEM: {"uri": "file:///"}},
        "invocations": [invocation],
        "results": list(islice(_results(result, root), MOST_RESULTS)),
        "properties": {"verdict": result.verdict},
    }
    return json.dumps({"$schema": SCHEMA, "version": "2.1.0", "runs": [analysis]}, indent=2) + "\n"


def _rule(name: str) -> Json:
    guide, severity = GUIDES[name], RULES.get(name)
    rule: Json = {
        "id": name,
        "name": name.title().replace("-", ""),
        "shortDescription": {"text": guide.summary},
        "fullDescription": {"text": guide.meaning},
        "help": {"text": manual.as_text(name), "markdown": manual.as_markdown(name)},
        "defaultConfiguration": {"level": _level(name)},
    }
    if severity:
        score = SCORES[severity]
        rule["properties"] = {"tags": ["security"], "security-severity": score, "precision": "high"}
    return rule


def _level(rule: str) -> str:
    return LEVELS[RULES.get(rule, "high")]


def _notifications(result: Result) -> Iterator[Json]:
    remarks = [("error", doubt) for doubt in result.doubts]
    if (total := len(result.findings) + len(waived(result))) > MOST_RESULTS:
        cut = f"These are the first {MOST_RESULTS:,} of {total:,} findings."
        remarks.append(("warning", f"{cut} --format json lists them all."))
    remarks += (("note", f"Not tested: {gap}") for gap in untested(result))
    remarks += (("note", note) for note in notes(result))
    return ({"level": level, "message": _message([text])} for level, text in remarks)


def _results(result: Result, root: Path) -> Iterator[Json]:
    home = identity.home(result, root)
    # SARIF wants the property on every result or on none.
    unwaived: Json = {"suppressions": []} if waived(result) else {}
    if result.verdict == "inconclusive":
        # Viewers show a run without results as clean, whatever its invocation says.
        yield _result(INCONCLUSIVE, result.doubts, f"{INCONCLUSIVE}:1", [home], root) | unwaived
    findings = (*result.findings, *waived(result))
    for number, fingerprint in enumerate(identity.fingerprints(findings)):
        finding = findings[number]
        places = [at for at in dict.fromkeys(finding.locations) if at.file and at.line] or [home]
        entry = _result(finding.rule, details(finding), fingerprint, places, root)
        entry |= unwaived if number < len(result.findings) else {"suppressions": [WAIVER]}
        yield entry | {"properties": _properties(finding)}


def _result(
    rule: str, lines: Iterable[str], fingerprint: str, places: list[Location], root: Path
) -> Json:
    first, *others = (_location(place, root) for place in places[:MOST_LOCATIONS])
    return {
        "ruleId": rule,
        "ruleIndex": list(GUIDES).index(rule),
        "level": _level(rule),
        "message": _message(lines),
        "locations": [first],
        "relatedLocations": [{"id": n, **other} for n, other in enumerate(others, start=1)],
        "partialFingerprints": {"primaryLocationLineHash": fingerprint},
    }


def _location(place: Location, root: Path) -> Json:
    file = identity.artifact(place.file, root)
    return {"physicalLocation": {"artifactLocation": file, "region": {"startLine": place.line}}}


def _message(lines: Iterable[str]) -> Json:
    """Escaped, since in SARIF `{0}` is a placeholder and `[name](uri)` is a link."""
    text = "\n".join(map(printable, lines))
    return {"text": text.replace("{", "{{").replace("}", "}}").replace("](", "\\](")}


def _properties(finding: Finding) -> Json:
    known = {
        "scheme": finding.scheme,
        "impact": finding.impact,
        "entries": finding.entries,
        "fields": finding.fields,
        "example": finding.example and asdict(finding.example),
    }
    return {name: value for name, value in known.items() if value}
