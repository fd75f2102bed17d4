"""Engines' ends of the wire on loopback sockets, and a recorder that runs beside a test."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgpack
import zmq

from kvaudit.core.errors import InputError
from kvaudit.evidence.recorder.session import record
from kvaudit.evidence.recording import RecordingReader
from tests.captures import CAPTURES

PATIENCE = 60
"""Seconds after which a test that waits has failed. A test that passes never waits this long."""
ANY_PORT = "tcp://127.0.0.1:*"


def payloads_of(capture, file="events.msgpack"):
    data = (CAPTURES / capture / file).read_bytes()
    unpacker, payloads, start = msgpack.Unpacker(), [], 0
    unpacker.feed(data)
    for _ in unpacker:
        payloads.append(data[start : unpacker.tell()])
        start = unpacker.tell()
    return payloads


def read(path):
    """The messages, and whether the recording is cut."""
    reader = RecordingReader([path.read_bytes()], path.name)
    return list(reader.messages()), reader.cut


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


def wait_for_messages(path, count):
    def written():
        with suppress(FileNotFoundError, InputError):
            return len(read(path)[0]) >= count

    wait_until(written)


@contextmanager
def recording(endpoints, path, **options):
    """Records while the block runs. Afterwards, what it yields has the `result()`."""
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(record, endpoints, path, until=lambda _: stop.is_set(), **options)
        try:
            yield run
        finally:
            stop.set()


class Publisher:
    """Sends what the engines send. An XPUB socket tells when the recorder has subscribed."""

    def __init__(self, address=ANY_PORT, replay=ANY_PORT, *, connect=False, lost=()):
        self.topic = b"kv"
        self.replay_has_topic = True
        self.replay_limit = None
        """How many replies to send before dropping the rest, as a full socket does."""
        self.kept = {}
        self._next = 0
        self.lose(*lost)
        self._context = zmq.Context()
        self._live = self._context.socket(zmq.XPUB)
        self._live.sndhwm = 0
        (self._live.connect if connect else self._live.bind)(address)
        self._router = self._context.socket(zmq.ROUTER)
        self._router.bind(replay)
        self.address = self._live.last_endpoint.decode()
        self.replay = self._router.last_endpoint.decode()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._serve_replays)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._thread.join()
        self._context.destroy(linger=0)

    def await_subscriber(self):
        assert self._live.poll(PATIENCE * 1000)
        self._live.recv()

    def lose(self, *payloads):
        for payload in payloads:
            self.kept[self._next] = payload
            self._next += 1

    def drop(self):
        """TensorRT-LLM numbers a batch that its full queue drops, and cannot replay it."""
        self._next += 1

    def send(self, *payloads):
        for payload in payloads:
            self.lose(payload)
            self.send_again(self._next - 1)

    def send_again(self, sequence):
        self.send_frames(self.topic, sequence.to_bytes(8, "big"), self.kept[sequence])

    def send_frames(self, *frames):
        self._live.send_multipart(frames)

    def _serve_replays(self):
        while not self._closing.is_set():
            if not self._router.poll(10):
                continue
            client, empty, first = self._router.recv_multipart()
            replies = [
                (self.topic, sequence.to_bytes(8, "big"), payload)
                for sequence, payload in self.kept.copy().items()
                if sequence >= int.from_bytes(first, "big")
            ]
            for reply in [*replies, (b"", b"\xff" * 8, b"")][: self.replay_limit]:
                frames = reply if self.replay_has_topic else reply[1:]
                self._router.send_multipart([client, empty, *frames])


class Server(ThreadingHTTPServer):
    """Answers each request with the next reply, and then with empty arrays.

    A reply is a body, a status, or a function that is given the request's handler.
    """

    def __init__(self, *replies):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.replies = list(replies)
        self.requests = []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.requests.append((self.path, self.headers["Authorization"]))
        reply = self.server.replies.pop(0) if self.server.replies else b"[]"
        if callable(reply):
            reply(self)
        elif isinstance(reply, int):
            self.answer(b"", reply)
        else:
            self.answer(reply)

    def do_GET(self):
        self.do_POST()

    def answer(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
