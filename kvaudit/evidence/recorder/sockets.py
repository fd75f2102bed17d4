"""ZeroMQ sockets as the recorder needs them, and the frames that the engines send."""

from __future__ import annotations

import os
from typing import NamedTuple

import zmq

from kvaudit.core.errors import InputError
from kvaudit.evidence.recording import MAX_PAYLOAD_BYTES

Socket = zmq.Socket[bytes]

END_OF_REPLAY = b"\xff" * 8


class Batch(NamedTuple):
    sequence: int
    payload: bytes


def batch_of(sequence: bytes, payload: bytes) -> Batch | None:
    if len(sequence) != 8 or sequence == END_OF_REPLAY or not 0 < len(payload) <= MAX_PAYLOAD_BYTES:
        return None
    return Batch(int.from_bytes(sequence, "big"), payload)


def new_socket(context: zmq.Context[Socket], kind: int) -> Socket:
    socket = context.socket(kind)
    socket.setsockopt(zmq.RCVHWM, 0)  # At a limit, the publisher would drop what we are slow for.
    socket.setsockopt(zmq.LINGER, 0)
    # We never send, so nothing else would show that the engine's host has gone.
    socket.setsockopt(zmq.TCP_KEEPALIVE, 1)
    socket.setsockopt(zmq.TCP_KEEPALIVE_IDLE, 30)
    socket.setsockopt(zmq.TCP_KEEPALIVE_INTVL, 10)
    return socket


def attach(socket: Socket, address: str, *, bind: bool = False) -> None:
    # ZeroMQ would delete whatever is there, be it the engine's own socket.
    if bind and address.startswith("ipc://") and os.path.lexists(address.removeprefix("ipc://")):
        raise InputError(f"cannot bind {address}: it exists; omit --bind, or remove it if stale")
    socket.setsockopt(zmq.IPV6, address.startswith("tcp://["))
    try:
        (socket.bind if bind else socket.connect)(address)
    except zmq.ZMQError as error:
        action = "bind" if bind else "connect to"
        hint = "; --bind needs a free port at an IP address of this machine" if bind else ""
        cause = zmq.strerror(error.errno or 0)
        raise InputError(f"cannot {action} {address}: {cause}{hint}") from None
