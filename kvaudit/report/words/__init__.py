"""The sentences that the text and HTML reports share."""

from typing import NamedTuple

from kvaudit.core.findings import Verdict


class Headline(NamedTuple):
    word: str
    tone: Verdict
    summary: str


class Step(NamedTuple):
    """A command to run next."""

    purpose: str
    command: str
