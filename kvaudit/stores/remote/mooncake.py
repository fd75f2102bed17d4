"""Mooncake. Its master lists names and sizes over HTTP, and all else takes Mooncake's client."""

from __future__ import annotations

import os
import re
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from functools import cached_property
from importlib.util import find_spec
from multiprocessing import Pipe
from typing import Any
from urllib.parse import SplitResult, quote

import httpx

from kvaudit.core.errors import missing_extra
from kvaudit.stores.remote.server import HOST, TIMEOUT_SECONDS, UNREACHABLE, Renamed, Server

USAGE = "mooncake://HOST:PORT[?http_port=9003], with the master's RPC port and its HTTP port"
URL = re.compile(rf"mooncake://{HOST}:\d+/?(?:\?http_port=\d{{1,5}})?")

_PAGE = 1000
_NAMES_PER_QUERY = 25
"""They go in a URL."""
_UNFINISHED_SECONDS = 40
"""A put that was cut holds its name until the master discards it, by default after 30 seconds."""


class Client(Server):
    def __init__(self, url: SplitResult, rate: float | None) -> None:
        super().__init__(rate)
        self.label, self.identities = url.geturl(), [f"mooncake://{url.hostname}:{url.port}"]
        self._url, self._lock = url, threading.Lock()
        host, http_port = url.netloc.rpartition(":")[0], url.query.partition("=")[2] or 9003
        self._base = f"http://{host}:{http_port}"
        self._http = httpx.Client(timeout=TIMEOUT_SECONDS, trust_env=False)
        weakref.finalize(self, self._http.close)

    def names(self, prefix: str = "") -> Iterator[list[str]]:
        self._wait()
        lines = self._get("/get_all_keys").content.decode(errors="replace").split("\n")
        names = [name for name in lines if name and name.startswith(prefix)]
        return (names[first : first + _PAGE] for first in range(0, len(names), _PAGE))

    def sizes(self, names: Sequence[str]) -> list[int | None]:
        found: dict[str, int | None] = {}
        for batch in self._paced([name for name in names if "," not in name], _NAMES_PER_QUERY):
            query = ",".join(quote(name, safe="") for name in batch)
            try:
                for name, about in (
                    self._get(f"/batch_query_keys?keys={query}").json()["data"].items()
                ):
                    if about["ok"] and about["values"]:
                        found[name] = int(about["values"][0]["size_"])
                    elif about.get("error") in ("OBJECT_NOT_FOUND", "REPLICA_IS_NOT_READY"):
                        found[name] = None
            except (ValueError, LookupError, TypeError, AttributeError):
                raise self._failed("the master's answer about sizes cannot be read") from None
        # HTTP cannot ask about a name with a comma, and has no size for an object on disk.
        others = [name for name in names if name not in found]
        found.update(zip(others, self._each("size", [(name,) for name in others]), strict=True))
        return [found[name] for name in names]

    def read(self, names: Sequence[str], start: int, length: int | None) -> list[bytes | None]:
        return self._each("read", [(name, start, length) for name in names])

    def rename(self, moves: Sequence[tuple[str, str]]) -> list[Renamed]:
        return list(map(self._rename, moves))

    def delete(self, names: Sequence[str]) -> None:
        self._each("delete", [(name,) for name in names])

    def _rename(self, move: tuple[str, str]) -> Renamed:
        deadline = time.monotonic() + _UNFINISHED_SECONDS
        while (outcome := self._each("rename", [move], cost=5)[0]) is None:
            if time.monotonic() > deadline:
                raise self._failed("an unfinished write holds one of the new names")
            time.sleep(1)
        return Renamed[outcome]

    def _get(self, path: str) -> httpx.Response:
        try:
            return self._http.get(self._base + path).raise_for_status()
        except httpx.HTTPStatusError as error:
            status = error.response.status_code
            raise self._failed(f"its HTTP port answered {status}. Check http_port") from None
        except (httpx.HTTPError, httpx.InvalidURL):
            raise self._failed(f"{UNREACHABLE} on its HTTP port") from None

    def _each(self, operation: str, calls: Sequence[tuple[Any, ...]], cost: int = 1) -> list[Any]:
        with self._lock:
            if self._failure:
                raise self._failure
            paced = self._paced(calls, 1, cost)
            return [self._call(self._worker, operation, *call) for (call,) in paced]

    def _call(self, worker: Any, *call: object) -> Any:
        try:
            worker.send(call)
            failure, answer = worker.recv() if worker.poll(TIMEOUT_SECONDS) else (UNREACHABLE, None)
        except (OSError, EOFError):
            failure, answer = "Mooncake's client has crashed", None
        if failure:
            raise self._failed(failure)
        return answer

    @cached_property
    def _worker(self) -> Any:
        """The client has a process of its own: it logs names, takes over signals, and can hang."""
        if find_spec("mooncake") is None:
            raise missing_extra("Reading or changing Mooncake's objects", "mooncake")
        try:
            master = self._url.hostname, self._url.port
            with socket.create_connection(master, TIMEOUT_SECONDS) as route:
                own_address = route.getsockname()[0]
        except OSError:
            raise self._failed(f"{UNREACHABLE} on its RPC port") from None
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", f"{__name__}_worker", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                # It must import what this process does, and nothing from the working folder.
                cwd="/",
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                pass_fds=[theirs.fileno()],
            )
        weakref.finalize(self, _stop, process)
        self._call(ours, "connect", own_address, self._url.netloc)
        return ours


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
