"""Single files that the user names: reports and lists of entries."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from kvaudit.core.errors import InputError, OperationFailed


def check_output(path: Path, inputs: Iterable[Path]) -> None:
    """Refuses, before any long work, a file that cannot be made or that would spoil an input."""
    resolved = Path(os.path.realpath(path))
    if _is_stream(path):
        return
    if resolved.is_dir():
        raise InputError(f"{path} is a folder, and a file is needed")
    if not resolved.parent.is_dir():
        raise InputError(f"{path}: there is no folder {path.parent}")
    for given in inputs:
        if resolved.is_relative_to(os.path.realpath(given)):
            raise InputError(f"{path} would be written over or into the input {given}")


def write_output(path: Path, chunks: Iterable[bytes], *, private: bool) -> None:
    """Replaces the file in one step, so that a failure leaves the old one."""
    try:
        if _is_stream(path):
            with open(path, "wb") as stream:
                stream.writelines(chunks)
            return
        final = Path(os.path.realpath(path))
        draft = final.with_name(f".kvaudit-{secrets.token_hex(8)}")
        descriptor = os.open(
            draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if private else 0o666
        )
        try:
            with open(descriptor, "wb") as file:
                file.writelines(chunks)
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise OperationFailed(f"cannot write {path}: {error.strerror}") from None


def _is_stream(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device() or str(path) in ("/dev/stdout", "/dev/stderr")
