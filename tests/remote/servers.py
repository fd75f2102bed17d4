"""Starts real servers on 127.0.0.1, and reads and writes them without kvaudit."""

import ast
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from random import SystemRandom

import boto3
import httpx
import redis
from botocore.config import Config

HOST = "127.0.0.1"
SEAWEEDFS = Path(__file__).parents[2] / ".engines/seaweedfs/bin"
AWS = {
    "AWS_ACCESS_KEY_ID": "test-key",
    "AWS_SECRET_ACCESS_KEY": "test-secret-8e41",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


class NotInstalled(Exception):
    pass


def find(program):
    folders = os.environ["PATH"], SEAWEEDFS, Path(sys.executable).parent
    if found := shutil.which(program, path=os.pathsep.join(map(str, folders))):
        return found
    raise NotInstalled(f"{program} is not installed: see CONTRIBUTING.md")


def free_ports(count):
    """Below the ports of outgoing connections, one of which could otherwise take it first."""
    ports = set()
    while len(ports) < count:
        with (
            suppress(OSError),
            socket.create_server((HOST, SystemRandom().randint(10000, 19999))) as s,
        ):
            ports.add(s.getsockname()[1])
    return list(ports)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(Exception):
            if condition():
                return
        time.sleep(0.05)
    raise TimeoutError("the server did not come up")


@contextmanager
def process(*command, env=(), **streams):
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL) | streams
    words, env = list(map(str, command)), os.environ | dict(env)
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(words, cwd=folder, env=env, **streams) as started,
    ):
        try:
            yield started
        finally:
            started.kill()


class Cutter:
    """TCP proxies that let `left` more requests through, or all if that is None."""

    def __init__(self, request, refusal=b""):
        self._request, self._refusal, self._lock = re.compile(request), refusal, threading.Lock()
        self.left = None
        self.reached = threading.Event()
        self.before_cut = lambda: None

    @contextmanager
    def proxy(self, port):
        with socket.create_server((HOST, 0)) as listener:
            threading.Thread(target=self._accept, args=(listener, port), daemon=True).start()
            yield listener.getsockname()[1]
            listener.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def after(self, requests):
        self.reached.clear()
        self.left = requests
        try:
            yield
        finally:
            self.left = None

    def _accept(self, listener, port):
        with suppress(OSError):
            while client := listener.accept()[0]:
                threading.Thread(target=self._serve, args=(client, port), daemon=True).start()

    def _serve(self, client, port):
        with suppress(OSError), client, socket.create_connection((HOST, port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            answers = threading.Thread(target=self._answer, args=(server, client), daemon=True)
            answers.start()
            while data := client.recv(1 << 20):
                server.sendall(allowed := self._allowed(data))
                if allowed != data:
                    self.before_cut()
                    break
            server.shutdown(socket.SHUT_WR)
            answers.join()  # the server has done all that it was sent
            client.sendall(self._refusal if data else b"")

    def _answer(self, server, client):
        with suppress(OSError):
            while data := server.recv(1 << 20):
                client.sendall(data)

    def _allowed(self, data):
        with self._lock:
            for request in self._request.finditer(data) if self.left is not None else ():
                if not self.left:
                    self.reached.set()
                    return data[: request.start()]
                self.left -= 1
        return data


class Store:
    """A subclass has `url`, `names`, `get`, `load` and `delete`."""

    env = {}  # noqa: RUF012

    def dump(self):
        return {name: self.get(name) for name in self.names()}

    def live(self):
        return {n: data for n, data in self.dump().items() if ".kvaudit/" not in n}

    def wipe(self):
        self.delete(self.names())


class Redis(Store):
    def __init__(self, client, port, cutter=None):
        self.client, self.port, self.cutter = client, port, cutter
        self.url = f"redis://{HOST}:{port}"

    def names(self):
        return [key.decode() for key in self.client.scan_iter(count=1000)]

    def get(self, name):
        return self.client.get(name)

    def load(self, objects):
        self._each([("SET", *item) for item in objects.items()])

    def delete(self, names):
        self._each([("DEL", name) for name in names])

    def _each(self, commands):
        for first in range(0, len(commands), 1000):
            pipeline = self.client.pipeline(transaction=False)
            for command in commands[first : first + 1000]:
                pipeline.execute_command(*command)
            pipeline.execute()


_COMMAND = rb"\*\d+\r\n\$\d+\r\n(?!CLIENT)[A-Z]+\r\n"


@contextmanager
def plain_redis(*options, port=None):
    port = port or free_ports(1)[0]
    client = redis.Redis(HOST, port)
    with process(find("redis-server"), "--bind", HOST, "--port", port, "--save", "", *options):
        wait_for(lambda: socket.create_connection((HOST, port)).close() is None)
        yield Redis(client, port)


@contextmanager
def start_redis():
    cutter = Cutter(_COMMAND)
    with plain_redis() as store, cutter.proxy(store.port) as port:
        yield Redis(store.client, port, cutter)


@contextmanager
def start_cluster():
    """Two primaries, which announce their proxies' ports."""
    cutter, ports, nodes = Cutter(_COMMAND), free_ports(4), []
    with ExitStack() as stack:
        proxies = [stack.enter_context(cutter.proxy(port)) for port in ports[:2]]
        for number, proxy in enumerate(proxies):
            options = "--cluster-enabled", "yes", "--cluster-port", ports[2 + number]
            options += "--cluster-announce-port", proxy, "--cluster-announce-ip", HOST
            nodes.append(stack.enter_context(plain_redis(*options, port=ports[number])).client)
            slots = number * 8192, number * 8192 + 8191
            nodes[-1].execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
        nodes[0].execute_command("CLUSTER", "MEET", HOST, proxies[1], ports[3])
        wait_for(lambda: all(node.cluster("INFO")["cluster_state"] == "ok" for node in nodes))
        store = Redis(redis.RedisCluster(HOST, proxies[0]), proxies[0], cutter)
        store.other_url = f"redis://{HOST}:{proxies[1]}"
        yield store


class S3(Store):
    def __init__(self, port, bucket):
        self.port, self.bucket, self.url = port, bucket, f"s3://{bucket}"
        self.env = AWS | {"AWS_ENDPOINT_URL": f"http://{HOST}:{port}"}
        self.client = boto3.client(
            "s3",
            endpoint_url=self.env["AWS_ENDPOINT_URL"],
            region_name=AWS["AWS_REGION"],
            aws_access_key_id=AWS["AWS_ACCESS_KEY_ID"],
            aws_secret_access_key=AWS["AWS_SECRET_ACCESS_KEY"],
            config=Config(
                proxies={},
                retries={"max_attempts": 0},
                request_checksum_calculation="when_required",
            ),
        )

    def names(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket)
        return [key for key in pages.search("Contents[].Key") if key and not key.endswith("/")]

    def get(self, name):
        return self.client.get_object(Bucket=self.bucket, Key=name)["Body"].read()

    def load(self, objects):
        def put(name):
            self.client.put_object(Bucket=self.bucket, Key=name, Body=objects[name])

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(put, objects))

    def delete(self, names):
        for first in range(0, len(names), 500):
            keys = [{"Key": name} for name in names[first : first + 500]]
            self.client.delete_objects(Bucket=self.bucket, Delete={"Objects": keys})


@contextmanager
def plain_s3():
    parts = [
        f"{part}.port{rpc}" for part in ("s3", "master", "volume", "filer") for rpc in ("", ".grpc")
    ]
    ports = dict(zip(parts, free_ports(len(parts)), strict=True))
    settings = ports | {
        "dir": ".",
        "ip": HOST,
        "ip.bind": HOST,
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 50,
        "filer.localSocket": "filer.sock",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
    }
    flags = (f"-{name}={value}" for name, value in settings.items())
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # boto3 reads it only from there
    with process(find("weed"), "server", "-s3", *flags, env=AWS):
        store = S3(ports["s3.port"], "pages")
        wait_for(lambda: store.client.create_bucket(Bucket=store.bucket))
        # It accepts a bucket, and a tiny object, well before it has volumes for pages.
        wait_for(lambda: store.load({str(n): os.urandom(4096) for n in range(16)}) is None)
        store.wipe()
        yield store


@contextmanager
def start_s3():
    """The cutter answers 403: after a lost connection, each client would retry for seconds."""
    refusal = b"HTTP/1.1 403 Forbidden\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
    cutter = Cutter(rb"\A[A-Z]+ /\S* HTTP/1\.1\r\n", refusal)
    with plain_s3() as store, cutter.proxy(store.port) as port:
        store.cutter, store.env = cutter, AWS | {"AWS_ENDPOINT_URL": f"http://{HOST}:{port}"}
        yield store


# Mooncake's client has no setting for the address that it listens on.
_BIND_TO_LOOPBACK = """
#include <arpa/inet.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int bind(int socket, const struct sockaddr *wanted, socklen_t length) {
    union { struct sockaddr_storage any; struct sockaddr_in v4; struct sockaddr_in6 v6; } address;
    memcpy(&address, wanted, length);
    if (wanted->sa_family == AF_INET) inet_pton(AF_INET, "127.0.0.1", &address.v4.sin_addr);
    if (wanted->sa_family == AF_INET6)
        inet_pton(AF_INET6, "::ffff:127.0.0.1", &address.v6.sin6_addr);
    return syscall(SYS_bind, socket, &address, length);
}
"""
_LENDER = """
import ast, sys
from mooncake.store import MooncakeDistributedStore
client = MooncakeDistributedStore()
for line in sys.stdin:
    method, *arguments = ast.literal_eval(line)
    print("answer", repr(getattr(client, method)(*arguments)), flush=True)
"""


class Mooncake(Store):
    """`lender` is a client that holds the objects in its memory."""

    def __init__(self, port, http_port, cutter, lender, env):
        self.url = f"mooncake://{HOST}:{port}?http_port={http_port}"
        self._http_port, self.cutter, self._lender, self.env = http_port, cutter, lender, env

    def call(self, *call):
        print(repr(call), file=self._lender.stdin, flush=True)
        answer = next(line for line in self._lender.stdout if line.startswith("answer "))
        return ast.literal_eval(answer.removeprefix("answer "))

    def names(self):
        url = f"http://{HOST}:{self._http_port}/get_all_keys"
        return httpx.get(url, trust_env=False).raise_for_status().text.splitlines()

    def get(self, name):
        return self.call("get", name)

    def load(self, objects):
        assert not any(self.call("put", name, data) for name, data in objects.items())

    def delete(self, names):
        assert not any(self.call("remove", name, True) for name in names)


@contextmanager
def start_mooncake():
    port, http_port = free_ports(2)
    flags = f"--rpc_address={HOST}", f"--rpc_port={port}"
    flags += f"--metrics_host={HOST}", f"--metrics_port={http_port}"
    flags += ("--put_start_discard_timeout_sec=1",)
    cutter = Cutter(rb"(?s)\A.")  # each packet counts as a request
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        process(find("mooncake_master"), *flags),
        tempfile.TemporaryDirectory() as folder,
    ):
        env = {"LD_PRELOAD": f"{folder}/bind.so"}
        compile_it = find("cc"), "-shared", "-fPIC", "-xc", "-", "-o", env["LD_PRELOAD"]
        subprocess.run(compile_it, input=_BIND_TO_LOOPBACK, text=True, check=True)
        with (
            process(sys.executable, "-c", _LENDER, env=env, **pipes) as lender,
            cutter.proxy(port) as proxy,
        ):
            store = Mooncake(proxy, http_port, cutter, lender, env)
            wait_for(lambda: store.names() == [])
            sizes = 64 << 20, 16 << 20
            assert not store.call(
                "setup", HOST, "P2PHANDSHAKE", *sizes, "tcp", "", f"{HOST}:{port}"
            )
            yield store
