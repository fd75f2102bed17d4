"""Checks and writes the output files that the user names, such as a report or `--entries`."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, permutations
from pathlib import Path

from kvaudit.core.errors import InputError, OperationFailed
from kvaudit.files.source import STDIN


def check_output(path: Path, inputs: Iterable[Path], cache: Path | None = None) -> None:
    """Refuses, before any long work, a file that cannot be created or would overwrite an input.

    `cache` counts as an input, but the links in it are not followed.
    """
    if _is_stream(path):
        return
    resolved = Path(os.path.realpath(path))
    if resolved.is_dir():
        raise InputError(f"{path} is a folder, and a file is needed")
    if not resolved.parent.is_dir():
        raise InputError(f"{path}: there is no folder {path.parent}")
    for given in (*filter(None, [cache]), *inputs):
        source = Path("/dev/stdin") if str(given) == STDIN else given
        # A folder of logs or a Hugging Face snapshot may hold links to files elsewhere.
        links = _links_in(source) if given != cache and resolved.exists() else ()
        if any(is_within(path, each) for each in chain([source], links)):
            raise InputError(
                f"{path} would overwrite the input {given}, or be written inside it. Name another "
                "path"
            )


def check_distinct(outputs: Mapping[str, str | os.PathLike[str] | None]) -> None:
    """Refuses two outputs if one would replace the other or lie inside it. Keys are options."""
    places = {
        option: Path(os.path.realpath(path))
        for option, path in outputs.items()
        if path is not None and not _is_stream(Path(path))
    }
    for (one, path), (other, around) in permutations(places.items(), 2):
        if path.is_relative_to(around):
            raise InputError(f"{one} and {other} would both write {around}. Give each its own path")


def is_within(path: Path, folder: Path) -> bool:
    """Compares inodes, so that no link, second mount or change of case hides it."""
    real = Path(os.path.realpath(path))
    return os.path.exists(folder) and any(
        os.path.exists(ancestor) and os.path.samefile(ancestor, folder)
        for ancestor in (real, *real.parents)
    )


def _links_in(folder: Path) -> Iterator[Path]:
    for above, folders, files in os.walk(folder):
        yield from filter(Path.is_symlink, (Path(above, name) for name in (*folders, *files)))


def write_output(path: Path, chunks: Iterable[bytes], *, private: bool) -> None:
    """Replaces the file in one step, so that a failure leaves the old one."""
    try:
        is_standard = str(path) in ("/dev/stdout", "/dev/stderr")
        if is_standard or _is_stream(path):
            # `| head` is no failure. On any other pipe, a closed reader means lost output.
            ignored = (BrokenPipeError,) if is_standard else ()
            with suppress(*ignored), open(path, "wb") as stream:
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
    try:
        return path.is_fifo() or path.is_char_device() or path.is_socket()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
