"""One run on a server, forwards or backwards. Every step can be repeated after a cut.

Most objects go straight from their old name to their new one. An object is *held*, which means set
aside first, if it is invalidated, if its name is another object's new name, or if it is the header
of a pair. So in each phase a name can mean only one of the run's objects.

An engine may still have written that name. A stamp of some of its bytes tells the two apart:
an object gets a new name, or loses it in a rollback, only if it has the stamp in the journal.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress
from zlib import crc32

import numpy as np

from kvaudit.core.changes import Changes, Phase
from kvaudit.core.columns import Mask
from kvaudit.core.progress import Stage, tracked
from kvaudit.migration.journal import Run, delete_obsolete_runs
from kvaudit.migration.other_writers import Interference
from kvaudit.migration.remote.journal import Batch, Body, Item, RemoteJournal, name_digest
from kvaudit.stores.remote.server import Renamed, Server

_BATCH = 1000
_TAIL_BYTES, _HEAD_BYTES = 32, 4096


def stamps(server: Server, names: Sequence[str]) -> list[int | None]:
    """A checksum of each object's end, or of its start if it ends in padding.

    None for an object that is missing or empty.
    """
    samples = server.read(names, -_TAIL_BYTES, None)
    padded = [row for row, tail in enumerate(samples) if tail and not any(tail)]
    heads = server.read([names[row] for row in padded], 0, _HEAD_BYTES)
    for row, head in zip(padded, heads, strict=True):
        samples[row] = head
    return [crc32(sample) if sample else None for sample in samples]


class NameSet:
    """Many names, as 64-bit digests."""

    def __init__(self, digests: Iterable[int]) -> None:
        self._digests = np.sort(np.fromiter(digests, np.uint64))

    def has_digests(self, digests: Iterable[int]) -> Mask:
        wanted = np.fromiter(digests, np.uint64)
        first = self._digests.searchsorted(wanted)
        found: Mask = self._digests.searchsorted(wanted, "right") > first
        return found

    def has(self, names: Iterable[str]) -> Mask:
        return self.has_digests(map(name_digest, names))


def plan_batches(changes: Changes) -> list[Batch]:
    """The journal's lines, still without stamps."""
    batches = [Batch([], [])]
    for name, new_name, _ in changes.tracked_moves("Planning"):
        batch = batches[-1]
        if len(batch.items) + len(batch.kept) == _BATCH:
            batches.append(batch := Batch([], []))
        if new_name == name:
            batch.kept.append(name_digest(name))
            continue
        batch.items.append(item := Item(name, new_name))
        if changes.body_of and (body := changes.body_of(name)):
            item.body = Body(body, new_name and changes.body_of(new_name), None)
    new_names = _new_names(batches)
    for batch in batches:
        is_wanted = new_names.has(item.name for item in batch.items).tolist()
        for item, is_in_the_way in zip(batch.items, is_wanted, strict=True):
            item.is_held = is_in_the_way or item.new_name is None or item.body is not None
    return batches


def _new_names(batches: Iterable[Batch]) -> NameSet:
    return NameSet(name_digest(i.new_name) for b in batches for i in b.items if i.new_name)


def stamped(server: Server, batches: Sequence[Batch], count: int) -> Iterator[Batch]:
    stage = Stage("Writing the journal", "objects", count)
    for batch in tracked(batches, stage, lambda batch: len(batch.items)):
        objects: list[Item | Body] = [item for item in batch.items if item.new_name]
        objects += [item.body for item in batch.items if item.body]
        for each, stamp in zip(objects, stamps(server, [o.name for o in objects]), strict=True):
            each.stamp = stamp
        yield batch


class RemoteTransaction:
    """A name that appears during the run is another writer's work only if it `is_entry`."""

    def __init__(
        self, run: Run, journal: RemoteJournal, server: Server, is_entry: Callable[[str], bool]
    ) -> None:
        self._run, self._journal, self._server, self._is_entry = run, journal, server, is_entry
        self.header, self._aside = journal.header, journal.aside
        # Engines write only names that are missing, so where nothing is evicted a stamp stays true.
        self._trusts_stamps = run.phase is Phase.PREPARING and server.is_bucket
        self._restored = 0

    def finish(self) -> Interference:
        if self._run.phase in (Phase.PREPARING, Phase.WITHDRAWING, Phase.RESTORING):
            self._run = self._run.enter(Phase.WITHDRAWING)
            self._each(self._withdraw, lambda item: item.body)
            self._each(self._withdraw, lambda item: item.is_held and not item.body)
        else:
            self._withdraw_again()
        self._run = self._run.enter(Phase.PLACING)
        self._each(self._place, lambda item: item.new_name and not item.body)
        self._each(self._place_headers, lambda item: item.new_name and item.body)
        interference = self.find_interference()
        self._run = self._run.enter(Phase.DONE)
        return interference

    def roll_back(self) -> tuple[int, int, int]:
        """How many objects were restored, how many stay set aside, and how many were evicted."""
        if self._run.phase in (Phase.PLACING, Phase.DONE, Phase.RECALLING):
            self._run = self._run.enter(Phase.RECALLING)
            self._each(self._recall_headers, lambda item: item.new_name and item.body)
            self._each(self._recall, lambda item: item.new_name and not item.body)
        self._run = self._run.enter(Phase.RESTORING)
        aside = {name for page in self._server.names(self._journal.prefix) for name in page}
        self._each(self._restore, lambda item: not item.body and self._aside(item.name) in aside)
        self._each(self._restore_headers, lambda i: i.body and self._aside(i.name) in aside)
        displaced = evicted = 0
        present = NameSet(name_digest(name) for page in self._listing() for name in page)
        for batch in self._journal.batches():
            is_aside = present.has(self._aside(item.name) for item in batch.items)
            displaced += int(is_aside.sum())
            evicted += int((~is_aside & ~present.has(item.name for item in batch.items)).sum())
        self._run.enter(Phase.DISPLACED if displaced else Phase.RESTORED)
        delete_obsolete_runs(self._run.root)
        return self._restored, displaced, evicted

    def find_interference(self) -> Interference:
        """How the server's names differ from the planned result."""
        planned, listed, added = array("Q"), array("Q"), set[str]()
        for batch in self._journal.batches():
            planned.extend(batch.kept)
            planned.extend([name_digest(item.new_name) for item in batch.items if item.new_name])
        expected, aside = NameSet(planned), set[str]()
        for page in self._listing():
            listed.extend(digests := list(map(name_digest, page)))
            for name in compress(page, (~expected.has_digests(digests)).tolist()):
                if name.startswith(self._journal.prefix):
                    aside.add(name)
                elif self._is_entry(name):
                    added.add(name)
        present, replaced = NameSet(listed), 0
        for batch in self._journal.batches() if aside else ():
            aside -= {self._aside(item.name) for item in batch.items if not item.new_name}
        for batch in self._journal.batches() if aside else ():  # their new names may be taken
            left = (i.new_name for i in batch.items if i.new_name and self._aside(i.name) in aside)
            replaced += int(present.has(left).sum())
        pages = sum(size is not None for size in self._server.sizes(list(added)))
        return Interference(pages, replaced, int((~present.has_digests(planned)).sum()))

    def _withdraw(self, items: list[Item]) -> None:
        self._move([(item.name, self._aside(item.name)) for item in items])

    def _withdraw_again(self) -> None:
        """After a restart from a snapshot, or a failover, objects have their old names again."""
        new_names = _new_names(self._journal.batches())

        def withdraw(items: list[Item]) -> None:
            # A name that is also a new name may already belong to another object.
            self._withdraw(list(compress(items, ~new_names.has(item.name for item in items))))

        def withdraw_headers(items: list[Item]) -> None:
            withdraw(self._unless_foreign(items, [body.name for body in _bodies(items)]))

        self._each(withdraw_headers, lambda item: item.body)
        self._each(withdraw, lambda item: item.is_held and not item.body)

    def _place(self, items: list[Item]) -> None:
        sources = [self._aside(item.name) if item.is_held else item.name for item in items]
        moves = [(old, item.new_name or "") for old, item in zip(sources, items, strict=True)]
        if not self._trusts_stamps:
            moves = list(compress(moves, self._have_stamps(sources, items)))
        stuck = (old for old, _ in self._move(moves) if not old.startswith(self._journal.prefix))
        self._move([(name, self._aside(name)) for name in stuck])

    def _place_headers(self, items: list[Item]) -> None:
        """A header follows only its own body, and a body that has lost its header goes too."""
        bodies = _bodies(items)
        is_placed = self._have_stamps([body.new_name or "" for body in bodies], bodies)
        items = list(compress(items, is_placed))
        self._place(items)
        sizes = self._server.sizes([item.new_name or "" for item in items])
        alone = compress(_bodies(items), (size is None for size in sizes))
        self._move([(body.new_name or "", self._aside(body.name)) for body in alone])

    def _recall(self, items: list[Item]) -> None:
        items = list(compress(items, self._have_stamps([i.new_name or "" for i in items], items)))
        direct = [(item.new_name or "", item.name) for item in items if not item.is_held]
        held = [(item.new_name or "", item.name) for item in items if item.is_held]
        stuck = self._move(direct, restores=True)
        self._move([(new_name, self._aside(name)) for new_name, name in held + stuck])

    def _recall_headers(self, items: list[Item]) -> None:
        """Headers are all alike, so only the body's stamp shows whether one is this run's."""
        names = [body.new_name or "" for body in _bodies(items)]
        self._recall(self._unless_foreign(items, names))

    def _restore(self, items: list[Item]) -> None:
        self._move([(self._aside(item.name), item.name) for item in items], restores=True)

    def _restore_headers(self, items: list[Item]) -> None:
        self._restore(self._unless_foreign(items, [body.name for body in _bodies(items)]))

    def _unless_foreign(self, headers: list[Item], body_names: list[str]) -> list[Item]:
        """Leaves out each header whose body's name holds a page that an engine wrote since."""
        found = zip(stamps(self._server, body_names), _bodies(headers), strict=True)
        return list(compress(headers, (stamp in (None, body.stamp) for stamp, body in found)))

    def _have_stamps(self, names: list[str], objects: Sequence[Item | Body]) -> list[bool]:
        found = zip(stamps(self._server, names), objects, strict=True)
        return [stamp is not None and stamp == each.stamp for stamp, each in found]

    def _move(self, moves: list[tuple[str, str]], restores: bool = False) -> list[tuple[str, str]]:
        """Returns the moves that cannot be made, because another object has the new name."""
        outcomes = self._server.rename(moves)
        taken = [m for m, outcome in zip(moves, outcomes, strict=True) if outcome is Renamed.TAKEN]
        olds, news = (stamps(self._server, [move[end] for move in taken]) for end in (0, 1))
        # A rename that was cut short leaves the same object under both names.
        found = list(zip(taken, olds, news, strict=True))
        copied = [move[0] for move, old, new in found if old == new]
        self._server.delete(copied)
        self._restored += restores * (outcomes.count(Renamed.DONE) + len(copied))
        return [move for move, old, new in found if old not in (None, new)]

    def _each(self, step: Callable[[list[Item]], None], takes: Callable[[Item], object]) -> None:
        stage = Stage(self._run.phase.value.capitalize(), "objects", self._journal.count)
        for batch in tracked(self._journal.batches(), stage, lambda batch: len(batch.items)):
            if items := list(filter(takes, batch.items)):
                step(items)

    def _listing(self) -> Iterable[list[str]]:
        return tracked(self._server.names(), Stage("Looking for other writers", "objects"), len)


def _bodies(headers: list[Item]) -> list[Body]:
    return [item.body for item in headers if item.body]
