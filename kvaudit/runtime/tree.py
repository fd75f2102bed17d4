"""The radix tree of reusable blocks, and the keys that it is built from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kvaudit.core.request import Request
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import Namespace, Scope

Token = int | bytes
"""A token id, or the 32-byte digest that stands for an image."""
LoggedToken = int | dict[str, str]

_FIELDS = ("lora_id", "salt")
DEFAULT_PRIORITY = 35
PARTIAL_MATCH_FANOUT = 32
"""With this many siblings or more, only a key can match: comparing tokens would cost too much."""


@dataclass(eq=False, repr=False)
class Node:
    """A root of the tree, and the base class of a block."""

    key: bytes
    children: dict[bytes, Block] = field(default_factory=dict, init=False)

    def descendants(self) -> Iterator[Block]:
        """Each block comes before its children."""
        stack = list(reversed(self.children.values()))
        while stack:
            yield (block := stack.pop())
            stack.extend(reversed(block.children.values()))

    def closest_child(self, tokens: Sequence[Token]) -> tuple[Block | None, int]:
        """The first child with the longest prefix in common with `tokens`, and that length."""
        closest, longest = None, 0
        for child in self.children.values():
            if (length := _common_prefix(child.tokens, tokens)) > longest:
                closest, longest = child, length
        return closest, longest


@dataclass(eq=False, repr=False)
class Block(Node):
    parent: Node
    tokens: tuple[Token, ...]
    page: int
    writer: Scope
    foreign: bool
    """Whether the page was computed or copied from KV that is not purely the writer's."""
    priority: int = DEFAULT_PRIORITY
    last_used: int = 0

    def is_foreign_to(self, namespace: Namespace) -> bool:
        return self.foreign or self.writer.namespace != namespace


@dataclass(frozen=True, repr=False)
class Match:
    blocks: Sequence[Block] = ()
    """The last one may be matched only in part."""
    length: int = 0


class RadixTree:
    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self.roots: dict[bytes, Node] = {}

    def __iter__(self) -> Iterator[Block]:
        for root in self.roots.values():
            yield from root.descendants()

    def root(self, key: bytes) -> Node:
        """The root of that key. A new one joins the tree with its first child."""
        return self.roots.get(key) or Node(key)

    def match(
        self, root: bytes, keys: Sequence[bytes], tokens: Sequence[Token], *, partial: bool
    ) -> Match:
        """Follows `keys` to the first miss. As in the engines, an equal key is trusted."""
        node = self.root(root)
        blocks: list[Block] = []
        for key in keys:
            if key not in node.children:
                break
            blocks.append(node := node.children[key])
        length = min(len(blocks) * self.block_size, len(tokens))
        if partial and len(node.children) < PARTIAL_MATCH_FANOUT:
            closest, common = node.closest_child(tokens[length : length + self.block_size])
            if closest:
                return Match([*blocks, closest], length + common)
        return Match(blocks, length)

    def covers(self, parent: Node, key: bytes, tokens: Sequence[Token]) -> bool:
        """Whether `parent` has this block, or one that starts with all of a short one."""
        is_short = len(tokens) < self.block_size
        return key in parent.children or (
            is_short and parent.closest_child(tokens)[1] == len(tokens)
        )

    def insert(self, block: Block) -> list[Block]:
        """Adds a block that is not covered. Returns the shorter siblings that it replaces."""
        parent = block.parent
        replaced = [
            sibling
            for sibling in parent.children.values()
            if _common_prefix(sibling.tokens, block.tokens) == len(sibling.tokens) < self.block_size
        ]
        for sibling in replaced:
            del parent.children[sibling.key]
        parent.children[block.key] = block
        if not isinstance(parent, Block):
            self.roots[parent.key] = parent
        return replaced

    def remove(self, block: Block) -> list[Block]:
        """Removes a block with all that was built on it, and returns them."""
        parent = block.parent
        del parent.children[block.key]
        if not isinstance(parent, Block) and not parent.children:
            del self.roots[parent.key]
        return [block, *block.descendants()]


def _common_prefix(left: Sequence[Token], right: Sequence[Token]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(left, right, strict=False)) if a != b)
    return next(differences, min(len(left), len(right)))


def logged(tokens: Sequence[Token]) -> list[LoggedToken]:
    """Tokens as a request log or a snapshot's index spells them."""
    return [{"digest": token.hex()} if isinstance(token, bytes) else token for token in tokens]


class Keyer:
    """Computes the keys of a tree's blocks under one scheme."""

    def __init__(self, scheme: Scheme, block_size: int) -> None:
        if not scheme.chained or scheme.reach:
            raise ValueError(
                f"the keys of {scheme} do not cover the prefix, so a prefix tree cannot use them"
            )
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


class ReuseScope(Scope):
    """`ReuseScope(lora_id=None, salt=None)`, by position or by name.

    It keeps its fields in the order they were spelled, because the `untagged` scheme hashes them
    in that order. Compare `.namespace` to ask whether two scopes mean the same.
    """

    def __init__(self, *values: int | str | None, **named: int | str | None) -> None:
        fields = dict(zip(_FIELDS, values, strict=False)) | named
        if len(fields) != len(values) + len(named) or not fields.keys() <= set(_FIELDS):
            raise TypeError("ReuseScope takes lora_id and salt, each at most once")
        given = tuple((name, value) for name, value in fields.items() if value is not None)
        for name, value in given:
            is_id = type(value) is int and 0 <= value < 2**64
            if not is_id and not (name == "salt" and isinstance(value, str)):
                raise ValueError(f"{name} must be an integer from 0 to 2^64-1")
        super().__init__(given)
