"""Finds chunks that were poisoned in the prefix cache (the pool) of the engine in front of a store.

LMCache stores what vLLM computed, including what vLLM took from its own pool. So a chunk can hold
another namespace's KV although its own key is correct. A block of the pool is *suspect* if two
namespaces claim its key there, or if vLLM may have loaded it from a shared chunk. Every chunk whose
prefix has a suspect block is tainted.

Keys are chained, so two requests that share any block of the pool share their first block. Only
first blocks are therefore hashed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from xxhash import xxh3_128_digest

from kvaudit.audit.blocks import Blocks, PoolBlocks
from kvaudit.audit.claims import claims, colliding_rows, owners
from kvaudit.core.columns import Ids, Mask, at_or_below, marked, tops
from kvaudit.core.hasher import Hasher
from kvaudit.core.request import Request
from kvaudit.core.scheme import Scheme

POOL_BLOCK_SIZE = 16


class _IdealKeys(Scheme):
    """A scheme that keeps all namespaces apart and refuses no request, for first blocks only.

    It gives a block a key in the pool even if no real generation can hash its request.
    """

    name = engine = "ideal"
    fields = ""
    key_size = 16

    def __init__(self) -> None:
        self.options = {}

    def keys(self, request: Request, block_size: int, parent: bytes | None = None) -> list[bytes]:
        tokens = request.tokens[:block_size].tolist()
        block = ascii((tuple(request.scope.namespace), tokens)).encode()
        return [xxh3_128_digest(block)] if len(tokens) == block_size else []


_IDEAL = _IdealKeys()


def pool_hasher(generations: Sequence[Scheme], chunk_size: int) -> Hasher:
    """`generations` are those that the engine may have run, oldest first."""
    return Hasher([*generations, _IDEAL], min(POOL_BLOCK_SIZE, chunk_size))


def pool_generations(pool: PoolBlocks) -> list[Scheme]:
    return [scheme for scheme in pool.blocks.keys if scheme != _IDEAL]


def suspect_blocks(blocks: Blocks, schemes: Sequence[Scheme], shared: Mask) -> Mask:
    """The pool's rows that two namespaces claim, or that may come from a `shared` stored key."""
    assert blocks.pool is not None
    pool = blocks.pool.blocks
    suspect = same_pool_key(blocks.pool, pool_rows_of(blocks, schemes, shared))
    for scheme in pool_generations(blocks.pool):
        suspect |= claims(pool, [scheme]).shared[pool.keys[scheme]]
    return same_pool_key(blocks.pool, suspect)


def pool_rows_of(blocks: Blocks, schemes: Sequence[Scheme], keys: Mask) -> Mask:
    """The pool's rows for the first blocks of the prompts that have these stored keys."""
    assert blocks.pool is not None
    rows = blocks.rows_claiming(schemes, keys)
    chunk, block = blocks.pool.links.T
    firsts = marked(tops(blocks.parent)[rows] if rows.any() else chunk[:0], len(blocks))
    return marked(block[firsts[chunk]], len(blocks.pool.blocks))[:-1]


def same_pool_key(pool: PoolBlocks, rows: Mask) -> Mask:
    """The given rows, and all that have the same key as one of them in any generation."""
    count = pool.blocks.key_count
    found: Mask = np.any([marked(k[rows], count)[k] for k in pool.blocks.keys.values()], axis=0)
    return found


def built_on(blocks: Blocks, schemes: Sequence[Scheme], pool_rows: Mask) -> Mask:
    """The stored keys of all chunks whose prompt starts with one of these rows of the pool."""
    assert blocks.pool is not None
    chunk, block = blocks.pool.links.T
    rows = at_or_below(blocks.parent, marked(chunk[pool_rows[block]], len(blocks))[:-1])
    return blocks.keys_of(schemes, rows)


def pool_collisions(pool: PoolBlocks) -> Iterator[tuple[Scheme, Ids, Ids]]:
    """Each pair of namespaces that collide in the pool, under the newest generation where they do.

    Yields the generation, the rows of one namespace, and the rows of the other.
    """
    blocks, reported = pool.blocks, set[frozenset[int]]()
    namespace = blocks.scopes.namespace[blocks.scope]
    for scheme in reversed(pool_generations(pool)):
        owner = owners(blocks, [scheme])
        pairs: dict[frozenset[int], list[tuple[int, int]]] = defaultdict(list)
        for row in colliding_rows(blocks, scheme, owner).tolist():
            other = int(owner[blocks.keys[scheme][row]])
            pair = sorted((other, row), key=namespace.__getitem__)
            pairs[frozenset(namespace[pair].tolist())].append((pair[0], pair[1]))
        for namespaces, rows in pairs.items():
            if namespaces not in reported:
                ours, theirs = np.array(rows, np.int32).T
                yield scheme, ours, theirs
        reported.update(pairs)
