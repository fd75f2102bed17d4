"""Asks a publisher's replay socket for the batches that it still keeps."""

from __future__ import annotations

import time
from itertools import pairwise

import zmq

from kvaudit.evidence.recorder.sockets import END_OF_REPLAY, Socket, attach, batch_of, new_socket
from kvaudit.evidence.recorder.source import Tally

SILENCE_SECONDS = 2.0
_FETCH_SECONDS = 60.0
_REST_SECONDS = 5.0  # After a silence, so that a run of gaps does not wait for each.


class Replay:
    def __init__(
        self, context: zmq.Context[Socket], address: str, topic: bytes, tally: Tally
    ) -> None:
        self.address = address
        self.silent = False
        """Whether the last request got no answer."""
        self._context, self._topic, self._tally = context, topic, tally
        self._resting_until = self._deadline = 0.0
        with new_socket(context, zmq.DEALER) as socket:
            attach(socket, address)  # To refuse a bad address before anything is recorded.

    def fetch(self, first: int) -> dict[int, bytes]:
        """The payloads from `first` on, by sequence number, as far as they can be had."""
        found: dict[int, bytes] = {}
        if time.monotonic() < self._resting_until:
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
            self._resting_until = time.monotonic() + _REST_SECONDS
        return found

    def wake(self) -> None:
        self._resting_until = 0.0

    def interrupt(self) -> None:
        self._deadline = 0.0

    def _ask(self, first: int, found: dict[int, bytes]) -> bool:
        """Whether the end mark came. A new socket each time keeps late replies out of the next."""
        with new_socket(self._context, zmq.DEALER) as socket:
            attach(socket, self.address)
            if not socket.poll(_milliseconds(SILENCE_SECONDS), zmq.POLLOUT):
                return False
            socket.send_multipart([b"", first.to_bytes(8, "big")])
            while time.monotonic() < self._deadline and socket.poll(_milliseconds(SILENCE_SECONDS)):
                match socket.recv_multipart():
                    case [b"", *_, number, b""] if number == END_OF_REPLAY:
                        return True
                    # vLLM sends the topic from 0.26 on, and TensorRT-LLM always.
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
