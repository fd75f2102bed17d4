"""Tokens as SGLang and LMCache hash them: plain ids, in blocks of ready bytes."""

from __future__ import annotations

from kvaudit.core.request import Request, Tokens


def text_tokens(request: Request, engine: str) -> Tokens:
    """The tokens before the first media input.

    Both engines write values of their own over its placeholders. Hashing the placeholders would
    show a collision that they do not have, so the blocks from there on get no key.
    """
    if request.digests:
        raise ValueError(f"{engine} has no digest tokens")
    if request.media:
        return request.tokens[: max(min(item.offset for item in request.media), 0)]
    return request.tokens


def whole_blocks(tokens: Tokens, block_size: int) -> Tokens:
    """One row a whole block."""
    return tokens[: len(tokens) // block_size * block_size].reshape(-1, block_size)


def uint32_runs(tokens: Tokens, block_size: int, dtype: str, engine: str) -> list[bytes]:
    """The bytes of each whole block. `dtype` is `<u4` or `>u4`."""
    blocks = whole_blocks(tokens, block_size)
    if blocks.itemsize > 4 and blocks.max(initial=0) >= 2**32:
        raise ValueError(f"{engine} takes only tokens below 2^32")
    data, step = blocks.astype(dtype, copy=False).tobytes(), 4 * block_size
    return [data[start : start + step] for start in range(0, len(data), step)]
