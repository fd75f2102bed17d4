"""What `scan`, `verify`, `migrate` and `invalidate` are all told."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict

from kvaudit.core.errors import InputError
from kvaudit.files.limits import MAX_BLOCK_SIZE

PathLike = str | os.PathLike[str]


class AuditOptions(TypedDict, total=False):
    """Keyword arguments, one for each command-line option of the same name."""

    requests: PathLike | Sequence[PathLike]
    events: PathLike | Sequence[PathLike]
    from_scheme: str | None
    engine: str | None
    """The oldest vLLM in front of an LMCache store, or `none` if its prefix cache was off."""
    block_size: int | None
    adapter_paths: Mapping[str, str]
    fields: Mapping[str, str]
    """Where the logs keep a field, such as `{"tokens": "body.input_ids"}`."""
    skip_bad_lines: bool
    tokenizer: PathLike | None
    """A model's name or folder. With it, a log may hold OpenAI request bodies."""
    chat_template: PathLike | None
    only: str | None
    min_coverage: float
    entries: PathLike | None
    """A file to write one line an entry to."""
    reveal: bool
    pictures: bool
    """Also gather what the HTML report draws, as `--format html` does."""
    jobs: int | None
    """Processes that hash. By default, one for each core that is available."""
    scheduler: str | None
    """The address of a Dask scheduler, whose workers hash instead."""
    executor: Executor | None
    """Any executor that hashes instead. It is left open."""


@dataclass(frozen=True)
class Options:
    """`AuditOptions` with their defaults."""

    requests: PathLike | Sequence[PathLike] = ()
    events: PathLike | Sequence[PathLike] = ()
    from_scheme: str | None = None
    to_scheme: str | None = None
    block_size: int | None = None
    adapter_paths: Mapping[str, str] = field(default_factory=dict)
    fields: Mapping[str, str] = field(default_factory=dict)
    skip_bad_lines: bool = False
    tokenizer: PathLike | None = None
    chat_template: PathLike | None = None
    only: str | None = None
    min_coverage: float = 0.95
    entries: PathLike | None = None
    reveal: bool = False
    pictures: bool = False
    jobs: int | None = None
    scheduler: str | None = None
    executor: Executor | None = None
    like: PathLike | None = None
    same_layout: bool = False
    model: PathLike | None = None
    device: str = "cpu"
    sample: int | None = None
    prompts: PathLike | Sequence[PathLike] = ()
    """Requests to invalidate. They are evidence too."""
    salt_files: PathLike | Sequence[PathLike] = ()
    engine: str | None = None
    new_adapter_paths: Mapping[str, str] = field(default_factory=dict)

    @property
    def inputs(self) -> list[Path]:
        given = self.requests, self.events, self.prompts, self.salt_files, self.chat_template or ()
        return [path for each in given for path in paths(each)]

    @property
    def weights(self) -> list[Path]:
        """The local folders that decide which pages are right."""
        given = [] if self.model is None else [self.model, *self.adapter_paths.values()]
        return [path for path in paths(given) if os.path.isdir(path)]

    def __post_init__(self) -> None:
        if self.block_size is not None and not 1 <= self.block_size <= MAX_BLOCK_SIZE:
            raise InputError(f"--block-size must be between 1 and {MAX_BLOCK_SIZE:,}")
        if self.jobs is not None and self.jobs < 1:
            raise InputError("--jobs must be 1 or more")
        if self.model is None and (self.sample is not None or self.device != "cpu"):
            raise InputError(f"--{'device' if self.sample is None else 'sample'} needs --model")
        if self.sample is not None and self.sample < 1:
            raise InputError("--sample must be 1 or more")
        if self.scheduler and self.executor:
            raise InputError("give a scheduler or an executor, not both")
        if not 0 <= self.min_coverage <= 1:
            raise InputError("--min-coverage is a share of the entries, between 0 and 1")


def paths(given: PathLike | Sequence[PathLike]) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else list(map(Path, given))
