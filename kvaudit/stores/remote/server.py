"""The few operations that kvaudit needs of a server, each on many objects at once."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from typing import TypeVar
from urllib.parse import SplitResult

from kvaudit.core.errors import OperationFailed
from kvaudit.files.walk import File

T = TypeVar("T")

TIMEOUT_SECONDS = 20
HOST = r"(?:[\w.-]+|\[[\da-fA-F:.]+\])"
"""A regular expression."""

UNREACHABLE = "the server cannot be reached, or stopped answering"


def check_address(url: SplitResult) -> None:
    """Raises ValueError for a host or a port that no socket can connect to."""
    if not (url.hostname or "").encode("idna") or url.port == 0:
        raise ValueError


class Renamed(Enum):
    DONE = "done"
    GONE = "nothing has the old name"
    TAKEN = "something has the new name"


class Server(ABC):
    """Every failure is an OperationFailed in our own words: a server's errors quote names."""

    label: str
    """What an error calls the store."""
    identities: Sequence[str]
    """The store's address, or that of each of its nodes. Its journal is filed under one of them."""
    is_bucket = False
    """A bucket evicts nothing, and some engines spell their names differently in one."""

    def __init__(self, rate: float | None) -> None:
        self._rate, self._free_at, self._turn = rate, 0.0, threading.Lock()
        self._failure: OperationFailed | None = None
        """Once it is set, other threads need not each wait for a timeout."""

    @abstractmethod
    def names(self, prefix: str = "") -> Iterator[list[str]]:
        """Every name that starts with `prefix`, a folder. A name may come twice."""

    @abstractmethod
    def sizes(self, names: Sequence[str]) -> list[int | None]:
        """None for an object that has gone."""

    @abstractmethod
    def read(self, names: Sequence[str], start: int, length: int | None) -> list[bytes | None]:
        """A range of each object, or None. A negative `start` counts from the end."""

    @abstractmethod
    def rename(self, moves: Sequence[tuple[str, str]]) -> list[Renamed]:
        """Never overwrites. If it is interrupted, an object may be left under both names."""

    @abstractmethod
    def delete(self, names: Sequence[str]) -> None: ...

    def files(self, wanted: Callable[[str], bool], prefix: str = "") -> Iterator[File]:
        for page in self.names(prefix):
            names = list(filter(wanted, page))
            for name, size in zip(names, self.sizes(names), strict=True):
                if size is not None:
                    yield File(name, size, 0, False)

    def can_hold(self, name: str) -> bool:
        return True

    def keeps_deleted(self, names: Sequence[str]) -> bool:
        """Whether these objects would outlive their deletion."""
        return False

    def _failed(self, cause: str) -> OperationFailed:
        self._failure = OperationFailed(f"{self.label}: {cause}")
        return self._failure

    def _paced(self, items: Sequence[T], most: int, cost: int = 1) -> Iterator[Sequence[T]]:
        """The items in batches of at most `most`. Each takes `cost` operations of `--rate`."""
        if self._rate:
            most = max(1, int(min(most, self._rate / 10 / cost)))
        for first in range(0, len(items), most):
            batch = items[first : first + most]
            self._wait(len(batch) * cost)
            yield batch

    def _wait(self, operations: int = 1) -> None:
        if self._rate:
            with self._turn:
                time.sleep(max(self._free_at - time.monotonic(), 0))
                self._free_at = time.monotonic() + operations / self._rate
