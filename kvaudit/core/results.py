"""What the commands return. A result holds no secret unless `reveal` was asked for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from kvaudit.core.findings import Finding, Impact, Judged
from kvaudit.core.request import Location

TargetKind = Literal["snapshot", "store", "listing", "events"]
Property = Literal[
    "hashed", "exact", "tagged", "framed", "ordered", "strong", "canonical", "stable"
]
Outcome = Literal["pass", "fail", "waived", "untested"]

PROPERTIES: dict[Property, str] = {
    "hashed": "absent and other values get other keys, in every block",
    "exact": "0, and values that differ only late, in case or in high bits, get other keys",
    "tagged": "one field's value in another field gets other keys",
    "framed": "moving a boundary between fields, tags or tokens changes the key",
    "ordered": "swapping two values, tokens, blocks or media changes the key",
    "strong": "keys have 128 bits, and no edits cancel",
    "canonical": "the order of fields, of tags and of loading adapters changes nothing",
    "stable": "a fresh process, a longer prompt and the lock file give the same keys",
}


@dataclass(frozen=True)
class ScanResult(Judged):
    command: str
    target: str
    kind: TargetKind
    from_scheme: str | None
    to_scheme: str | None
    block_size: int | None
    entries: Mapping[str, int]
    """`total`, and the count of each status."""
    actions: Mapping[str, int]
    findings: tuple[Finding, ...]
    requests: int
    namespaces: int
    schemes: tuple[SchemeSummary, ...] = ()
    """The old scheme and, if it is another, the new one."""
    doubts: tuple[str, ...] = ()
    """Why the evidence cannot show that the cache is clean."""
    notes: tuple[str, ...] = ()
    needs_trust: bool = False
    """Whether a migration needs the operator's word that the evidence is complete."""
    can_migrate: bool = True
    """False if the new release could use none of the pages. The notes say why."""
    unattributed: int | None = None
    """From `invalidate`: entries that stay, and may be among those that it was to remove."""
    written: str | None = None
    """Where the result now is, if the command wrote one."""
    in_place: bool = False
    """Whether that is the target itself, so that what was invalidated is in its quarantine."""
    recomputed: Recomputed | None = None
    """With `--model`."""
    pictures: Pictures | None = None
    """If they were asked for."""
    obstacles: tuple[str, ...] = ()
    """Why `migrate` would refuse this cache, even with `--trust-log`. The doubts are among them."""

    @property
    def coverage(self) -> float:
        """The share of the entries that are not unknown."""
        total = self.entries["total"]
        return (total - self.entries["unknown"]) / total if total else 0.0


@dataclass(frozen=True)
class SchemeSummary:
    """How one scheme treats the namespaces in the evidence."""

    scheme: str
    colliding: int
    """Namespaces that get another namespace's keys."""
    order_sensitive: int
    """Namespaces whose keys depend on an order that means nothing."""


@dataclass(frozen=True)
class Recomputed:
    """How many entries were compared with a model. Damaged ones never are, nor unclaimed."""

    model: str
    right: int = 0
    wrong: int = 0
    unchecked: Mapping[str, int] = field(default_factory=dict)
    """By reason."""

    @property
    def checked(self) -> int:
        return self.right + self.wrong


@dataclass(frozen=True)
class CheckResult(Judged):
    subject: str
    """A scheme, `FILE.py:FUNCTION`, or an installed engine and its release."""
    source: Location | None
    """Where a hasher is defined."""
    block_size: int
    table: Mapping[str, Mapping[Property, Outcome]]
    """By field, `tokens` first. A property that does not apply to a field is left out."""
    requests: int
    findings: tuple[Finding, ...]
    waived: tuple[Finding, ...] = ()
    stale_waivers: tuple[str, ...] = ()
    """Waivers that match no finding."""
    untested: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    """Why the subject cannot pass, though nothing was found."""
    notes: tuple[str, ...] = ()
    equals: tuple[str, ...] | None = None
    """For an installed engine: the built-in schemes that give its keys."""


@dataclass(frozen=True)
class Pictures:
    fates: Mapping[str, Mapping[str, int]]
    """Entries by status, and then by action."""
    holdings: tuple[Holding, ...] = ()
    meetings: tuple[Meeting, ...] = ()
    more_meetings: int = 0
    trees: tuple[Tree, ...] = ()
    more_trees: int = 0


@dataclass(frozen=True)
class Holding:
    """The entries of one namespace, or of several taken together."""

    name: str
    entries: Mapping[str, int]
    """By status."""
    invalidated: int


@dataclass(frozen=True)
class Meeting:
    """Namespaces that get each other's keys, directly or through one another."""

    members: tuple[Member, ...]
    """If there are many, the last stands for all the rest."""
    namespaces: int
    entries: int
    impact: Impact | None
    old: str | None
    """The scheme on the old side; None if the meeting was observed, and no scheme fits."""
    new: str | None
    """None if no other scheme was tried on them."""


@dataclass(frozen=True)
class Member:
    """A namespace. Equal numbers on one side meet each other there, and None meets nobody."""

    name: str
    old: int | None
    new: int | None


@dataclass(frozen=True)
class Tree:
    """The prefix tree from a collision on, or from just before it."""

    top: Branch
    before: int
    """Blocks between the start of the prompt and `top`."""
    unsafe: int


@dataclass(frozen=True)
class Branch:
    """Consecutive blocks with one status and the same owners, and what follows them."""

    blocks: int
    status: str | None
    """None if they are not stored."""
    names: tuple[str, ...]
    """The first few of the namespaces that claim them; where that is recorded, that wrote them."""
    namespaces: int
    children: tuple[Branch, ...]
    rest: Rest | None


@dataclass(frozen=True)
class Rest:
    """Branches that are not drawn."""

    branches: int
    entries: int
    unsafe: int
