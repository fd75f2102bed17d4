"""A disk that forgets what was not synced.

Writes really happen, and a model follows each. So the model can say what a kill or a power cut
would have left at any of them, and put that on the disk. It promises only what POSIX does: a write
is whole or absent, and is safe only once its file, or each folder that it changed, is synced.
"""

import itertools
import os
import shutil
import stat
from contextlib import contextmanager
from functools import cached_property, partial
from typing import NamedTuple

import pytest

from kvaudit.files import disk

TOP = 0
OPERATIONS = (
    *("mkdir", "write", "link", "clone", "copy", "rename", "unlink", "rmdir"),
    *("take_access", "take_times", "sync", "sync_filesystem"),
)


class Data(NamedTuple):
    content: bytes
    link: str | None = None
    """A hard link to the real file, which keeps its inode and its times."""


class Write(NamedTuple):
    """Cells are `(folder, name)` for a node or None, `("mode", node)` and `("data", node)`."""

    cells: dict
    unsynced: frozenset


class Moment:
    def __init__(self, durable, pending=()):
        self.durable, self.pending = durable, tuple(pending)

    @cached_property
    def cells(self):
        cells = dict(self.durable)
        for write in self.pending:
            cells.update(write.cells)
        return cells

    @cached_property
    def nodes(self):
        """By path, parents first."""
        inside = {}
        for (folder, name), node in self.cells.items():
            if isinstance(folder, int) and node is not None:
                inside.setdefault(folder, []).append((name, node))
        found = list(inside.get(TOP, ()))
        for path, node in found:
            found += [(f"{path}/{name}", child) for name, child in inside.get(node, ())]
        return dict(found)

    @cached_property
    def picture(self):
        """As `picture` would find it."""
        cells, none = self.cells, Data(None)
        return {
            path: (cells["mode", node], cells.get(("data", node), none).content)
            for path, node in self.nodes.items()
        }

    def after(self, cells, *unsynced):
        return Moment(self.durable, (*self.pending, Write(cells, frozenset(unsynced))))

    def synced(self, node):
        pending = [write._replace(unsynced=write.unsynced - {node}) for write in self.pending]
        safe, rest = _with_causes(pending, lambda write: not write.unsynced)
        return Moment(Moment(self.durable, safe).cells, rest)

    def power_cuts(self, random):
        """All lost, none lost, the last alone kept, one alone lost, and a seeded half."""
        yield Moment(self.durable)
        if not self.pending:
            return
        yield Moment(self.cells)
        last, other = self.pending[-1], random.choice(self.pending)
        choices = (lambda w: w is last, lambda w: w is not other, lambda _: random.random() < 0.5)
        for survives in choices:
            kept, lost = _with_causes(self.pending, survives)
            cut = [_cut_short(write) for write in lost if random.random() < 0.5]
            yield Moment(Moment(self.durable, kept + cut).cells)


def _with_causes(writes, is_chosen):
    """A write cannot outlive an earlier one to the same name, since it built on that."""
    chosen, rest, touched = [], [], set()
    for write in reversed(writes):
        if is_chosen(write) or not touched.isdisjoint(write.cells):
            chosen.append(write)
            touched.update(write.cells)
        else:
            rest.append(write)
    return chosen[::-1], rest[::-1]


def _cut_short(write):
    data = {cell: value for cell, value in write.cells.items() if isinstance(value, Data)}
    halves = {cell: Data(value.content[: len(value.content) // 2]) for cell, value in data.items()}
    return write._replace(cells=halves)


def picture(top):
    """Each path's mode and contents. A folder's contents are None."""
    found, folders = {}, [""]
    for folder in folders:
        for entry in list(os.scandir(f"{top}/{folder}")):
            content = None if entry.is_dir() else _read(entry.path)
            found[folder + entry.name] = (stat.S_IMODE(entry.stat().st_mode), content)
            folders += [f"{folder}{entry.name}/"] if content is None else []
    return found


def _read(path):
    with open(path, "rb", buffering=0) as file:
        return file.read()


class Machine:
    """Follows all that is written below `top`."""

    def __init__(self, top, vault):
        self._top, self._vault, self._numbers = str(top), str(vault), itertools.count(TOP + 1)
        self.now, self.moments, self._fault = Moment({}), [], None
        for path in picture(top):
            self._created(f"{top}/{path}")
        self.now = Moment(self.now.cells)

    def restore(self, moment):
        for name in os.listdir(self._top):
            path = f"{self._top}/{name}"
            shutil.rmtree(path) if os.path.isdir(path) else os.unlink(path)
        for name, node in moment.nodes.items():
            path, data = f"{self._top}/{name}", moment.cells.get(("data", node))
            if data is None:
                os.mkdir(path)
            elif data.link:
                os.link(data.link, path)
            else:
                with open(path, "xb") as file:
                    file.write(data.content)
            os.chmod(path, moment.cells["mode", node])
        self.now = moment

    @contextmanager
    def running(self, fault=None):
        """Fills `moments`: one before each write. `fault(number)` may give it an errno."""
        self.moments, self._fault = [], fault
        with pytest.MonkeyPatch.context() as patch:
            for name in OPERATIONS:
                patch.setattr(disk, name, partial(self._call, name, getattr(disk, name)))
            yield

    def _call(self, name, function, path, *arguments):
        code = self._fault and self._fault(len(self.moments))
        self.moments.append(self.now)
        if code:
            if name == "write":
                function(path, [b"".join(arguments[0])[:9]])
                self._created(path)
            raise OSError(code, os.strerror(code), path)
        if name == "sync_filesystem":
            self.now = Moment(self.now.cells)
        elif name == "sync":
            os.lstat(path)
            self.now = self.now.synced(self._node(path))
        else:
            before = self.now
            function(path, *arguments)
            if self.now is before:  # or it was made of other writes, which were followed
                self._follow(name, path, *arguments)

    def _follow(self, name, path, other=None):
        if name in ("mkdir", "write"):
            self._created(path)
        elif name in ("copy", "clone"):
            self._created(other)
        elif name == "take_access":
            node = self._node(path)
            self.now = self.now.after({("mode", node): stat.S_IMODE(other.st_mode)}, node)
        elif name != "take_times":
            cells = {} if name == "link" else {self._cell(path): None}
            cells |= {self._cell(other): self._node(path)} if other else {}
            self.now = self.now.after(cells, *(folder for folder, _ in cells))

    def _created(self, path):
        node, cell, mode = next(self._numbers), self._cell(path), os.lstat(path).st_mode
        facts = {("mode", node): stat.S_IMODE(mode)}
        facts |= {("data", node): Data(b"")} if stat.S_ISREG(mode) else {}
        self.now = Moment(self.now.durable | facts, self.now.pending).after({cell: node}, cell[0])
        if stat.S_ISREG(mode):
            os.link(path, link := f"{self._vault}/{node}")
            self.now = self.now.after({("data", node): Data(_read(path), link)}, node)

    def _cell(self, path):
        folder, name = os.path.split(path)
        return self._node(folder), name

    def _node(self, path):
        node = TOP
        for name in filter(None, path.removeprefix(self._top).split("/")):
            node = self.now.cells[node, name]
        return node
