"""What a report says of a key function."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

from kvaudit.audit.labels import listing
from kvaudit.core.errors import InputError
from kvaudit.core.findings import Finding
from kvaudit.core.results import CheckResult, Outcome
from kvaudit.core.scope import Scope
from kvaudit.engines.catalog import get_scheme
from kvaudit.report.terminal import counted
from kvaudit.report.words import Headline, Step

MARKS: dict[Outcome | None, str] = {
    "pass": "ok",
    "fail": "FAIL",
    "waived": "waived",
    "untested": "?",
    None: "-",
}
MARKS_EXPLAINED: dict[Outcome | None, str] = {"untested": "not tested", None: "does not apply"}


def headline(result: CheckResult) -> Headline:
    return Headline(result.verdict.upper(), result.verdict, _summary(result))


def _summary(result: CheckResult) -> str:
    if result.findings:
        summary = f"{counted(len(result.findings), 'fault')} in these keys"
    elif result.doubts:
        summary = "the probes do not show that these keys are sound"
    else:
        summary = f"the probes found no {'new ' if result.waived else ''}fault in these keys"
    counts = {"waived finding": len(result.waived), "stale waiver": len(result.stale_waivers)}
    return ", ".join([summary, *(counted(n, noun) for noun, n in counts.items() if n)])


def subject(result: CheckResult) -> list[str]:
    where = f"{result.subject} ({result.source})" if result.source else result.subject
    return [where, f"blocks of {result.block_size}", counted(result.requests, "request")]


def same_keys(result: CheckResult) -> str | None:
    if result.equals is None:
        return None
    same = listing(result.equals, most=len(result.equals)) if result.equals else None
    return f"Its keys are those of {same or 'no built-in scheme'}."


def briefly(finding: Finding) -> str:
    fields = f" ({', '.join(finding.fields)})" if finding.fields else ""
    return f"{finding.rule}{fields}: {finding.message}"


def steps(result: CheckResult) -> Iterator[Step]:
    if rules := {finding.rule for finding in result.findings}:
        yield from _hash_step(result)
        rule = rules.pop() if len(rules) == 1 else "RULE"
        yield Step("For the risk and the remedy:", f"kvaudit explain {rule}")


def _hash_step(result: CheckResult) -> Iterator[Step]:
    """Only where `kvaudit hash` would print this subject's keys for the pairs."""
    examples = [finding.example for finding in result.findings if finding.example]
    name = result.subject if result.equals is None else next(iter(result.equals), "")
    try:
        scheme = get_scheme(name)
        suffixes = [scheme.suffix(Scope.of(r)) for example in examples for r in example.requests]
    except (InputError, ValueError):
        return
    if examples and not scheme.unstable:
        sizes = {example.block_size for example in examples}
        size = str(sizes.pop()) if len(sizes) == 1 else "N"
        command = ["kvaudit", "hash", name, "--requests", "-", "--block-size", size]
        whole = " (the suffix is part of each)" if any(suffixes) else ""
        yield Step(f"To see a pair's keys{whole}, paste its two lines into:", shlex.join(command))
