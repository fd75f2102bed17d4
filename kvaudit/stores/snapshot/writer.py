"""Writes a pool of pages and its index as a new snapshot. It does not need torch."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvaudit.core.changes import NewFile
from kvaudit.core.errors import InputError
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Scope
from kvaudit.files.errors import PARSE_ERRORS, bad_input
from kvaudit.files.staging import publish_files
from kvaudit.stores.snapshot.index import LineParser, edited
from kvaudit.stores.snapshot.manifest import (
    FORMAT,
    INDEX,
    MANIFEST,
    VERSION,
    Manifest,
    encode_manifest,
    parse_manifest,
)
from kvaudit.stores.snapshot.shards import DTYPES, PageFormat, encode_header, page_digests

SHARD_BYTES = 256 << 20
COPY_BYTES = 32 << 20
"""How much is gathered at once. A device that holds a KV pool has little memory to spare."""


class PageArray(Protocol):
    """A torch tensor, a NumPy array, or anything that gives one for a list of rows."""

    def __len__(self) -> int: ...
    def __getitem__(self, rows: Any, /) -> Any: ...


def copy_out(pool: PageArray, rows: list[int]) -> tuple[PageFormat, memoryview]:
    """The format of these pages, and their bytes: row-major, little-endian, in host memory."""
    if _is_tensor(pool):
        dtype, pages = _from_tensor(pool, rows)
    elif _is_tensor(taken := pool[rows]):
        dtype, pages = _from_tensor(taken, slice(None))
    else:
        pages = np.asarray(taken)
        dtype = _safetensors_name(pages.dtype.name)
    if pages.shape[:1] != (len(rows),) or not pages.size:
        raise InputError("pool: does not give one page for each row")
    pages = np.ascontiguousarray(pages, pages.dtype.newbyteorder("<"))
    page = PageFormat(dtype, pages.shape[1:], pages.nbytes // len(rows))
    return page, pages.reshape(-1).view(np.uint8).data


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # A caller that has a tensor has imported torch.
    return torch is not None and isinstance(value, torch.Tensor)


def _from_tensor(tensor: Any, rows: list[int] | slice) -> tuple[str, NDArray[Any]]:
    dtype = _safetensors_name(str(tensor.dtype).removeprefix("torch."))
    # Integers can be gathered on every device, and NumPy has them; neither is true of fp8.
    integers = getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}")
    return dtype, tensor.detach().view(integers)[rows].cpu().numpy()


def _safetensors_name(name: str) -> str:
    if name not in DTYPES:
        raise InputError(f"pool: {name} cannot be stored; pass a view of it as uint8")
    return DTYPES[name][0]


def write_snapshot(
    path: str | Path,
    pool: PageArray | None,
    index: Iterable[Mapping[str, Any]],
    *,
    scheme: str | Scheme,
    block_size: int,
    layout: str = "HND",
    pages_per_shard: int | None = None,
) -> None:
    """Creates the folder `path`, whole or not at all, readable only by its owner.

    Each item of `index` is a line of index.jsonl, whose `key` and `parent` may be bytes and whose
    `page` is a row of `pool`. Only those rows are written. Without a pool the result has only an
    index. Nothing may write to the rows until this returns.
    """
    document = {
        "format": FORMAT,
        "version": VERSION,
        "scheme": str(scheme),
        "block_size": block_size,
        "layout": layout,
    }
    try:
        manifest = parse_manifest(document)
    except PARSE_ERRORS as error:
        raise bad_input(path, error) from None
    if pages_per_shard is not None and pages_per_shard < 1:
        raise InputError(f"{path}: pages_per_shard must be at least 1")
    texts, rows = _read_index(index, pool)

    def files() -> Iterator[NewFile]:
        shards: list[dict[str, object]] = []
        lines: Iterable[bytes] = (text + b"\n" for text in texts)
        if pool is not None and rows:
            export = _Export(pool, rows[0], manifest)
            step = pages_per_shard or max(SHARD_BYTES // export.page.size, 1)
            for start in range(0, len(rows), step):
                name, own = f"pages-{len(shards):05}.safetensors", rows[start : start + step]
                shards.append({"file": name, "pages": len(own)})
                yield NewFile(name, partial(export.shard, own))
            lines = (
                edited(text, {"page": page, "digest": export.digests[page].hex()})
                for page, text in enumerate(texts)
            )
        yield NewFile(INDEX, lambda: lines)
        yield NewFile(MANIFEST, lambda: [encode_manifest({**document, "shards": shards})])

    publish_files(Path(path), files())


class _Export:
    """Copies pages out of a pool, and notes the digest of each as it passes."""

    def __init__(self, pool: PageArray, any_row: int, manifest: Manifest) -> None:
        self._pool = pool
        self.page, _ = copy_out(pool, [any_row])
        self.digests: list[bytes] = []
        if not manifest.fits(self.page.shape):
            raise InputError(
                f"pool: a page of shape {list(self.page.shape)} is not a block of "
                f"{manifest.block_size} tokens in layout {manifest.layout}"
            )

    def shard(self, rows: list[int]) -> Iterator[bytes | memoryview]:
        yield encode_header(self.page, len(rows))
        step = max(COPY_BYTES // self.page.size, 1)
        for start in range(0, len(rows), step):
            page, data = copy_out(self._pool, rows[start : start + step])
            if page != self.page:
                raise InputError("pool: its pages differ in shape or dtype")
            self.digests += page_digests([data], page.size)
            yield data


def _read_index(
    index: Iterable[Mapping[str, Any]], pool: PageArray | None
) -> tuple[list[bytes], list[int]]:
    """Each item as JSON that a reader accepts, and, if there is a pool, each item's row in it."""
    parser = LineParser("index")
    texts: list[bytes] = []
    users: dict[int, int] = {}
    for number, item in enumerate(index, 1):
        try:
            fields = {name: _spelled(value) for name, value in item.items()}
            texts.append(msgspec.json.encode(fields, enc_hook=lambda array: array.tolist()))
        except (AttributeError, TypeError, ValueError):
            raise InputError(f"index:{number}: cannot be written as a JSON object") from None
        row = parser.parse(number, texts[-1]).page
        if pool is None:
            continue
        if row is None or not 0 <= row < len(pool):
            raise InputError(f"index:{number}: page is not one of the pool's {len(pool)} rows")
        if users.setdefault(row, number) != number:
            raise InputError(f"index:{number}: page is the same as line {users[row]}'s")
    return texts, list(users)


def _spelled(value: object) -> object:
    if isinstance(value, Scope):
        return value.as_record()
    return value.hex() if isinstance(value, bytes | bytearray) else value
