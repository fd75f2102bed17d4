"""What the rest of kvaudit may assume about a way of making keys."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Literal

import numpy as np

from kvaudit.core.columns import KeyBytes
from kvaudit.core.request import Request
from kvaudit.core.scope import Scope

Kind = Literal["storage", "event"]


class MissingField(ValueError):
    """The engine hashed a field of this request that the record does not give."""

    def __init__(self, field: str) -> None:
        super().__init__(field)
        self.field = field

    def __str__(self) -> str:
        return f"the record names an adapter but has no {self.field}, which is part of the key"


class Scheme(ABC):
    """One engine generation's way from a request to keys, with its options set.

    Schemes are immutable and picklable. They describe the engine's mechanics and hold no verdict:
    whether one collides is always found by computing keys.
    """

    name: str
    """The generation, such as `vllm-0.29`."""
    engine: str
    options: Mapping[str, str]
    """The options that are set, without those that equal their default."""
    key_size: int
    """Bytes in a key."""
    fields: str
    """The request fields that the engine accepts, such as `lora_id:int,salt:int`."""
    kind: Kind = "storage"
    release: tuple[int, ...] | None = None
    """The release, if the scheme was chosen as `ENGINE@RELEASE`."""
    warning: str | None = None
    """What the user should hear about this choice, such as a release newer than any known."""
    unstable: str | None = None
    """If every process draws its own keys: why, and which option pins them."""
    variant: bool = False
    """Whether the generation before it is taken instead where both explain the same entries."""
    chained: bool = True
    """Whether a key depends on the blocks before its own."""
    resumable: bool = True
    """Whether `keys` can go on from a parent's key. A shortened hash cannot be a parent."""
    short_blocks: bool = False
    """Whether a last block that is not full gets a key."""
    last_only: bool = False
    """Whether only a prompt's last key is stored, and any block size that divides it gives it."""
    reach: int = 0
    """Tokens past the end of a block that its key, and so its page, depends on."""
    untested: tuple[str, ...] = ()
    """Requests that the engine hashes in a way that the scheme does not cover."""
    special_scopes: tuple[Mapping[str, str], ...] = ()
    """Field values that the engine hashes specially, which tell this generation from others."""

    behind: str | None = None
    """The engine in front of the store, if that has a prefix cache with keys of its own."""

    @abstractmethod
    def keys(self, request: Request, block_size: int, parent: bytes | None = None) -> list[bytes]:
        """One key a block. With `parent`, the request's tokens follow the block of that key.

        Raises ValueError, without quoting a value, for a request that the engine would refuse.
        """

    def key_matrix(
        self, request: Request, block_size: int, parent: bytes | None = None
    ) -> KeyBytes:
        """`keys` as a row of bytes for each block. Audits call this, so speed-ups go here."""
        keys = b"".join(self.keys(request, block_size, parent))
        return np.frombuffer(keys, np.uint8).reshape(-1, self.key_size)

    def why_no_keys(self, request: Request) -> str | None:
        """Why `keys` returns nothing for a request that the engine accepts and caches."""
        return None

    def suffix(self, scope: Scope) -> str:
        """The part of every key that is spelled beside the hash. It holds secrets."""
        return ""

    def reuse_root(self, scope: Scope) -> bytes | None:
        """The root of the scope's tree, if the engine copies KV between a root's children."""
        return None

    def __str__(self) -> str:
        options = ",".join(f"{name}={value}" for name, value in self.options.items())
        return f"{self.name}:{options}" if options else self.name

    def __repr__(self) -> str:
        return f"<Scheme {self}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scheme) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))
