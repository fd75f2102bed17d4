"""Saves a cache as a snapshot, and restores one."""

from __future__ import annotations

from collections import defaultdict, deque
from pathlib import Path
from typing import Any

from kvaudit.core.errors import InputError
from kvaudit.engines.catalog import get_scheme
from kvaudit.runtime.pool import CacheState
from kvaudit.runtime.tree import Block, Node, Token, logged
from kvaudit.stores.snapshot import IndexLine, Snapshot, write_snapshot
from kvaudit.stores.snapshot.manifest import INDEX
from kvaudit.stores.snapshot.shards import DTYPES


def save(cache: CacheState, path: Path) -> None:
    index = (_index_line(block, cache.records_writers) for block in cache.tree)
    write_snapshot(
        path, cache.pool.tensor, index, scheme=str(cache.scheme), block_size=cache.block_size
    )


def _index_line(block: Block, records_writers: bool) -> dict[str, Any]:
    return {
        "key": block.key.hex(),
        "parent": block.parent.key.hex() if isinstance(block.parent, Block) else None,
        "tokens": logged(block.tokens),
        "scope": block.writer.as_record(),
        **({"foreign": block.foreign} if records_writers else {}),
        "page": block.page,
    }


def restore(cache: CacheState, path: Path) -> None:
    """Loads each block that a request could reach, parents first.

    A migration can leave a block whose parent is gone, or a short block beside a sibling that
    covers it. Neither could ever be served, so neither is loaded.
    """
    snapshot = Snapshot.open(path)
    _check_fit(cache, snapshot, path)
    children: defaultdict[bytes | None, list[IndexLine]] = defaultdict(list)
    for line in sorted(snapshot.lines(), key=lambda line: -len(line.tokens)):
        children[line.parent].append(line)

    held: list[int] = []
    waiting: deque[tuple[Block | None, IndexLine]] = deque((None, line) for line in children[None])
    try:
        while waiting:
            above, line = waiting.popleft()
            tokens = tuple(line.digests.get(i, token) for i, token in enumerate(line.tokens))
            parent = _checked_parent(cache, above, line, tokens, path)
            if cache.tree.covers(parent, line.key, tokens):
                continue
            pages = cache.allocator.allocate(1)
            if pages is None:
                raise InputError(f"{path}: more blocks than the pool's {len(held)} pages")
            held += pages
            cache.pool.load(pages[0], snapshot.read_page(line))
            block = Block(line.key, parent, tokens, pages[0], line.scope, bool(line.foreign))
            cache.allocator.publish(block)
            cache.records_writers &= line.foreign is not None
            if len(tokens) == cache.block_size:
                waiting.extend((block, child) for child in children[line.key])
    finally:
        cache.allocator.release(held)


def _check_fit(cache: CacheState, snapshot: Snapshot, path: Path) -> None:
    if get_scheme(snapshot.scheme) != cache.scheme:
        raise InputError(
            f"{path}: its keys are {snapshot.scheme} and the cache's are {cache.scheme}; "
            f"run `kvaudit migrate --to {cache.scheme}` on it first"
        )
    if snapshot.page_shape is None:
        if any(snapshot.lines()):
            raise InputError(
                f"{path}: no page to restore; the snapshot has only an index, or is damaged"
            )
        return
    pool = cache.pool.tensor
    dtype, _ = DTYPES.get(str(pool.dtype).removeprefix("torch."), (pool.dtype, 0))
    for name, theirs, ours in (
        ("block size", snapshot.block_size, cache.block_size),
        ("layout", snapshot.layout, "HND"),
        ("dtype", snapshot.dtype, dtype),
        ("page shape", list(snapshot.page_shape), list(pool.shape[1:])),
    ):
        if theirs != ours:
            raise InputError(f"{path}: its {name} is {theirs} and the cache's is {ours}")


def _checked_parent(
    cache: CacheState,
    above: Block | None,
    line: IndexLine,
    tokens: tuple[Token, ...],
    path: Path,
) -> Node:
    """The line's parent node. The line's key is recomputed, because it decides who gets a hit."""
    try:
        parent = above or cache.tree.root(cache.keyer.root(line.scope))
        if cache.keyer.child(line.scope, parent, tokens) != line.key:
            raise ValueError("the key does not match the hash of the line's tokens and scope")
    except ValueError as error:
        raise InputError(f"{path / INDEX}:{line.number}: {error}") from None
    return parent
