"""Where a server's journals are kept, and what one holds: every move, before any is made."""

from __future__ import annotations

import hashlib
import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

import msgspec
import xxhash

from kvaudit.core.changes import CONTROL, HALF_MIGRATED
from kvaudit.core.findings import Notice
from kvaudit.files import disk
from kvaudit.files.errors import PARSE_ERRORS, Malformed, bad_input, reporting_disk_errors
from kvaudit.migration.journal import JOURNAL, Header, Run, delete_obsolete_runs, next_run, runs_of
from kvaudit.stores.remote import connect
from kvaudit.stores.remote.server import Server
from kvaudit.stores.remote.target import ASIDE

FORMAT, VERSION = "kvaudit-remote-journal", 1


class Body(msgspec.Struct, array_like=True, gc=False):
    """The object that a header describes."""

    name: str
    new_name: str | None
    stamp: int | None


class Item(msgspec.Struct, array_like=True, gc=False):
    name: str
    new_name: str | None
    """None for an object that is set aside."""
    stamp: int | None = None
    """None if the object is not carried, or had already been evicted."""
    is_held: bool = False
    """Whether it is set aside before any object gets a new name."""
    body: Body | None = None
    """Set for the half of a pair that an engine looks up."""


class Batch(msgspec.Struct, forbid_unknown_fields=True):
    items: list[Item]
    kept: list[int]
    """The `name_digest` of some names that do not change."""


def name_digest(name: str) -> int:
    return xxhash.xxh3_64_intdigest(name.encode())


def open_server(
    url: str, given: str | os.PathLike[str] | None, rate: float | None
) -> tuple[Server, Path]:
    """The server, and the folder in `given` that holds its journals. It may not exist yet."""
    server = connect(url, rate)
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "kvaudit")

    def folder(identity: str) -> Path:
        identity = identity.replace("://localhost:", "://127.0.0.1:")
        words = re.sub(r"\W+", "-", identity.partition(" ")[0], flags=re.ASCII)[:64]
        return Path(given or state, f"{words}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}")

    folders = list(map(folder, server.identities))
    return server, next(filter(os.path.isdir, folders), folders[0])


def unfinished_run_notices(folder: Path, url: str) -> list[Notice]:
    with reporting_disk_errors(folder, "Fix the error, or name another folder with --journal"):
        is_midway = any(run.phase.is_midway for run in runs_of(folder))
    return [Notice("half-migrated", HALF_MIGRATED.format(url), is_doubt=True)] * is_midway


def write_journal(folder: Path, header: Header, count: int, batches: Iterable[Batch]) -> Run:
    run = next_run(folder)
    first = {"format": FORMAT, "version": VERSION, "secret": secrets.token_hex(16), "count": count}
    head = json.dumps(first | msgspec.structs.asdict(header)).encode()

    def lines() -> Iterator[bytes]:
        digest = xxhash.xxh3_128()
        for line in chain([head], map(msgspec.json.encode, batches)):
            digest.update(line := line + b"\n")
            yield line
        yield _last_line(digest)

    try:
        with suppress(FileExistsError):
            disk.mkdir(os.path.join(folder, CONTROL))
        disk.mkdir(run.path)
        disk.write(os.path.join(run.path, JOURNAL), lines())
        for path in (os.path.join(run.path, JOURNAL), run.path, folder, folder.parent):
            disk.sync(str(path))
    except BaseException:
        with suppress(OSError):  # The next run deletes whatever is left.
            delete_obsolete_runs(folder)
        raise
    return run


class RemoteJournal:
    """The whole file is checked when it is opened, so that no step acts on a damaged journal."""

    def __init__(self, run: Run) -> None:
        place = Path(run.path, JOURNAL)
        self._file = place.open("rb")  # it stays open while its folder is renamed
        try:
            first = json.loads(self._file.readline())
            if not isinstance(first, dict) or first.get("format") != FORMAT:
                raise Malformed("not kvaudit's journal of a remote store")
            if first.get("version") != VERSION:
                raise Malformed(
                    f"this kvaudit reads journals of version {VERSION} only; upgrade it"
                )
            self._lines = self._count_lines()
            self.header = msgspec.convert(first, Header)
            self.count: int = first["count"]
            self._secret = bytes.fromhex(first["secret"])
        except PARSE_ERRORS as error:
            self.close()
            raise bad_input(str(place), error) from None
        self.prefix = f"{ASIDE}{hashlib.sha256(self._secret).hexdigest()[:16]}/"
        """Of the names that this run sets objects aside under."""

    def close(self) -> None:
        self._file.close()

    def aside(self, name: str) -> str:
        """The set-aside name for an old name. Without the secret, no one can test a salt on it."""
        digest = hashlib.blake2b(name.encode(), digest_size=15, key=self._secret)
        return self.prefix + digest.hexdigest()

    def batches(self) -> Iterator[Batch]:
        """Rewinds the file, so only one iteration may run at a time."""
        self._file.seek(0)
        self._file.readline()
        for _ in range(self._lines - 1):
            yield msgspec.json.decode(self._file.readline(), type=Batch)

    def _count_lines(self) -> int:
        self._file.seek(0)
        digest = xxhash.xxh3_128()
        for number, line in enumerate(self._file):
            if line == _last_line(digest):
                return number
            digest.update(line)
        raise Malformed("the journal is damaged or cut short")


def _last_line(digest: xxhash.xxh3_128) -> bytes:
    return b'{"end":"%b"}\n' % digest.hexdigest().encode()
