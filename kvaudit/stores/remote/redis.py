"""Redis and Valkey, alone or as a cluster."""

from __future__ import annotations

import os
import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import SplitResult, unquote

import hiredis
import redis
from redis import exceptions
from redis.backoff import NoBackoff
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.retry import Retry

from kvaudit.core.errors import InputError
from kvaudit.stores.remote.server import HOST, TIMEOUT_SECONDS, UNREACHABLE, Renamed, Server

USAGE = "redis://[USER@]HOST[:PORT][/DATABASE], or the same with rediss:// for TLS"
URL = re.compile(rf"rediss?://(?:[^:@/?#]+@)?{HOST}(?::\d+)?(?:/\d{{0,9}})?")

_BATCH = 1000
_BYTES_IN_TRANSIT = 1 << 20
_IDLE_SECONDS = 5
"""A server may close an idle connection, and the audit can take long."""

_CAUSES: dict[type[Exception], str] = {
    exceptions.AuthenticationError: "the server refused the login. Check REDISCLI_AUTH, and the "
    "user in the URL",
    exceptions.NoPermissionError: "the user lacks permission for a command or a key",
    exceptions.ReadOnlyError: "the server is a read-only replica. Name its primary",
    exceptions.OutOfMemoryError: "the server is full, and a page cannot move between two of its "
    "nodes. Free a few pages' worth of memory on each",
    exceptions.AskError: "the cluster is moving slots. Wait until that has ended",
    exceptions.BusyLoadingError: "the server is still loading its data",
}
_MENTIONED = {
    "certificate verify failed": "the server's certificate is not trusted, or is for another "
    "host. SSL_CERT_FILE names the certificates to trust",
    "DB index is out of range": "the server has no such database",
    "without any password configured": "the server has no password. Unset REDISCLI_AUTH",
    "MISCONF": "the server refuses writes, because it cannot save to its disk",
}
_ANSWERS = {"no such key": Renamed.GONE, "BUSYKEY": Renamed.TAKEN, "WRONGTYPE": None}
"""The errors that are about one key, and what each stands for."""

Command = tuple[Any, ...]
Address = tuple[str, int]


class Client(Server):
    def __init__(self, url: SplitResult, rate: float | None) -> None:
        super().__init__(rate)
        self._url, self._database = url, int(url.path.strip("/") or 0)
        self.label = url._replace(netloc=url.netloc.rpartition("@")[2]).geturl()
        self._connections: dict[Address, Any] = {}
        self._used_at, self._lock = 0.0, threading.Lock()
        self._first = (url.hostname or "", url.port or 6379)
        self._primary_of_slot: list[Address] = []
        """Empty unless the server is a cluster."""
        (hello,) = self._send(self._first, [("HELLO", 2)])
        nodes = self._join_cluster() if b"cluster" in hello else [self._first]
        self.identities = [f"redis://{host}:{number}/{self._database}" for host, number in nodes]

    def names(self, prefix: str = "") -> Iterator[list[str]]:
        for node in sorted(set(self._primary_of_slot)) or [self._first]:
            cursor = None
            while cursor != b"0":
                self._wait()
                scan = "SCAN", cursor or 0, "MATCH", f"{prefix}*", "COUNT", _BATCH
                ((cursor, keys),) = self._send(node, [scan])
                yield [key.decode(errors="replace") for key in keys]  # engines write only UTF-8

    def sizes(self, names: Sequence[str]) -> list[int | None]:
        return self._unless_gone(names, self._each([("STRLEN", name) for name in names]), 0)

    def read(self, names: Sequence[str], start: int, length: int | None) -> list[bytes | None]:
        last = -1 if length is None else start + length - 1
        ranges = self._each([("GETRANGE", name, start, last) for name in names])
        return self._unless_gone(names, ranges, b"")

    def rename(self, moves: Sequence[tuple[str, str]]) -> list[Renamed]:
        if not self._primary_of_slot:
            answers = self._each([("RENAMENX", *move) for move in moves])
            return [Renamed.DONE if a == 1 else a or Renamed.TAKEN for a in answers]
        outcomes: list[Renamed] = []
        first = size = 0
        for end, its_size in enumerate(self.sizes([name for name, _ in moves]), 1):
            size += its_size or 0
            if size >= _BYTES_IN_TRANSIT or end == len(moves):
                outcomes += self._carry(moves[first:end])
                first, size = end, 0
        return outcomes

    def delete(self, names: Sequence[str]) -> None:
        self._each([("UNLINK", name) for name in names])

    def _carry(self, moves: Sequence[tuple[str, str]]) -> list[Renamed]:
        """A cluster cannot rename a key into another slot."""
        read = self._each([(verb, old) for old, _ in moves for verb in ("DUMP", "PEXPIRETIME")])
        restores = {
            old: ("RESTORE", new, max(expiry, 0), value, "ABSTTL")
            for (old, new), value, expiry in zip(moves, read[::2], read[1::2], strict=True)
            if value is not None and expiry != -2
        }
        outcomes = {
            old: Renamed.DONE if answer == b"OK" else answer
            for old, answer in zip(restores, self._each(list(restores.values())), strict=True)
        }
        self.delete([old for old, outcome in outcomes.items() if outcome is Renamed.DONE])
        return [outcomes.get(old, Renamed.GONE) for old, _ in moves]

    def _unless_gone(self, names: Sequence[str], answers: list[Any], empty: object) -> list[Any]:
        """Redis answers for a missing key as for an empty one."""
        rows = [row for row, answer in enumerate(answers) if answer == empty]
        for row, exists in zip(rows, self._each([("EXISTS", names[r]) for r in rows]), strict=True):
            answers[row] = empty if exists else None
        return answers

    def _join_cluster(self) -> list[Address]:
        """Returns all nodes, replicas included."""
        if self._database:
            raise InputError(f"{self.label}: a cluster has only database 0")
        nodes = set()
        for first, last, *holders in sorted(self._send(self._first, [("CLUSTER", "SLOTS")])[0]):
            addresses = [((host or b"").decode() or self._first[0], p) for host, p, *_ in holders]
            self._primary_of_slot += addresses[:1] * (last - first + 1)
            nodes.update(addresses)
        if len(self._primary_of_slot) != REDIS_CLUSTER_HASH_SLOTS:
            raise self._failed("some slots of the cluster have no node, so keys would be missed")
        return sorted(nodes)

    def _each(self, commands: Sequence[Command]) -> list[Any]:
        """The answers to commands whose first argument is a key."""
        answers: list[Any] = []
        for batch in self._paced(commands, _BATCH):
            if not self._primary_of_slot:
                answers += self._send(self._first, batch)
                continue
            nodes = [self._primary_of_slot[key_slot(command[1].encode())] for command in batch]
            shares = defaultdict(list)
            for node, command in zip(nodes, batch, strict=True):
                shares[node].append(command)
            answered = {node: iter(self._send(node, share)) for node, share in shares.items()}
            answers += [next(answered[node]) for node in nodes]
        return answers

    def _send(self, node: Address, commands: Sequence[Command]) -> list[Any]:
        """One pipeline. redis-py's own is several times slower, and may repeat commands."""
        with self._lock:
            if self._failure:
                raise self._failure
            if time.monotonic() - self._used_at > _IDLE_SECONDS:
                self._disconnect()
            try:
                connection = self._connections.get(node) or self._connect(node)
                connection.send_packed_command([b"".join(map(hiredis.pack_command, commands))])
                answers = [_answer(connection) for _ in commands]
            except (redis.RedisError, OSError) as error:
                self._disconnect()
                raise self._failed(_cause(error, commands[0][0])) from None
            self._used_at = time.monotonic()
        return answers

    def _connect(self, node: Address) -> Any:
        kind: Any = redis.SSLConnection if self._url.scheme == "rediss" else redis.Connection
        self._connections[node] = kind(
            host=node[0],
            port=node[1],
            db=self._database,
            username=self._url.username and unquote(self._url.username),
            password=os.environb.get(b"REDISCLI_AUTH") or None,
            protocol=2,
            socket_timeout=TIMEOUT_SECONDS,
            socket_connect_timeout=TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 0),
        )
        return self._connections[node]

    def _disconnect(self) -> None:
        while self._connections:
            self._connections.popitem()[1].disconnect()


def _answer(connection: Any) -> Any:
    try:
        return connection.read_response()
    except redis.ResponseError as error:
        for start, meaning in _ANSWERS.items():
            if str(error).startswith(start):
                return meaning
        raise


def _cause(error: Exception, verb: str) -> str:
    causes = [cause for words, cause in _MENTIONED.items() if words in str(error)]
    causes += [cause for kind, cause in _CAUSES.items() if isinstance(error, kind)]
    is_refusal = isinstance(error, redis.ResponseError)
    return causes[0] if causes else f"the server refused {verb}" if is_refusal else UNREACHABLE
