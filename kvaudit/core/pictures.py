"""What a report can draw of a cache. Its size is bounded, whatever the cache's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from kvaudit.core.findings import Impact


@dataclass(frozen=True)
class Member:
    """A namespace. Equal numbers on one side meet each other there, and None meets nobody."""

    name: str
    old: int | None
    new: int | None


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
class Rest:
    """Branches that are not drawn."""

    branches: int
    entries: int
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
class Tree:
    """The prefix tree from a collision on, or from just before it."""

    top: Branch
    before: int
    """Blocks between the start of the prompt and `top`."""
    unsafe: int


@dataclass(frozen=True)
class Holding:
    """The entries of one namespace, or of several taken together."""

    name: str
    entries: Mapping[str, int]
    """By status."""
    invalidated: int


@dataclass(frozen=True)
class Pictures:
    fates: Mapping[str, Mapping[str, int]]
    """Entries by status, and then by action."""
    holdings: tuple[Holding, ...] = ()
    meetings: tuple[Meeting, ...] = ()
    more_meetings: int = 0
    trees: tuple[Tree, ...] = ()
    more_trees: int = 0
