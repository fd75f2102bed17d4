"""SARIF 2.1.0, within the subset and the limits of GitHub code scanning."""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from hashlib import sha256
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import quote

from kvaudit.audit.labels import NOUNS
from kvaudit.core.findings import RULES, Finding, Severity
from kvaudit.core.request import Location
from kvaudit.core.results import CheckResult
from kvaudit.core.scope import SECRET_FIELDS
from kvaudit.core.urls import is_url
from kvaudit.report.common import (
    Result,
    Run,
    command,
    details,
    notes,
    printable,
    release,
    subject,
    untested,
    waived,
)
from kvaudit.report.rules import GUIDES, INCONCLUSIVE, as_markdown, as_text
from kvaudit.stores.snapshot.manifest import MANIFEST

Json = dict[str, Any]

SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
# As many as GitHub shows. It refuses an upload that has far more.
MOST_RESULTS = 5000
MOST_LOCATIONS = 100

LEVELS: dict[Severity, str] = {"high": "error", "medium": "warning", "low": "note"}
SCORES: dict[Severity, str] = {"high": "8.0", "medium": "5.0", "low": "2.0"}
WAIVER = {"kind": "external", "status": "accepted", "justification": "Waived with --waive."}

REPOSITORY, FILESYSTEM = "%SRCROOT%", "FILESYSTEM"

_SECRET = re.compile(rf"(^| \+ )({'|'.join(NOUNS[field] for field in SECRET_FIELDS)}) .*", re.S)
_RELEASED_WORDS = {
    "short-key": "Keys have  bits, so a tenant can construct a collision.",
    "hidden-twins": "The engine holds two blocks under one hash, so the hash leaves out something "
    "that keeps them apart. The evidence does not show what: pass every request with --requests.",
    "wrong-bytes": "Entries whose bytes are missing, short or wrong: . --entries FILE names them.",
    "wrong-key": "Entries whose recorded key is not what their record hashes to: . --entries FILE "
    "names them.",
    "other-content": "Prefixes with other tokens or media share a key ( keys).",
    "unchained": "Prefixes with other tokens or media share a key ( keys). The key leaves out the "
    "blocks before its own.",
    "concealed": "This finding was recorded with --reveal, and is shown only with it.",
}
"""By `Finding.cause`, what release 0.1.0 hashed: its message without the numbers. Never edit these.

They are not shown to anyone. A cause that is newer than that release is hashed as it is.
"""


def dumps(result: Result, run: Run) -> str:
    root = _repository()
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
        "automationDetails": {"id": _category(result, root)},
        "originalUriBaseIds": {FILESYSTEM: {"uri": "file:///"}},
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
        "help": {"text": as_text(name), "markdown": as_markdown(name)},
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
    fallback = _default_location(result, root)
    # SARIF wants `suppressions` on every result or on none.
    unwaived: Json = {"suppressions": []} if waived(result) else {}
    if result.verdict == "inconclusive":
        # Viewers show a run without results as clean, whatever its invocation says.
        yield _result(INCONCLUSIVE, result.doubts, f"{INCONCLUSIVE}:1", [fallback], root) | unwaived
    findings = (*result.findings, *waived(result))
    for number, fingerprint in enumerate(_fingerprints(findings)):
        finding = findings[number]
        places = [at for at in dict.fromkeys(finding.locations) if at.file and at.line]
        entry = _result(finding.rule, details(finding), fingerprint, places or [fallback], root)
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
    file = _artifact(place.file, root)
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
        "route": finding.commands and str(finding.locations[0]),
        "example": finding.example and asdict(finding.example),
        "values": finding.values,
    }
    return {name: value for name, value in known.items() if value}


# How a code scanning service recognises a file, a run and a finding from one upload to the next


def _repository() -> Path:
    """The checkout that holds the working folder, or else that folder."""
    here = Path.cwd()
    return next((f for f in (here, *here.parents) if os.path.lexists(f / ".git")), here)


def _artifact(file: str, root: Path) -> dict[str, str]:
    """Always a relative URI. A file outside the repository counts from the filesystem's root."""
    if is_url(file):  # no file, so its parts stand in for one
        return {"uri": quote(file.replace("://", "/", 1)), "uriBaseId": REPOSITORY}
    for resolve in (os.path.abspath, os.path.realpath):
        if (path := Path(resolve(file))).is_relative_to(root):
            return {"uri": _uri(path.relative_to(root)), "uriBaseId": REPOSITORY}
    return {"uri": _uri(Path(os.path.abspath(file))).lstrip("/"), "uriBaseId": FILESYSTEM}


def _uri(path: Path) -> str:
    return quote(os.fsencode(path.as_posix()))


def _default_location(result: Result, root: Path) -> Location:
    """For a result that has no line of its own. A built-in scheme's name stands in for a file."""
    if isinstance(result, CheckResult):
        return result.source or Location(str(root / _stable_name(result)), 1)
    target = subject(result)
    return Location(os.path.join(target, MANIFEST) if result.kind == "snapshot" else target, 1)


def _category(result: Result, root: Path) -> str:
    """An upload replaces the last one of its category, so each subject and target has its own."""
    if not isinstance(result, CheckResult):
        name = _artifact(subject(result), root)["uri"]
    elif result.source:
        function = result.subject.rpartition(":")[2]
        name = f"{_artifact(result.source.file, root)['uri']}:{_uri(Path(function))}"
    else:
        name = _uri(Path(_stable_name(result)))
    if isinstance(result, CheckResult) and result.against:
        file, _, function = result.against.rpartition(":")
        other = f"{_artifact(file, root)['uri']}:{function}" if file.endswith(".py") else None
        name += f"/against/{other or _uri(Path(result.against))}"
    return f"kvaudit/{command(result)}/{name}/"


def _stable_name(result: CheckResult) -> str:
    """Leaves out a URL's scheme, and an installed engine's release, which often changes."""
    if result.routes:
        return result.subject.partition("://")[2]
    return result.subject if result.equals is None else re.split("[ @]", result.subject)[0]


def _fingerprints(findings: Iterable[Finding]) -> Iterator[str]:
    """A fingerprint stays the same when lines move, counts change or `--reveal` is given."""
    seen: Counter[str] = Counter()
    for finding in findings:
        digest = sha256(json.dumps(_cause(finding)).encode()).hexdigest()[:16]
        seen[digest] += 1
        yield f"{digest}:{seen[digest]}"


def _cause(finding: Finding) -> list[object]:
    if finding.fields:
        routes = map(str, finding.locations if finding.commands else ())
        return [finding.rule, sorted(finding.fields), *routes]
    # Of a secret's label only the noun counts: the rest is its number and line, or the secret.
    # The other words of a label do count, so `audit/labels.py` must keep them.
    namespaces = sorted({_SECRET.sub(r"\1\2", label) for label in finding.namespaces})
    # A finding from an older journal has no cause, but it has the released words.
    cause = finding.cause or re.sub(r"\d[\d,]*", "", finding.message)
    return [finding.rule, finding.scheme, namespaces or _RELEASED_WORDS.get(cause, cause)]
