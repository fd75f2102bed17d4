"""JUnit XML. A test fails exactly when its finding makes the command exit 1."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from kvaudit.audit.labels import listing
from kvaudit.core.findings import Finding
from kvaudit.core.results import CheckResult
from kvaudit.report.common import (
    Result,
    Run,
    command,
    details,
    notes,
    outcomes,
    printable,
    subject,
    untested,
    waived,
)

LOCATIONS_SHOWN = 20

Outcome = Literal["failure", "error", "skipped"]
TOTALS: dict[Outcome, str] = {"failure": "failures", "error": "errors", "skipped": "skipped"}


class Case(NamedTuple):
    name: str
    outcome: Outcome | None = None
    """None if it passed."""
    message: str = ""
    body: Sequence[str] = ()


def dumps(result: Result, run: Run) -> str:
    cases = list(_cases(result, run))
    counts = Counter(case.outcome for case in cases)
    totals = {"tests": str(len(cases))} | {name: str(counts[o]) for o, name in TOTALS.items()}
    name = printable(subject(result))
    root = Element("testsuites", {"name": "kvaudit", **totals})
    suite = SubElement(root, "testsuite", {"name": f"kvaudit {command(result)} {name}", **totals})

    # CI servers merge tests that have the same name, which could hide a failure.
    named: Counter[str] = Counter()
    for case in cases:
        title = printable(case.name)
        named[title] += 1
        title += f" ({named[title]})" if named[title] > 1 else ""
        test = SubElement(suite, "testcase", classname=name, name=title, time="0")
        if case.outcome:
            SubElement(test, case.outcome, message=printable(case.message)).text = _text(case.body)
    if remarks := _text(notes(result)):
        SubElement(suite, "system-out").text = remarks
    indent(root)
    document = tostring(root, encoding="us-ascii").decode()  # valid in any locale
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{document}\n'


def _text(lines: Iterable[str]) -> str:
    """XML has no way to write a control character or a lone surrogate, so they are spelled out."""
    return "\n".join(map(printable, lines))


def _cases(result: Result, run: Run) -> Iterator[Case]:
    if result.doubts:
        yield Case("conclusive", "error", f"Inconclusive: {result.doubts[0]}", result.doubts)
    else:
        yield Case("conclusive")
    tolerated = f"Below --fail-on {run.fail_on}" if run.fail_on else "Does not fail this command"
    for finding in result.findings:
        yield _case(finding, skip_reason=None if run.fails_on(finding) else tolerated)
    for finding in waived(result):
        yield _case(finding, skip_reason="Waived")
    if isinstance(result, CheckResult):
        # A failed or waived cell was listed above, as a finding.
        for field, row in outcomes(result).items():
            for column, outcome in row.items():
                if outcome == "pass":
                    yield Case(f"{field}: {column}")
                elif outcome == "untested":
                    yield Case(f"{field}: {column}", "skipped", "Not tested")
    for gap in untested(result):
        yield Case(f"not tested: {gap}", "skipped", gap)


def _case(finding: Finding, skip_reason: str | None) -> Case:
    """With a `skip_reason`, the test is skipped instead of failed."""
    name = finding.rule
    if finding.fields:
        name += f": {', '.join(finding.fields)}"
        name += f" on {finding.locations[0]}" if finding.commands else ""
    else:
        name += f": {listing(finding.namespaces)}" if finding.namespaces else ""
        name += f" under {finding.scheme}" if finding.scheme else ""
    body = details(finding)
    if finding.locations:
        body.append(f"At {listing(map(str, finding.locations), LOCATIONS_SHOWN)}")
    body.append(f"Severity {finding.severity}. For what to do: kvaudit explain {finding.rule}")
    if skip_reason:
        return Case(name, "skipped", f"{skip_reason}: {finding.message}", body)
    return Case(name, "failure", finding.message, body)
