"""Every question that the runtime asks of its scheme."""

from __future__ import annotations

from collections.abc import Sequence

from kvaudit.core.request import Request
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Scope
from kvaudit.runtime.tree import Block, Node, Token

LoggedToken = int | dict[str, str]


def logged(tokens: Sequence[Token]) -> list[LoggedToken]:
    """Tokens as a request log or a snapshot's index spells them."""
    return [{"digest": token.hex()} if isinstance(token, bytes) else token for token in tokens]


class Keyer:
    def __init__(self, scheme: Scheme, block_size: int) -> None:
        if not scheme.chained or scheme.reach:
            raise ValueError(f"a key of {scheme} does not stand for a prefix, so it fits no tree")
        self.scheme = scheme
        self.block_size = block_size

    def root(self, scope: Scope) -> bytes:
        """Where a scheme has no roots, its keys alone keep namespaces apart."""
        return self.scheme.reuse_root(scope) or self.scheme.suffix(scope).encode()

    def reuses_partly(self, scope: Scope) -> bool:
        return self.scheme.short_blocks and self.scheme.reuse_root(scope) is not None

    def chain(self, scope: Scope, tokens: Sequence[Token]) -> list[bytes]:
        return self.scheme.keys(_request(scope, tokens), self.block_size)

    def child(self, scope: Scope, parent: Node, tokens: Sequence[Token]) -> bytes:
        """The key of one block of `tokens` that follows `parent`."""
        if isinstance(parent, Block) and self.scheme.resumable:
            return self.scheme.keys(_request(scope, tokens), self.block_size, parent.key)[0]
        while isinstance(parent, Block):
            tokens, parent = (*parent.tokens, *tokens), parent.parent
        return self.chain(scope, tokens)[-1]


def _request(scope: Scope, tokens: Sequence[Token]) -> Request:
    try:
        return Request.of({"tokens": logged(tokens), **scope.as_record()})
    except OverflowError:
        raise ValueError("a token must be an integer from 0 to 2^64-1") from None
