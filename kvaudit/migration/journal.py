"""An in-place run's folder, and the journal in it, which lists every move before any is made.

The folder's name holds the run's phase. A run has two steps: it moves files from their old names
into its folder, and from there to their new names. Files that stay in the folder are the
quarantine. A rollback makes the same steps backwards. Each step is synced before the next begins,
and can be repeated after a crash.
"""

from __future__ import annotations

import json
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import xxhash

from kvaudit.core.changes import CONTROL, Amount, Phase, file_stamp, parse_run, same_stamp
from kvaudit.core.errors import InputError
from kvaudit.files import disk
from kvaudit.files.errors import PARSE_ERRORS, Malformed, bad_input, unreadable
from kvaudit.files.walk import check_name, parent

JOURNAL = "journal"
ORIGIN = "origin"
"""An empty file whose status the journal records, to tell whether the cache has been copied."""
_FILES_PER_FOLDER = 4096

FORMAT, VERSION = "kvaudit-journal", 1
_ROWS_PER_LINE = 1000
_LONGEST_LINE = 64 << 20

_Stamp = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
_Time = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_Id = Annotated[int, msgspec.Meta(ge=0, lt=2**32 - 1)]
_FolderMode = Annotated[int, msgspec.Meta(ge=stat.S_IFDIR, le=stat.S_IFDIR | 0o7777)]


@dataclass(frozen=True)
class Run:
    root: Path
    number: int
    phase: Phase

    @cached_property
    def name(self) -> str:
        return f"{CONTROL}/{self.number:04}.{self.phase.value}"

    @property
    def path(self) -> str:
        return os.path.join(self.root, self.name)

    def holding_folders(self, items: int) -> list[str]:
        """The subfolders that hold that many files."""
        return [parent(self.holding_name(first)) for first in range(0, items, _FILES_PER_FOLDER)]

    def holding_name(self, item: int) -> str:
        """Where the run keeps a file. It is a bare number, so no engine takes it for an entry."""
        return f"{self.name}/{item // _FILES_PER_FOLDER}/{item}"

    def enter(self, phase: Phase) -> Run:
        """Renames the folder. It always syncs, since a killed process may have renamed it."""
        entered = replace(self, phase=phase)
        if entered != self:
            disk.rename(self.path, entered.path)
        disk.sync(os.path.join(self.root, CONTROL))
        return entered


def runs_of(root: Path) -> list[Run]:
    """Oldest first."""
    control = root / CONTROL
    try:
        if not stat.S_ISDIR(os.lstat(control).st_mode):
            raise InputError(
                f"{control}: is not a folder, and kvaudit needs this name for its journals; move it"
            )
        with os.scandir(control) as listing:
            names = [(item.name, item.is_dir(follow_symlinks=False)) for item in listing]
    except (FileNotFoundError, NotADirectoryError):
        return []
    runs = []
    for name, is_folder in names:
        if parsed := parse_run(name):
            runs.append(Run(root, *parsed))
            if not is_folder or runs[-1].name != f"{CONTROL}/{name}":
                raise InputError(f"{control / name}: is not a run that kvaudit wrote; move it")
    if len({run.number for run in runs}) < len(runs):
        raise InputError(
            f"{control}: two runs have the same number. Two copies of the cache may have been "
            "merged"
        )
    return sorted(runs, key=lambda run: run.number)


def delete_obsolete_runs(root: Path) -> None:
    """Deletes the runs that no rollback needs, and the control folder once it is empty."""
    for run in runs_of(root):
        if run.phase.can_be_deleted:
            disk.remove_tree(run.enter(run.phase).path)
    control = os.path.join(root, CONTROL)
    with suppress(FileNotFoundError):
        disk.sync(control)
        if not os.listdir(control):
            disk.rmdir(control)
            disk.sync(str(root))


def next_run(root: Path) -> Run:
    """The run to prepare next. Its folder does not exist yet."""
    delete_obsolete_runs(root)
    return Run(root, max((run.number for run in runs_of(root)), default=0) + 1, Phase.PREPARING)


class Item(NamedTuple):
    """One file. Its position in the journal is its number in the run's folder."""

    name: str | None
    """None for a file that the run creates."""
    new_name: str | None
    """None for a file that goes to the quarantine."""
    stamp: _Stamp | None

    @property
    def moves(self) -> bool:
        return self.name != self.new_name


class FolderRecord(NamedTuple):
    """A folder that the run writes in. A new one has the attributes of a matching old one."""

    name: str
    existed: bool
    st_mode: _FolderMode
    st_uid: _Id
    st_gid: _Id
    st_atime_ns: _Time
    st_mtime_ns: _Time


class Header(msgspec.Struct, frozen=True):
    """The first line of a journal. Released journals have these field names, so keep them."""

    command: str
    """A digest that identifies the command."""
    evidence: str
    """A digest of its other options, and of the versions of its input files."""
    report: dict[str, Any]
    reveals: bool = False
    """Whether the report shows secrets."""
    keystone: str | None = None
    """A snapshot's manifest. It leaves first and returns last, so half a snapshot never opens."""
    origin: tuple[_Stamp, _Time] = (0, 0)
    """The stamp and change time of the `ORIGIN` file."""
    dropped: tuple[int, int] = (0, 0)
    """The entries and bytes that the run is to remove. Release 0.1.0 did not record them."""


class _Line(msgspec.Struct, forbid_unknown_fields=True):
    folders: list[FolderRecord] = []
    items: list[Item] = []


def origin_of(run: Run) -> tuple[int, int]:
    """Includes the change time, because a copy may get the original's inode by chance."""
    path = Path(run.path, ORIGIN)
    try:
        status = os.lstat(path)
    except FileNotFoundError as error:
        raise unreadable(path, error) from None
    return file_stamp(status), status.st_ctime_ns


def encode(
    header: Header, folders: Iterable[FolderRecord], items: Iterable[Item]
) -> Iterator[bytes]:
    digest = xxhash.xxh3_128()

    def line(value: object) -> bytes:
        data = json.dumps(value, separators=(",", ":")).encode() + b"\n"
        digest.update(data)
        return data

    yield line({"format": FORMAT, "version": VERSION} | msgspec.structs.asdict(header))
    # Most files keep their name. An empty new name means that, and halves the journal.
    short_items = ((name, "" if new == name else new, stamp) for name, new, stamp in items)
    for kind, rows in (("folders", iter(folders)), ("items", short_items)):
        while batch := list(islice(rows, _ROWS_PER_LINE)):
            yield line({kind: batch})
    yield line({"end": digest.hexdigest()})


class Journal:
    """The whole file is checked when it is opened, so that no step acts on a damaged journal."""

    def __init__(self, run: Run) -> None:
        self._place = Path(run.path, JOURNAL)
        try:
            descriptor = os.open(self._place, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            raise unreadable(self._place, error) from None
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise InputError(f"{self._place}: is not a file")
        self._file = open(descriptor, "rb")  # noqa: SIM115 - stays open while its folder is renamed
        self.folders: list[FolderRecord] = []
        """Parents first."""
        self.count = 0
        """The number of items."""
        try:
            self.header, origin = self._check(), origin_of(run)
        except BaseException:
            self.close()
            raise
        self.is_copy = origin != self.header.origin
        """Whether the cache was copied since the run. Inodes then cannot be compared."""
        self.has_times: bool = same_stamp(origin[0], self.header.origin[0], is_copy=True)
        """False for a copy that lost the files' times. Stamps then cannot be compared at all."""

    def close(self) -> None:
        self._file.close()

    def items(self) -> Iterator[Item]:
        """Rewinds the file, so only one iteration may run at a time."""
        rows = (
            row
            for line in islice(self._lines(), 1, None)
            for row in json.loads(line).get("items", ())
        )
        for name, new_name, stamp in rows:
            yield Item(name, name if new_name == "" else new_name, stamp)

    def quarantined(self, run: Run) -> Amount:
        """The entries that are now in the folder of the run, which must not be midway."""
        planned, found = 0, []
        for number, item in enumerate(self.items()):
            planned += item.new_name is None
            if item.name and item.stamp is not None:
                with suppress(FileNotFoundError):
                    status = os.lstat(os.path.join(run.root, run.holding_name(number)))
                    found.append(status.st_size * stat.S_ISREG(status.st_mode))
        if self.header.keystone:  # a snapshot's files hold many pages, and some of them stay
            return Amount(*self.header.dropped) if len(found) == planned else Amount()
        return Amount(len(found), sum(found))

    def _lines(self) -> Iterator[bytes]:
        self._file.seek(0)
        return iter(lambda: self._file.readline(_LONGEST_LINE), b"")

    def _check(self) -> Header:
        digest, number, header = xxhash.xxh3_128(), 1, None
        try:
            for line in self._lines():
                value = json.loads(line)
                if header is None:
                    header = _header(value)
                elif value == {"end": digest.hexdigest()} and not self._file.read(1):
                    return header
                elif isinstance(value, dict) and "end" in value:
                    raise Malformed("the journal is damaged: its checksum is wrong")
                else:
                    self._check_line(msgspec.convert(value, _Line))
                digest.update(line)
                number += 1
            raise Malformed("the journal is cut short")
        except PARSE_ERRORS as error:
            raise bad_input(f"{self._place}:{number}", error) from None

    def _check_line(self, line: _Line) -> None:
        for folder in line.folders:
            if folder.name:
                self._check_name(f"{folder.name}/file")
        for name, new_name, _ in line.items:
            if name is None and not new_name:
                raise Malformed("a file has no name")
            for each in (name, new_name or None):
                if each is not None:
                    self._check_name(each)
        self.folders += line.folders
        self.count += len(line.items)

    def _check_name(self, name: str) -> None:
        check_name(name, self._place)
        os.fsencode(name)


def _header(value: object) -> Header:
    if not isinstance(value, dict) or value.get("format") != FORMAT:
        raise Malformed("not a kvaudit journal")
    if value.get("version") != VERSION:
        raise Malformed(f"this kvaudit reads journals of version {VERSION} only; upgrade it")
    return msgspec.convert(value, Header)
