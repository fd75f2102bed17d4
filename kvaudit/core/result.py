"""What a command on a cache found and did. It holds no secret unless `reveal` was asked for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from kvaudit.core.findings import Finding, Judged
from kvaudit.core.pictures import Pictures

TargetKind = Literal["snapshot", "store", "listing", "events"]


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
