"""A program that runs Mooncake's client for `mooncake.py`, one call at a time."""

from __future__ import annotations

import sys
from multiprocessing.connection import Connection

_BUFFER_BYTES = 1 << 30
"""No object may be larger. Only the part that is used takes memory."""
_NOT_FOUND = -704
_CAUSES = {-200: "the store is full, and a page needs room for a copy while it is renamed"}


class Failure(Exception):
    pass


class Worker:
    def connect(self, own_address: str, master: str) -> None:
        try:
            from mooncake.store import MooncakeDistributedStore
        except ImportError:
            raise Failure("Mooncake's client cannot be loaded. It needs libibverbs") from None
        self._client = MooncakeDistributedStore()
        # It lends no memory: objects in it would vanish when kvaudit ends.
        _check(self._client.setup(own_address, "P2PHANDSHAKE", 0, _BUFFER_BYTES, "tcp", "", master))

    def size(self, name: str) -> int | None:
        size = self._client.get_size(name)
        return None if size == _NOT_FOUND else _check(size)

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes | None:
        data: bytes = self._client.get(name)
        if not data and self._exists(name):
            raise Failure("an object cannot be read from the client that holds it")
        return data[start:][:length] if data else None

    def rename(self, old: str, new: str) -> str | None:
        """The name of a `Renamed`, or None if an unfinished write holds the new name."""
        if self._exists(new):
            return "TAKEN"
        if (data := self.read(old)) is None:
            return "GONE"
        _check(self._client.put(new, data))
        # A put succeeds and does nothing if the name has just been taken, or is being written.
        if (stored := self.read(new)) is None:
            return None
        if stored != data:
            return "TAKEN"
        self.delete(old)
        return "DONE"

    def delete(self, name: str) -> None:
        """By force, because a read leases an object."""
        if (code := self._client.remove(name, True)) != _NOT_FOUND:
            _check(code)

    def _exists(self, name: str) -> bool:
        return _check(self._client.is_exist(name)) == 1


def _check(code: int) -> int:
    if code < 0:
        raise Failure(_CAUSES.get(code, f"Mooncake's client failed with error {code}"))
    return code


if __name__ == "__main__":
    parent, worker = Connection(int(sys.argv[1])), Worker()
    while True:  # until the parent's end closes, which raises
        operation, *arguments = parent.recv()
        try:
            parent.send((None, getattr(worker, operation)(*arguments)))
        except Failure as failure:
            parent.send((str(failure), None))
