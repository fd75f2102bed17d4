"""Findings that a project knows of and accepts."""

from __future__ import annotations

from typing import NamedTuple

from kvaudit.core.errors import InputError
from kvaudit.core.findings import RULES, Finding


class Waiver(NamedTuple):
    rule: str
    field: str

    @classmethod
    def parse(cls, text: str) -> Waiver:
        rule, colon, field = (part.strip() for part in text.partition(":"))
        if rule not in RULES or (colon and not field):
            raise InputError(f"--waive {text}: write RULE or RULE:FIELD. Rules: {', '.join(RULES)}")
        return cls(rule, field)

    def covers(self, finding: Finding) -> bool:
        return finding.rule == self.rule and (not self.field or self.field in finding.fields)

    def __str__(self) -> str:
        return ":".join(filter(None, self))
