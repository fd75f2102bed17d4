"""Names relative to a cache, and the rule that none leads out of it."""

from __future__ import annotations

from pathlib import Path

from kvaudit.core.changes import CONTROL
from kvaudit.core.errors import InputError, OperationFailed


def parent(name: str) -> str:
    return name.rpartition("/")[0]


def check_name(name: str, folder: Path) -> None:
    padded = f"/{name}/"
    is_plain = not ("/../" in padded or "/./" in padded or "//" in padded or "\0" in padded)
    if not is_plain or f"/{CONTROL}/" in padded[:-1]:
        raise InputError(f"{folder}: a file's name is not a plain path inside the folder")


def not_a_folder(root: Path) -> OperationFailed:
    """It names no folder but the root, since a name can hold a salt."""
    return OperationFailed(f"{root}: a link or a file is where a folder belongs")
