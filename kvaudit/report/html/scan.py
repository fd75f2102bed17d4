"""The sections of a report on a cache, in their order."""

from __future__ import annotations

from collections.abc import Iterator

from kvaudit.core.results import ScanResult
from kvaudit.report import words
from kvaudit.report.common import Run
from kvaudit.report.html.findings import findings
from kvaudit.report.html.meetings import meetings, schemes
from kvaudit.report.html.page import Section, listed, next_steps
from kvaudit.report.html.plan import plan
from kvaudit.report.html.prefix_trees import prefix_trees
from kvaudit.report.html.statuses import statuses


def sections(result: ScanResult, run: Run) -> Iterator[Section]:
    planned = list(plan(result))
    audit = [*statuses(result, by_namespace=not planned)]
    audit += [*meetings(result), *prefix_trees(result), *schemes(result)]
    is_about_plan = result.command in ("migrate", "invalidate")
    yield from (*planned, *audit) if is_about_plan else (*audit, *planned)
    yield from findings(result.findings, "Findings" + " before the change" * bool(result.written))
    yield from listed("obstacles", "Before you can migrate", words.obstacles(result))
    yield from listed("notes", "Notes", result.notes)
    yield from next_steps(words._scan_steps(result, run.evidence))
