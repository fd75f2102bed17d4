"""Subscribes to the ZeroMQ publisher of vLLM, SGLang or TensorRT-LLM."""

from __future__ import annotations

from threading import Event

import zmq

from kvaudit.evidence.recorder.ordering import Ordering
from kvaudit.evidence.recorder.replay import Replay
from kvaudit.evidence.recorder.sockets import Batch, Socket, attach, batch_of, new_socket
from kvaudit.evidence.recorder.source import Tally, Write

_QUIET_MILLISECONDS = 50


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
        ordering = Ordering(write, self._fetch, self.tally)
        behind = True
        while not self._interrupted:
            stopping = stop.is_set()
            waiting = self._socket.poll(0 if stopping else _QUIET_MILLISECONDS)
            if self._has_new_peer():
                ordering.reconnected = behind = True
            if waiting:
                if batch := self._receive():
                    ordering.take(*batch)
                    behind = False
            elif stopping:
                ordering.catch_up()  # No later number would reveal a loss at the very end.
                break
            elif behind:
                # A live batch that came meanwhile may be older than the replayed ones.
                ordering.catch_up(still_wanted=lambda: not self._socket.poll(0))
                behind = False
        self._contradicted = ordering.contradicted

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
            found.append(f"{self._address}: a publisher was there, and no batch came")
        if self._interrupted:
            found.append(f"{self._address}: stopped before the last batches were written")
        if self._replay and self._replay.silent:
            found.append(f"{self._replay.address}: the replay socket did not answer")
        if self._replay and self._contradicted:
            found.append(
                f"{self._replay.address} replays other batches than {self._address} sends: "
                "give each --replay in the order of the endpoints, and record again"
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

    def _receive(self) -> Batch | None:
        frames = self._socket.recv_multipart()
        batch = batch_of(*frames[1:]) if len(frames) == 3 else None
        if batch is None:
            self.tally.unknown += 1
        return batch
