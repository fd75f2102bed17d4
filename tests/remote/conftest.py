import os
from contextlib import ExitStack

import pytest

from tests.remote import servers


@pytest.fixture(autouse=True)
def own_settings(monkeypatch, tmp_path, no_syncs):
    """No test sees the user's credentials, proxies or journals."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "REDISCLI_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    (unused,) = servers.free_ports(1)
    settings = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{unused}", "XDG_STATE_HOME": str(tmp_path)}
    for name, value in (servers.AWS | settings).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)


def start(stack, server):
    try:
        return stack.enter_context(server)
    except servers.NotInstalled as missing:
        (pytest.fail if os.environ.get("KVAUDIT_NEEDS_SERVERS") else pytest.skip)(str(missing))


@pytest.fixture(scope="session")
def running():
    started = {}

    def get(kind):
        if kind not in started:
            started[kind] = start(stack, getattr(servers, f"start_{kind}")())
        return started[kind]

    with ExitStack() as stack:
        yield get


@pytest.fixture
def store(request, running, monkeypatch):
    """An empty server that tests share: Redis, or the kind that the test is parametrized with."""
    store = running(getattr(request, "param", "redis"))
    store.wipe()
    for name, value in store.env.items():
        monkeypatch.setenv(name, value)
    return store


@pytest.fixture
def own_server():
    """Starts a server that the test may reconfigure or stop."""
    with ExitStack() as stack:
        yield lambda server: start(stack, server)
