"""What every format knows of a run, and the words that they share."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvaudit.core.findings import Example, Finding, Severity
from kvaudit.core.results import CheckResult, ScanResult

Result = ScanResult | CheckResult


@dataclass(frozen=True)
class Run:
    """What a report needs from the command line."""

    fail_on: Severity | None = None
    """None for a command whose exit code does not depend on what it found."""
    evidence: Sequence[str] | None = None
    """The options that the next command has to repeat; without them none is suggested."""

    def fails_on(self, finding: Finding) -> bool:
        return self.fail_on is not None and finding.reaches(self.fail_on)


def release() -> str | None:
    """None if kvaudit runs from a folder, without being installed."""
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version("kvaudit")
    except PackageNotFoundError:
        return None


def command(result: Result) -> str:
    return "check" if isinstance(result, CheckResult) else result.command


def subject(result: Result) -> str:
    return result.subject if isinstance(result, CheckResult) else result.target


def waived(result: Result) -> tuple[Finding, ...]:
    return result.waived if isinstance(result, CheckResult) else ()


def untested(result: Result) -> tuple[str, ...]:
    return result.untested if isinstance(result, CheckResult) else ()


def notes(result: Result) -> Iterator[str]:
    if isinstance(result, CheckResult):
        for waiver in result.stale_waivers:
            yield f"The waiver {waiver} is stale: it matches no finding."
    yield from result.notes


def comparison(example: Example) -> str:
    """Which keys show the fault, named as in the output of `kvaudit hash`."""
    first, second = (f"keys[{block}]" for block in example.blocks)
    keys = f"their {first}" if first == second else f"the first's {first} and the second's {second}"
    fault = "are equal, and must differ" if example.equal else "differ, and must be equal"
    return f"With blocks of {example.block_size}, {keys} {fault}:"


def pair(example: Example) -> list[str]:
    """Two lines of a request log, in printable ASCII. The order of fields may be the fault."""
    return [json.dumps(request) for request in example.requests]


def details(finding: Finding) -> list[str]:
    """The finding in full, a line at a time."""
    example = finding.example
    return [finding.message, *([comparison(example), *pair(example)] if example else [])]
