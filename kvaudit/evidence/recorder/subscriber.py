"""Subscribes to an engine's ZeroMQ publisher, and fetches lost batches from its replay socket.

Sequence numbers start at 0 again when the engine restarts. A payload includes a timestamp, so a
repeated number with the same payload is a duplicate, and with another payload shows a restart.
"""

from __future__ import annotations

import os
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from itertools import pairwise
from threading import Event
from typing import NamedTuple

import zmq
from xxhash import xxh3_128_intdigest as digest

from kvaudit.core.errors import InputError
from kvaudit.evidence.recorder.source import Tally, Write
from kvaudit.evidence.recording import MAX_PAYLOAD_BYTES

Socket = zmq.Socket[bytes]

END_OF_REPLAY = b"\xff" * 8
SILENCE_SECONDS = 2.0
_FETCH_SECONDS = 60.0
_BACKOFF_SECONDS = 5.0  # Pause after a timeout, so that many gaps do not each wait for one.
_QUIET_MILLISECONDS = 50
_MOST_DIGESTS = 1 << 16

Fetch = Callable[[int], Mapping[int, bytes]]
"""Returns the payloads that the engine still has, from a sequence number on."""


class NumberedPayload(NamedTuple):
    sequence: int
    payload: bytes


def batch_of(sequence: bytes, payload: bytes) -> NumberedPayload | None:
    if len(sequence) != 8 or sequence == END_OF_REPLAY or not 0 < len(payload) <= MAX_PAYLOAD_BYTES:
        return None
    return NumberedPayload(int.from_bytes(sequence, "big"), payload)


def new_socket(context: zmq.Context[Socket], kind: int) -> Socket:
    socket = context.socket(kind)
    socket.setsockopt(zmq.RCVHWM, 0)  # With a limit, a slow recorder would lose batches.
    socket.setsockopt(zmq.LINGER, 0)
    # A subscriber never sends, so only keepalives show that the engine's host is down.
    socket.setsockopt(zmq.TCP_KEEPALIVE, 1)
    socket.setsockopt(zmq.TCP_KEEPALIVE_IDLE, 30)
    socket.setsockopt(zmq.TCP_KEEPALIVE_INTVL, 10)
    return socket


def attach(socket: Socket, address: str, *, bind: bool = False) -> None:
    # Binding deletes any file at that path, even the engine's own socket.
    if bind and address.startswith("ipc://") and os.path.lexists(address.removeprefix("ipc://")):
        raise InputError(
            f"cannot bind {address}: it exists. Omit --bind, or remove the file if no process uses "
            "it"
        )
    socket.setsockopt(zmq.IPV6, address.startswith("tcp://["))
    try:
        (socket.bind if bind else socket.connect)(address)
    except zmq.ZMQError as error:
        action = "bind" if bind else "connect to"
        hint = "; --bind needs a free port at an IP address of this machine" if bind else ""
        cause = zmq.strerror(error.errno or 0)
        raise InputError(f"cannot {action} {address}: {cause}{hint}") from None


class OrderedWriter:
    """Writes batches once each and in order, and fills gaps from the replay socket."""

    def __init__(self, write: Write, fetch: Fetch, tally: Tally) -> None:
        self._write, self._fetch, self._tally = write, fetch, tally
        self._last = -1
        self._last_live = 0
        self._digests: OrderedDict[int, int] = OrderedDict()
        self.reconnected = False
        """Set by the caller. The engine may have restarted, even if the next number follows on."""
        self.contradicted = False
        """Whether a replayed batch has differed from the live one with its number."""

    def take(self, sequence: int, payload: bytes) -> None:
        """Writes a live batch, after the missing earlier ones that can be fetched."""
        starts_over = sequence == 0 < self._last_live
        self._last_live = sequence
        if self._digests.get(sequence) == digest(payload) and not starts_over:
            return
        if sequence <= self._last:
            self._restart()
        if sequence > self._last + 1 or (self.reconnected and self._last >= 0):
            self._fill_up_to(sequence, payload)
        self.reconnected = False
        self._write_batch(sequence, payload)

    def catch_up(self, still_wanted: Callable[[], bool] = lambda: True) -> None:
        """Fetches and writes what was published since the last batch. For use while idle."""
        if self.contradicted:
            return
        fetched = self._fetch(max(self._last, 0))
        if self.reconnected and self._last >= 0 and not self._continues(fetched):
            fetched = self._fetch(0)
        if not fetched or not still_wanted():
            return
        if min(fetched) <= self._last and not self._continues(fetched):
            if not self.reconnected:
                return  # These batches are another rank's, or follow a restart not seen yet.
            self._restart()
            self._last_live = 0
        self._write_replayed(fetched, max(fetched) + 1)

    def _fill_up_to(self, sequence: int, payload: bytes) -> None:
        # Both batches at the edges of the gap are fetched too: they show which run it is from.
        fetched = self._fetch(max(self._last, 0))
        if sequence not in fetched and not self._continues(fetched):
            return
        if fetched.get(sequence, payload) != payload:
            self.contradicted = True
            return
        if self._last in fetched and not self._continues(fetched):
            self._restart()
            fetched = {**self._fetch(0), **fetched}
        self._write_replayed(fetched, sequence)

    def _continues(self, fetched: Mapping[int, bytes]) -> bool:
        return self._last in fetched and digest(fetched[self._last]) == self._digests[self._last]

    def _restart(self) -> None:
        self._tally.restarts += 1
        self._last = -1
        self._digests.clear()

    def _write_replayed(self, fetched: Mapping[int, bytes], end: int) -> None:
        for sequence in sorted(fetched):
            if self._last < sequence < end:
                self._write_batch(sequence, fetched[sequence])
                self._tally.replayed += 1

    def _write_batch(self, sequence: int, payload: bytes) -> None:
        self._write(sequence, payload)
        self._tally.batches += 1
        self._tally.missing += sequence - self._last - 1
        self._last = sequence
        self._digests[sequence] = digest(payload)
        if len(self._digests) > _MOST_DIGESTS:
            self._digests.popitem(last=False)


class Replay:
    def __init__(
        self, context: zmq.Context[Socket], address: str, topic: bytes, tally: Tally
    ) -> None:
        self.address = address
        self.silent = False
        """Whether the last request got no answer."""
        self._context, self._topic, self._tally = context, topic, tally
        self._backoff_until = self._deadline = 0.0
        with new_socket(context, zmq.DEALER) as socket:
            attach(socket, address)  # To refuse a bad address before anything is recorded.

    def fetch(self, first: int) -> dict[int, bytes]:
        """The payloads from `first` on, by sequence number, as far as the engine has them."""
        found: dict[int, bytes] = {}
        if time.monotonic() < self._backoff_until:
            return found
        self._deadline = time.monotonic() + _FETCH_SECONDS
        # The engine's socket drops replies, its end mark too, when a thousand are waiting.
        while True:
            before = len(found)
            ended = self._ask(first, found)
            numbers = sorted(found)
            hole = next((a + 1 for a, b in pairwise(numbers) if b > a + 1), None)
            if len(found) == before or (ended and hole is None):
                break
            first = hole or numbers[-1] + 1
        self.silent = not (ended or found)
        if self.silent:
            self._backoff_until = time.monotonic() + _BACKOFF_SECONDS
        return found

    def wake(self) -> None:
        self._backoff_until = 0.0

    def interrupt(self) -> None:
        self._deadline = 0.0

    def _ask(self, first: int, found: dict[int, bytes]) -> bool:
        """Returns whether the end mark came. A new socket keeps out replies to earlier requests."""
        with new_socket(self._context, zmq.DEALER) as socket:
            attach(socket, self.address)
            if not socket.poll(_milliseconds(SILENCE_SECONDS), zmq.POLLOUT):
                return False
            socket.send_multipart([b"", first.to_bytes(8, "big")])
            while time.monotonic() < self._deadline and socket.poll(_milliseconds(SILENCE_SECONDS)):
                match socket.recv_multipart():
                    case [b"", *_, number, b""] if number == END_OF_REPLAY:
                        return True
                    # Some publishers put the topic first, such as vLLM from 0.26.
                    case [b"", *topic, number, payload] if len(topic) <= 1 and (
                        batch := batch_of(number, payload)
                    ):
                        if batch.sequence >= first and all(
                            t.startswith(self._topic) for t in topic
                        ):
                            found[batch.sequence] = payload
                    case _:
                        self._tally.unknown += 1
        return False


def _milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


class Subscriber:
    """Its sockets belong to `context`, which the caller destroys."""

    def __init__(
        self,
        context: zmq.Context[Socket],
        address: str,
        *,
        bind: bool,
        topic: bytes,
        replay: str | None,
    ) -> None:
        self.tally = Tally()
        self._address, self._bind = address, bind
        self._connected = self._interrupted = self._contradicted = False
        self._replay = Replay(context, replay, topic, self.tally) if replay else None
        self._socket = new_socket(context, zmq.SUB)
        self._socket.setsockopt(zmq.SUBSCRIBE, topic)
        self._handshakes = self._socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED)
        attach(self._socket, address, bind=bind)

    def run(self, write: Write, stop: Event) -> None:
        writer = OrderedWriter(write, self._fetch, self.tally)
        behind = True
        while not self._interrupted:
            stopping = stop.is_set()
            waiting = self._socket.poll(0 if stopping else _QUIET_MILLISECONDS)
            if self._has_new_peer():
                writer.reconnected = behind = True
            if waiting:
                if batch := self._receive():
                    writer.take(*batch)
                    behind = False
            elif stopping:
                writer.catch_up()  # No later number would reveal a loss at the very end.
                break
            elif behind:
                # A live batch that came meanwhile may be older than the replayed ones.
                writer.catch_up(still_wanted=lambda: not self._socket.poll(0))
                behind = False
        self._contradicted = writer.contradicted

    def interrupt(self) -> None:
        self._interrupted = True
        if self._replay:
            self._replay.interrupt()

    def warnings(self) -> list[str]:
        found = []
        if not self._connected:
            problem = "no publisher connected" if self._bind else "no publisher answered"
            found.append(f"{self._address}: {problem}")
        elif not self.tally.batches:
            found.append(f"{self._address}: connected to a publisher, but it sent no events")
        if self._interrupted:
            found.append(f"{self._address}: stopped before the last batches were written")
        if self._replay and self._replay.silent:
            found.append(f"{self._replay.address}: the replay socket did not answer")
        if self._replay and self._contradicted:
            found.append(
                f"{self._replay.address} is not the replay socket of {self._address}: their "
                "batches differ. Give each --replay in the order of the endpoints, and record "
                "again"
            )
        return found

    def _fetch(self, first: int) -> dict[int, bytes]:
        return self._replay.fetch(first) if self._replay and not self._interrupted else {}

    def _has_new_peer(self) -> bool:
        found = False
        while self._handshakes.poll(0):
            self._handshakes.recv_multipart()
            found = self._connected = True
        if found and self._replay:
            self._replay.wake()
        return found

    def _receive(self) -> NumberedPayload | None:
        frames = self._socket.recv_multipart()
        batch = batch_of(*frames[1:]) if len(frames) == 3 else None
        if batch is None:
            self.tally.unknown += 1
        return batch
