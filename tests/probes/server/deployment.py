"""A made-up deployment: replicas with prefix caches and no model, behind a router."""

import asyncio
import json
import random
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from typing import NamedTuple

from kvaudit.probes.server.client import Answer, ApiKey
from kvaudit.probes.server.pairs import Namespace, pairs_for, random_salts
from kvaudit.probes.server.route_run import Fleet, RouteRun
from kvaudit.probes.server.routes import ROUTES

USAGE = {
    "/v1/completions": lambda count: {"prompt_tokens_details": {"cached_tokens": count}},
    "/v1/chat/completions": lambda count: {"prompt_tokens_details": {"cached_tokens": count}},
    "/v1/responses": lambda count: {"input_tokens_details": {"cached_tokens": count}},
    "/v1/messages": lambda count: {"cache_read_input_tokens": count} if count else {},
    "/cohere/v2/chat": lambda count: {"cached_tokens": float(count)},
    "/generative_scoring": lambda _: {"prompt_tokens_details": None},
}
CHARACTERS_A_TOKEN = 3
ROUTERS = {
    "at random": lambda call, rng: rng.randrange(1 << 30),
    "in turn": lambda call, _: call.number,
    "by prefix": lambda call, _: int.from_bytes(call.prompt[:32].encode(), "big") % 65537,
}


class Call(NamedTuple):
    number: int
    path: str
    api_key: str
    model: str | None
    salt: str | None
    prompt: str
    replica: int = 0


class Reply(NamedTuple):
    status: int
    body: object = None
    """JSON, bytes, or an iterator of bytes."""
    headers: tuple = ()


@dataclass
class Deployment:
    """It isolates tenants and adapters, unless `namespace` leaves something out."""

    namespace: Callable = lambda call, block: (call.model, call.salt)
    report: Callable = lambda call, count: count
    intercept: Callable = lambda call: None
    paths: tuple = ("/v1/completions", "/v1/chat/completions")
    adapters: tuple = ()
    owner: str = "vllm"
    template: str = ""
    block_size: int = 16
    replicas: int = 1
    router: str = "at random"
    rng: random.Random = field(default_factory=lambda: random.Random(0))
    calls: list = field(default_factory=list)
    connections: int = 0
    cookies: set = field(default_factory=set)
    _caches: dict = field(default_factory=lambda: defaultdict(set))

    def answer(self, path, api_key, body):
        texts = [body.get(name, "") for name in ("prompt", "input", "query")]
        prompt = "".join([*texts, *(each["content"] for each in body.get("messages", ()))])
        fields = body.get("model"), body.get("cache_salt"), prompt
        call = Call(len(self.calls), path, api_key, *fields)
        self.calls.append(call)
        if reply := self.intercept(call):
            return reply
        if path == "/v1/models":
            base = {"id": "base", "owned_by": self.owner}
            cards = [base | {"id": name, "parent": "base"} for name in self.adapters]
            return Reply(200, {"data": [*cards, base]})
        if path not in self.paths:
            return Reply(404, {"detail": "Not Found"})
        if "/" in (call.salt or ""):
            return Reply(400, {"error": {"message": f"{call.salt} has a slash"}})
        call = call._replace(replica=ROUTERS[self.router](call, self.rng) % self.replicas)
        return Reply(200, {"usage": USAGE[path](self.report(call, self._serve(call)))})

    def _serve(self, call):
        text, size = self.template + call.prompt, self.block_size * CHARACTERS_A_TOKEN
        cache, key, hits = self._caches[call.replica], None, 0
        for block in range(len(text) // size):
            key = hash((key, text[block * size : (block + 1) * size], self.namespace(call, block)))
            hits += key in cache
            cache.add(key)
        return hits * self.block_size


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm, wbufsize = "HTTP/1.1", True, -1

    def setup(self):
        super().setup()
        with self.server.lock:
            self.server.deployment.connections += 1

    def do_POST(self):
        self.server.deployment.cookies.update(self.headers.get_all("cookie", ()))
        body = json.loads(self.rfile.read(int(self.headers["content-length"] or 0)) or "{}")
        api_key = self.headers.get("authorization", "").removeprefix("Bearer ")
        with self.server.lock:
            path = self.path.removeprefix(self.server.prefix)
            status, content, headers = self.server.deployment.answer(path, api_key, body)
        if content is None or isinstance(content, dict | list):
            content = json.dumps(content).encode()
        is_whole = isinstance(content, bytes)
        self.send_response(status)
        length = ("content-length", len(content)) if is_whole else ("connection", "close")
        for name, value in (*headers, length):
            self.send_header(name, value)
        self.end_headers()
        for chunk in [content] if is_whole else content:
            self.wfile.write(chunk)
            self.wfile.flush()

    do_GET = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def listening(deployment, prefix=""):
    """Serves it on the loopback interface, and gives its URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.deployment, server.prefix, server.lock = deployment, prefix, threading.Lock()
        server.handle_error = lambda *_: None  # the client hangs up on an endless answer
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{prefix}"
        finally:
            server.shutdown()


def simulate(deployment, declared_replicas, seed):
    """The outcome of the pair of a salt and none, without HTTP."""

    async def ask(path, key, body):
        return Answer(deployment.answer(path, key.value, body).body, may_be_a_repeat=False)

    base = Namespace("base", ApiKey("KEY", ""))
    pair = pairs_for(base, (), (), random_salts())[0]
    run = RouteRun(ROUTES["completions"], [pair])
    fleet = Fleet(SimpleNamespace(ask=ask), declared_replicas, random.Random(seed), lambda _: None)
    asyncio.run(run.run(fleet, base))
    return run.results[pair].outcome
