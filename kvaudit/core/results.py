"""The results that commands return. They contain no salt unless `reveal` was set."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from kvaudit.core.findings import Finding, Impact, Judged
from kvaudit.core.request import Location

TargetKind = Literal["snapshot", "store", "listing", "events", "evidence"]
Basis = Literal["observed", "inferred"]
Property = Literal[
    "hashed", "exact", "tagged", "framed", "ordered", "strong", "canonical", "stable"
]
Outcome = Literal["pass", "fail", "waived", "untested"]
PairOutcome = Outcome | Literal["skipped"]
"""A pair is skipped if it could add nothing, or if the server refuses to mix its two sides."""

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
    """The result of `scan`, `verify`, `migrate` or `invalidate`."""

    command: str
    target: str | None
    """None for a scan of evidence alone."""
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
    """The old scheme, and the new one if it differs."""
    doubts: tuple[str, ...] = ()
    """Why the evidence cannot show that the cache is clean."""
    notes: tuple[str, ...] = ()
    needs_trust: bool = False
    """Whether a migration needs `--trust-log`: the operator's word that the log is complete."""
    can_migrate: bool = True
    """False if the new release could use none of the pages. The notes say why."""
    unattributed: int | None = None
    """From `invalidate`: entries that were kept, but may belong to what it was asked to remove."""
    written: str | None = None
    """The path of the changed cache, if the command wrote one."""
    in_place: bool = False
    """Whether the target itself was changed. Invalidated entries are then in its quarantine."""
    recomputed: Recomputed | None = None
    """Set with `--model`."""
    pictures: Pictures | None = None
    """Set with `pictures=True`."""
    obstacles: tuple[str, ...] = ()
    """Why `migrate` would refuse this cache, even with `--trust-log`. It includes the doubts."""
    exposures: tuple[Exposure, ...] | None = None
    """From `scan` and `verify`: who was served whose pages, the worst first."""
    prompts: int | None = None
    """How many requests `--prompts` gave. None if the result is from a journal that lacks it."""
    inventory: Inventory | None = None
    """Set if a store or a listing was scanned without evidence."""
    journal: str | None = None
    """The `--journal` of an in-place run, which its rollback needs too."""

    @property
    def coverage(self) -> float:
        """The share of the entries that are not unknown."""
        total = self.entries["total"]
        return (total - self.entries["unknown"]) / total if total else 0.0


@dataclass(frozen=True)
class Exposure:
    """Pages of one namespace, the owner, that another was or may have been served."""

    reader: str
    owner: str
    reader_tenants: tuple[str, ...]
    """The `tenant` labels of the reader's requests that were served."""
    owner_tenants: tuple[str, ...]
    """Those of the owner's requests that may have written the pages."""
    basis: Basis
    """`observed` if cached counts show the hit, and only the owner can have written the page."""
    requests: int
    """The reader's. So are the times and the locations."""
    tokens: int
    """The tokens in those pages, not in what was built on them."""
    first: datetime | None
    last: datetime | None
    locations: tuple[Location, ...]


@dataclass(frozen=True)
class Inventory:
    """What a store's names show without evidence. A listing has no bytes and no times."""

    engine: str
    store: str
    """Which of the engine's stores it is, in words."""
    models: tuple[str, ...]
    entries: int
    bytes: int | None
    oldest: datetime | None
    """The earliest modification time of an entry."""
    newest: datetime | None
    namespaces: int
    """How many distinct salts or sets of tags the names spell."""
    next: str
    """How to get evidence."""


@dataclass(frozen=True)
class SchemeSummary:
    """How one scheme treats the namespaces in the evidence."""

    scheme: str
    colliding: int
    """Namespaces that get another namespace's keys."""
    order_sensitive: int
    """Namespaces whose keys depend on the order of fields, of tags or of loading adapters."""


@dataclass(frozen=True)
class Recomputed:
    """How many entries `--model` compared. It skips damaged ones, and those that no block has."""

    model: str
    right: int = 0
    wrong: int = 0
    unchecked: Mapping[str, int] = field(default_factory=dict)
    """Counts by reason."""

    @property
    def checked(self) -> int:
        return self.right + self.wrong


@dataclass(frozen=True)
class RouteResult:
    """What `check --server` found on one route."""

    route: str
    path: str
    status: Literal["clean", "findings", "untested"]
    reason: str
    pairs: Mapping[str, PairOutcome]
    """By the name of each pair of namespaces that applies to the route."""


@dataclass(frozen=True)
class CheckResult(Judged):
    """The result of `check`."""

    subject: str
    """A scheme, `FILE.py:FUNCTION`, an installed engine and its release, or a server's URL."""
    source: Location | None
    """Where the function of `--hasher` is defined."""
    block_size: int
    """0 for a server, which does not show it, and for a digest function."""
    table: Mapping[str, Mapping[Property, Outcome]]
    """Outcomes by field, `tokens` first. Properties that do not apply to a field are left out."""
    requests: int
    findings: tuple[Finding, ...]
    waived: tuple[Finding, ...] = ()
    stale_waivers: tuple[str, ...] = ()
    """Waivers that match no finding."""
    untested: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    """Why the check cannot pass, even without findings."""
    notes: tuple[str, ...] = ()
    equals: tuple[str, ...] | None = None
    """For an installed engine: the built-in schemes that give the same keys."""
    routes: tuple[RouteResult, ...] = ()
    """For a server, in place of `table`."""
    against: str | None = None
    """The second key function, if one was compared with the subject."""
    requirements: Mapping[Property, str] = field(default_factory=PROPERTIES.copy)
    """What each column of `table` requires."""


@dataclass(frozen=True)
class Pictures:
    """The data for the HTML report's charts."""

    fates: Mapping[str, Mapping[str, int]]
    """Entry counts by status, and then by action."""
    holdings: tuple[Holding, ...] = ()
    meetings: tuple[Meeting, ...] = ()
    more_meetings: int = 0
    trees: tuple[Tree, ...] = ()
    more_trees: int = 0


@dataclass(frozen=True)
class Holding:
    """Entry counts for one namespace, or for several together."""

    name: str
    entries: Mapping[str, int]
    """Counts by status."""
    invalidated: int


@dataclass(frozen=True)
class Meeting:
    """A group of namespaces whose keys collide, directly or through another member."""

    members: tuple[Member, ...]
    """In a large group, the last member stands for all that are not shown."""
    namespaces: int
    entries: int
    impact: Impact | None
    old: str | None
    """The old scheme. None if no scheme fits, and only events or an index show the collision."""
    new: str | None
    """The new scheme. None if only one scheme was tested on this group."""


@dataclass(frozen=True)
class Member:
    """A namespace in a `Meeting`. Members with the same number collide under that scheme.

    None means that the namespace collides with no other.
    """

    name: str
    old: int | None
    new: int | None


@dataclass(frozen=True)
class Tree:
    """The part of the prefix tree that starts at a collision, or just before it."""

    top: Branch
    before: int
    """Blocks between the start of the prompt and `top`."""
    unsafe: int


@dataclass(frozen=True)
class Branch:
    """Consecutive blocks that have the same status and namespaces, and the branches after them."""

    blocks: int
    status: str | None
    """None if the blocks are not stored."""
    names: tuple[str, ...]
    """The first few namespaces that have these keys, or that wrote them if the snapshot says so."""
    namespaces: int
    children: tuple[Branch, ...]
    rest: Rest | None


@dataclass(frozen=True)
class Rest:
    """Totals for the branches that a `Tree` leaves out."""

    branches: int
    entries: int
    unsafe: int
