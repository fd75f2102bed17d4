"""The interface between the recorder and an endpoint, and the parsing of addresses."""

from __future__ import annotations

import base64
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from threading import Event
from typing import Protocol
from urllib.parse import unquote_to_bytes, urlsplit

from kvaudit.core.errors import InputError
from kvaudit.evidence.recording import Transport

Write = Callable[[int | None, bytes], None]
"""Takes a sequence number and a payload, and returns once they are written."""


@dataclass
class Tally:
    batches: int = 0
    replayed: int = 0
    """Of `batches`, those that came through a replay socket."""
    missing: int = 0
    """Sequence numbers that never arrived, including those before the first batch."""
    restarts: int = 0
    unknown: int = 0
    """Messages that were not recorded, because their format is unknown."""
    failed_polls: int = 0

    def __add__(self, other: Tally) -> Tally:
        return Tally(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))


class Source(Protocol):
    tally: Tally

    def run(self, write: Write, stop: Event) -> None:
        """Records until `stop` is set, and then the events that are still in flight."""

    def interrupt(self) -> None:
        """Called repeatedly from another thread when `run` is slow to return."""

    def warnings(self) -> list[str]:
        """What went wrong. The text must never hold a credential."""


EVENTS_PATH = "/kv_cache_events"

_TRANSPORTS: dict[str, Transport] = {"tcp": "zmq", "ipc": "zmq", "http": "http", "https": "http"}
_SOCKET = re.compile(
    r"ipc://[^\0*]+|tcp://(?P<host>\*|\w[\w.-]*|\[[\w:.%]+\]):(?P<port>\d{1,5})", re.ASCII
)
_PORTS = range(1, 1 << 16)


@dataclass(frozen=True)
class Url:
    secure: bool
    host: str
    port: int
    target: str = field(repr=False)
    authorization: str | None = field(repr=False)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.secure else 'http'}://{host}:{self.port}"


def transport_of(text: str, place: str) -> Transport:
    scheme, separator, _ = text.partition("://")
    if not separator or scheme not in _TRANSPORTS:
        raise InputError(f"{place} must start with tcp://, ipc://, http:// or https://")
    return _TRANSPORTS[scheme]


def socket_address(text: str, place: str, *, bind: bool) -> str:
    match = _SOCKET.fullmatch(text) if text.isprintable() else None
    if match is None or int(match["port"] or 1) not in _PORTS:
        raise InputError(f"{place} must be tcp://HOST:PORT or ipc://PATH")
    if match["host"] == "*" and not bind:
        raise InputError(
            f"{place}: * is the address that the engine listens on. Give its host instead, as in "
            f"tcp://localhost:{match['port']}"
        )
    return text


def parse_url(text: str, place: str) -> Url:
    problem = InputError(
        f"{place} must be http://HOST:PORT or https://HOST:PORT, with any special character in "
        "a password or a path percent-encoded"
    )
    try:
        parts = urlsplit(text)
        host, port = (parts.hostname or "").encode("idna").decode(), parts.port
    except ValueError:
        raise problem from None
    # An @ after the host means a / in the password, so the user name was parsed as the host.
    stray_at = text.count("@") != parts.netloc.count("@")
    if not host or port == 0 or stray_at or not re.fullmatch(r"[!-~]+", text):
        raise problem
    authorization = None
    if parts.username is not None:
        pair = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        authorization = f"Basic {base64.b64encode(pair).decode()}"
    path = parts.path if parts.path.strip("/") else EVENTS_PATH
    target = f"{path}?{parts.query}" if parts.query else path
    secure = parts.scheme == "https"
    return Url(secure, host, port or (443 if secure else 80), target, authorization)
