"""The interface of a scheme: how one generation of an engine turns a request into keys."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Literal

import numpy as np

from kvaudit.core.columns import KeyBytes
from kvaudit.core.request import Request
from kvaudit.core.scope import Scope

Kind = Literal["storage", "event", "router"]
"""A router's keys only choose a worker. No store or event stream holds them."""


class MissingField(ValueError):
    """The engine's key includes a field that the log record lacks."""

    def __init__(self, field: str) -> None:
        super().__init__(field)
        self.field = field

    def __str__(self) -> str:
        return f"the record names an adapter but has no {self.field}, which is part of the key"


class Scheme(ABC):
    """One engine generation's key function, with its options set.

    Schemes are immutable and picklable. A scheme never says whether it is safe: kvaudit always
    finds collisions by computing keys.
    """

    name: str
    """The generation, such as `vllm-0.29`."""
    engine: str
    options: Mapping[str, str]
    """The options that are set, without those that equal their default."""
    key_size: int
    """Bytes in a key."""
    fields: str
    """The request fields that the engine accepts, as for `--fields`: `lora_name,lora_id:int,salt`.

    The names are `FIELDS` of `scope.py`, and `mm`. A field is a string unless it is marked `:int`.
    """
    kind: Kind = "storage"
    release: tuple[int, ...] | None = None
    """The release, if the scheme was chosen as `ENGINE@RELEASE`."""
    warning: str | None = None
    """A warning about this choice, for example that the release is newer than any known one."""
    unstable: str | None = None
    """Set if keys differ between processes. It says why, and which option makes them stable."""
    variant: bool = False
    """Whether detection prefers the previous generation when both explain the same entries."""
    chained: bool = True
    """Whether a key depends on the blocks before its own."""
    resumable: bool = True
    """Whether `keys` can continue from a parent's key. It cannot from a shortened hash."""
    short_blocks: bool = False
    """Whether a last block that is not full gets a key."""
    last_only: bool = False
    """Whether only a prompt's last key is stored. Any block size that divides its length fits."""
    reach: int = 0
    """Lookahead: how many tokens past the end of a block its key and its page depend on."""
    untested: tuple[str, ...] = ()
    """Kinds of request that the engine hashes in a way that this scheme does not implement."""
    special_scopes: tuple[Mapping[str, str], ...] = ()
    """Field values that this generation hashes specially, and that therefore identify it."""
    behind: str | None = None
    """The engine in front of the store, if that has a prefix cache with keys of its own."""

    @abstractmethod
    def keys(self, request: Request, block_size: int, parent: bytes | None = None) -> list[bytes]:
        """One key for each block. With `parent`, the tokens continue from the block with that key.

        Raises ValueError if the engine would refuse the request. The message quotes no value.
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
        """The salt or tags that stored names hold beside the hash. It contains secrets."""
        return ""

    def reuse_root(self, scope: Scope) -> bytes | None:
        """The root key of the scope's prefix tree, if the engine has partial reuse.

        Such an engine copies KV between sibling blocks that start with the same tokens.
        """
        return None

    @property
    def key_label(self) -> str:
        """The scheme as a ledger names it: without the options that change only file names."""
        return str(self)

    def __str__(self) -> str:
        options = ",".join(f"{name}={value}" for name, value in self.options.items())
        return f"{self.name}:{options}" if options else self.name

    def __repr__(self) -> str:
        return f"<Scheme {self}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scheme) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))
