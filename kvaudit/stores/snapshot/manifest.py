"""`manifest.json`: what made the keys, and which files hold the pages."""

from __future__ import annotations

import codecs
import os
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Annotated, Any

import msgspec

from kvaudit.files.errors import PARSE_ERRORS, Malformed, bad_input
from kvaudit.stores.snapshot.folder import Folder

MANIFEST = "manifest.json"
INDEX = "index.jsonl"
FORMAT = "kvaudit-snapshot"
VERSION = 1
MAX_BYTES = 64 << 20

TOKEN_AXES: Mapping[str, int | None] = {"HND": 3, "NHD": 2, "opaque": None}
"""By layout: the axis of a page that runs over its tokens."""


class ShardEntry(msgspec.Struct):
    file: str
    pages: Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


class Manifest(msgspec.Struct):
    scheme: Annotated[str, msgspec.Meta(min_length=1)]
    block_size: Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
    layout: str = "HND"
    shards: list[ShardEntry] = []

    def fits(self, page_shape: tuple[int, ...]) -> bool:
        """Whether a page of this shape can be a block in this layout."""
        axis = TOKEN_AXES[self.layout]
        return axis is None or (
            len(page_shape) == 5 and page_shape[1] in (1, 2) and page_shape[axis] == self.block_size
        )


def read_manifest(folder: Folder) -> tuple[Manifest, dict[str, Any]]:
    """The manifest, and its JSON with the fields that this version does not know."""
    with folder.reading(MANIFEST) as descriptor:
        size = os.fstat(descriptor).st_size
        text = os.pread(descriptor, min(size, MAX_BYTES), 0)
    try:
        if size > MAX_BYTES:
            raise Malformed(f"larger than {MAX_BYTES >> 20} MiB")
        document = msgspec.json.decode(text.removeprefix(codecs.BOM_UTF8), type=dict[str, Any])
        return parse_manifest(document), document
    except PARSE_ERRORS as error:
        raise bad_input(folder.path / MANIFEST, error) from None


def parse_manifest(document: Mapping[str, Any]) -> Manifest:
    if document.get("format") != FORMAT:
        raise Malformed(f'format is not "{FORMAT}"')
    version = document.get("version")
    if type(version) is not int:
        raise Malformed("version is missing or not an integer")
    if version != VERSION:
        raise Malformed(f"version {version} is unknown; this kvaudit reads version {VERSION}")
    manifest = msgspec.convert(document, Manifest)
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
