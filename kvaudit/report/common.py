"""What every format needs: the run, the parts of either kind of result, and safe strings."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any

from kvaudit.core.findings import Example, Finding, Severity
from kvaudit.core.results import CheckResult, Exposure, PairOutcome, ScanResult

Result = ScanResult | CheckResult

LOCATIONS_SHOWN = 4
TO_REPRODUCE = "To see it again:"


@dataclass(frozen=True)
class Run:
    """What a report needs to know of the command line."""

    fail_on: Severity | None = None
    """None for a command whose exit code does not depend on its findings."""
    repeated: Sequence[str] | None = None
    """The flags that a suggested `kvaudit migrate` must repeat. If None, none is suggested."""

    def fails_on(self, finding: Finding) -> bool:
        return self.fail_on is not None and finding.reaches(self.fail_on)


def printable(text: str) -> str:
    """Spells out control characters, so that a name from a file cannot control a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def release() -> str | None:
    """kvaudit's version, or None if it runs from a folder without being installed."""
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version("kvaudit")
    except PackageNotFoundError:
        return None


def command(result: Result) -> str:
    return "check" if isinstance(result, CheckResult) else result.command


def subject(result: Result) -> str:
    return result.subject if isinstance(result, CheckResult) else result.target or "evidence"


def waived(result: Result) -> tuple[Finding, ...]:
    return result.waived if isinstance(result, CheckResult) else ()


def untested(result: Result) -> tuple[str, ...]:
    return result.untested if isinstance(result, CheckResult) else ()


def notes(result: Result) -> list[str]:
    stale = result.stale_waivers if isinstance(result, CheckResult) else ()
    waivers = (f"The waiver {waiver} is stale: it matches no finding." for waiver in stale)
    return [*waivers, *result.notes]


def main_causes(findings: Sequence[Finding], most: int) -> list[list[Finding]]:
    """Groups the findings that differ only in their namespaces, and picks `most` of the groups.

    Each rule and scheme gets a turn, so that what the new scheme leaves unfixed is not cut off.
    """
    by_cause: dict[object, list[Finding]] = {}
    for finding in findings:
        cause = finding.rule, finding.scheme, finding.pattern or finding.message
        by_cause.setdefault(cause, []).append(finding)
    causes = list(by_cause.values())
    by_rule: dict[object, list[int]] = {}
    for number, alike in enumerate(causes):
        by_rule.setdefault((alike[0].rule, alike[0].scheme), []).append(number)
    in_turn = [n for n in chain.from_iterable(zip_longest(*by_rule.values())) if n is not None]
    return [causes[number] for number in sorted(in_turn[:most])]


def places(finding: Finding | Exposure) -> str:
    """The first few lines of its first file, such as `requests.jsonl:3, 4, ...`."""
    file, line = finding.locations[0]
    if not line:
        return file
    lines = [place.line for place in finding.locations if place.file == file][:LOCATIONS_SHOWN]
    more = ", ..." if len(finding.locations) > len(lines) else ""
    return f"{file}:{', '.join(map(str, sorted(lines)))}{more}"


def comparison(example: Example) -> str:
    """Says which keys show the fault, naming them as `kvaudit hash` prints them."""
    first, second = (f"keys[{block}]" for block in example.blocks)
    keys = f"{first} of these two requests"
    if first != second:
        keys = f"{first} of the first request and {second} of the second"
    fault = "are equal, but must differ" if example.equal else "differ, but must be equal"
    return f"With block size {example.block_size}, {keys} {fault}:"


def pair(example: Example) -> list[str]:
    """Two lines of a request log, in ASCII. Fields keep their order, which may be the fault."""
    return [json.dumps(request) for request in example.requests]


def details(finding: Finding) -> list[str]:
    """The finding's message and its example, as lines."""
    example = finding.example
    shown = [comparison(example), *pair(example)] if example else []
    return [
        finding.message,
        *finding.values,
        *shown,
        *([TO_REPRODUCE, *finding.commands] if finding.commands else []),
    ]


def outcomes(result: CheckResult) -> Mapping[str, Mapping[Any, PairOutcome]]:
    """The report's table: fields against properties, or a server's pairs against its routes."""
    rows: dict[str, dict[str, PairOutcome]] = {}
    for route in sorted(result.routes, key=lambda route: -len(route.pairs)):
        for name, outcome in route.pairs.items():
            rows.setdefault(name, {})[route.route] = outcome
    return rows or result.table
