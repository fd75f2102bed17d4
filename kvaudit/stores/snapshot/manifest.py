"""A snapshot's folder as it stood at one moment, and its `manifest.json`."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

import msgspec

from kvaudit.core.changes import CONTROL, file_stamp
from kvaudit.core.errors import InputError, OperationFailed
from kvaudit.files.errors import PARSE_ERRORS, Malformed, bad_document, unreadable
from kvaudit.files.limits import MAX_BLOCK_SIZE
from kvaudit.files.objects import refuse_huge, refuse_unclear
from kvaudit.files.text import TextInput

MANIFEST = "manifest.json"
INDEX = "index.jsonl"
FORMAT = "kvaudit-snapshot"
VERSION = 1

TOKEN_AXES: Mapping[str, int | None] = {"HND": 3, "NHD": 2, "opaque": None}
"""By layout: the axis of a page that runs over its tokens."""


class SnapshotFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._files = dict(sorted(_walk(path)))
        except OSError as error:
            raise unreadable(path, error) from None

    def stamps(self) -> dict[str, int]:
        """The stamp of everything that is not a folder, by name."""
        return {name: file_stamp(status) for name, status in self._files.items()}

    def size(self, name: str) -> int | None:
        """None unless `name` is a regular file. A symbolic link, which may lead out, is refused."""
        for step in (name, *map(str, PurePosixPath(name).parents)):
            if step in self._files and stat.S_ISLNK(self._files[step].st_mode):
                raise InputError(
                    f"{self.path / step}: is a symbolic link; a snapshot must hold its own files"
                )
        status = self._files.get(name)
        return status.st_size if status and stat.S_ISREG(status.st_mode) else None

    @contextmanager
    def reading(self, name: str) -> Iterator[int]:
        """A descriptor of the file. Fails if the file has changed, before or during the reading."""
        path = self.path / name
        if self.size(name) is None:
            raise InputError(f"{path}: no such file")
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                self._check_unchanged(name)
                yield descriptor
                self._check_unchanged(name)
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            raise self.changed(name) from None
        except OSError as error:
            raise unreadable(path, error) from None

    def changed(self, name: str) -> OperationFailed:
        return OperationFailed(
            f"{self.path / name}: changed while in use; stop the process that writes to it, and "
            "try again"
        )

    def _check_unchanged(self, name: str) -> None:
        if file_stamp(os.lstat(self.path / name)) != file_stamp(self._files[name]):
            raise self.changed(name)


def _walk(root: Path) -> Iterator[tuple[str, os.stat_result]]:
    pending = [""]
    while pending:
        prefix = pending.pop()
        with os.scandir(root / prefix) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    pending += [] if entry.name == CONTROL else [f"{prefix}{entry.name}/"]
                else:
                    yield prefix + entry.name, entry.stat(follow_symlinks=False)


class ShardEntry(msgspec.Struct):
    file: str
    pages: Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class Manifest(msgspec.Struct):
    scheme: Annotated[str, msgspec.Meta(min_length=1)]
    block_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_BLOCK_SIZE)]
    layout: str = "HND"
    shards: list[ShardEntry] = []

    def fits(self, page_shape: tuple[int, ...]) -> bool:
        """Whether a page of this shape can be a block in this layout."""
        axis = TOKEN_AXES[self.layout]
        return axis is None or (
            len(page_shape) == 5 and page_shape[1] in (1, 2) and page_shape[axis] == self.block_size
        )


def read_manifest(folder: SnapshotFolder) -> tuple[Manifest, dict[str, Any]]:
    """The manifest, and its JSON with the fields that this version does not know."""
    with folder.reading(MANIFEST):
        text = TextInput(folder.path / MANIFEST).whole()
    try:
        refuse_huge(text)
        document = msgspec.json.decode(text, type=dict[str, Any])
        refuse_unclear(text, ("format", "version", *Manifest.__struct_fields__))
        return parse_manifest(document), document
    except PARSE_ERRORS as error:
        raise bad_document(folder.path / MANIFEST, text, error) from None


def parse_manifest(document: Mapping[str, Any]) -> Manifest:
    if document.get("format") != FORMAT:
        raise Malformed(f'format is not "{FORMAT}"')
    version = document.get("version")
    if type(version) is not int:
        raise Malformed("version is missing or not an integer")
    if version != VERSION:
        raise Malformed(f"version {version} is unknown; this kvaudit reads version {VERSION}")
    given = {name: value for name, value in document.items() if value is not None}
    manifest = msgspec.convert(given, Manifest)
    if manifest.layout not in TOKEN_AXES:
        raise Malformed(f"layout is not one of {', '.join(TOKEN_AXES)}")
    taken = {MANIFEST, INDEX}
    for number, shard in enumerate(manifest.shards):
        path = PurePosixPath(shard.file)
        if path.is_absolute() or not path.parts or ".." in path.parts or "\0" in shard.file:
            raise Malformed(f"shards[{number}].file is not a path inside the snapshot")
        shard.file = str(path)
        if shard.file in taken:
            raise Malformed(f"shards[{number}].file names a file that is already in use")
        taken.add(shard.file)
    return manifest


def encode_manifest(document: Mapping[str, Any]) -> bytes:
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"
