"""Polls an HTTP endpoint for events. `http.client` uses no proxy and follows no redirect."""

from __future__ import annotations

import re
import socket
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection, IncompleteRead
from threading import Event

from kvaudit.core.errors import InputError
from kvaudit.evidence.recorder.source import EVENTS_PATH, Tally, Url, Write
from kvaudit.evidence.recording import MAX_PAYLOAD_BYTES

_CONNECT_SECONDS = 5.0
_REPLY_SECONDS = 300.0  # Long, because the events of an abandoned reply are lost.
_TRY_AGAIN = (408, 425, 429)
_NO_EVENTS = re.compile(rb"\s*\[\s*\]\s*")
_EVENTS = re.compile(rb"\s*\[\s*\{.*\}\s*\]\s*", re.DOTALL)


class Poller:
    def __init__(self, url: Url, interval: float) -> None:
        self.tally = Tally()
        self._url = url
        self._interval = interval
        self._answered = False
        self._last_failure = ""
        self._socket: socket.socket | None = None

    def run(self, write: Write, stop: Event) -> None:
        self._poll(write)
        while not stop.is_set():
            stop.wait(self._interval)
            self._poll(write)

    def interrupt(self) -> None:
        if self._socket is not None:
            with suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # The raw socket, not TLS.

    def warnings(self) -> list[str]:
        if not self.tally.failed_polls:
            return []
        return [f"{self._url}: some polls failed. The last error: {self._last_failure}"]

    def _poll(self, write: Write) -> None:
        try:
            status, body = self._post()
        except (OSError, HTTPException) as error:
            # An HTTPException's text quotes the reply, so it is not shown.
            self._fail(getattr(error, "strerror", None) or "incomplete reply")
            return
        if status != 200:
            self._refused(status)
            return
        self._answered = True
        # The body is not parsed: it is the only copy, and must reach the disk whatever it holds.
        if len(body) <= MAX_PAYLOAD_BYTES and _EVENTS.fullmatch(body):
            write(None, body)
            self.tally.batches += 1
        elif not _NO_EVENTS.fullmatch(body):
            self.tally.unknown += 1

    def _post(self) -> tuple[int, bytes]:
        url = self._url
        headers = {"Authorization": url.authorization} if url.authorization else {}
        kind = HTTPSConnection if url.secure else HTTPConnection
        with closing(kind(url.host, url.port, timeout=_CONNECT_SECONDS)) as connection:
            connection.request("POST", url.target, headers=headers)
            self._socket = connection.sock
            connection.sock.settimeout(_REPLY_SECONDS)
            with connection.getresponse() as reply:
                body = reply.read(MAX_PAYLOAD_BYTES + 1)
                if reply.length and len(body) <= MAX_PAYLOAD_BYTES:
                    raise IncompleteRead(b"")
                return reply.status, body

    def _refused(self, status: int) -> None:
        if self._answered or status in _TRY_AGAIN or not 300 <= status < 500:
            self._fail(f"HTTP {status}")
        elif status < 400:
            raise InputError(f"{self._url} redirects (HTTP {status}): give the final address")
        else:
            raise InputError(
                f"{self._url} answered HTTP {status}: check the credentials, and that the "
                f"address leads to TensorRT-LLM's POST {EVENTS_PATH}"
            )

    def _fail(self, cause: str) -> None:
        self.tally.failed_polls += 1
        self._last_failure = cause
