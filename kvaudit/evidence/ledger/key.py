"""A ledger's key, and the digests made with it. Stored ledgers depend on every detail here."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np

from kvaudit.core.columns import Ids, Words
from kvaudit.core.hasher import Contents
from kvaudit.core.request import Request
from kvaudit.core.scheme import Scheme
from kvaudit.core.scope import SECRET_FIELDS, Scope, Value
from kvaudit.files.errors import refused, unreadable

KEY_FILE = "ledger.key"
KEY_VARIABLE = "KVAUDIT_TAP_KEY"

_DRAFT = ".ledger-key-draft"
_TRIAL_BLOCK = 16


class Key:
    def __init__(self, secret: bytes) -> None:
        self._secret = blake2b(secret, digest_size=32).digest()
        self.id = self._digest("id").hex()

    @classmethod
    def read(cls, path: Path) -> Key:
        try:
            secret = path.read_bytes()
        except OSError as error:
            raise unreadable(f"the ledger's key {path}", error) from None
        if not secret:
            raise refused(path, "a ledger's key must not be empty")
        return cls(secret)

    @classmethod
    def for_writing(cls, folder: Path) -> Key:
        """The key for a new ledger in this folder. It is made if there is none."""
        (path,) = key_paths([folder])
        if not (os.environ.get(KEY_VARIABLE) or path.exists()):
            # Engines may start at the same moment. The first link wins, and its file is complete.
            with NamedTemporaryFile("w", dir=folder, suffix=_DRAFT) as draft:
                print(secrets.token_hex(32), file=draft, flush=True)
                os.fsync(draft.fileno())
                with suppress(FileExistsError):
                    os.link(draft.name, path)
        return cls.read(path)

    def value(self, value: int | str) -> int | str:
        """What stands for a secret. It has the secret's type, so a scheme can still hash it."""
        digest = self._digest("value", value)
        if isinstance(value, int):
            return int.from_bytes(digest[:8], "big") >> 1
        return value and f"digest:{digest.hex()}"

    def trial(self, scheme: Scheme, scope: Scope) -> str | None:
        """A digest of the scope's key for a fixed prompt. None if the scheme refuses the scope."""
        prompt = Request(np.arange(_TRIAL_BLOCK + scheme.reach, dtype=np.uint32), scope)
        try:
            return self._digest("trial", scheme.keys(prompt, _TRIAL_BLOCK)[0]).hex()
        except ValueError:
            return None

    def contents(self, block_size: int) -> Contents:
        secret = int.from_bytes(self._digest("weights")[:8], "big") >> 1
        return _KeyedContents(block_size, secret, self._digest("contents"))

    def _digest(self, *parts: object) -> bytes:
        return blake2b(ascii(parts).encode(), key=self._secret, digest_size=16).digest()


@dataclass(frozen=True, repr=False)
class _KeyedContents(Contents):
    """The plain hashes are nearly linear in the tokens, so a few known prompts would break them."""

    key: bytes = field(default=b"")

    def __call__(self, batch: Sequence[Request], counts: Ids) -> Words:
        words = super().__call__(batch, counts).astype("<u8").tobytes()
        digests = (
            blake2b(self.key + words[at : at + 8], digest_size=8).digest()
            for at in range(0, len(words), 8)
        )
        return np.frombuffer(b"".join(digests), "<u8")


def key_paths(folders: Iterable[Path]) -> list[Path]:
    """Where the key of the ledgers in these folders may be."""
    named = os.environ.get(KEY_VARIABLE)
    return [Path(named)] if named else [folder / KEY_FILE for folder in dict.fromkeys(folders)]


def is_key_file(path: str) -> bool:
    """Also true for a key that is still being written."""
    named = os.environ.get(KEY_VARIABLE)
    is_named = bool(named) and os.path.realpath(path) == os.path.realpath(named or "")
    return is_named or os.path.basename(path) == KEY_FILE or path.endswith(_DRAFT)


def with_secrets(scope: Scope, change: Callable[[Any], Any]) -> Scope:
    """The scope with `change` applied to its salt, its extra key, and each part of its tags."""

    def changed(value: Value) -> Any:
        return tuple(map(changed, value)) if isinstance(value, tuple) else change(value)  # type: ignore[arg-type]

    return Scope(tuple((n, changed(v) if n in SECRET_FIELDS else v) for n, v in scope.fields))
