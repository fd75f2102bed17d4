import threading

import pytest

from kvaudit.evidence.recorder import session
from kvaudit.evidence.recorder.source import Tally
from kvaudit.evidence.recording import Message
from tests.captures import CAPTURES
from tests.evidence.recorded_engines import (
    PATIENCE,
    Server,
    read,
    recording,
    wait_for_messages,
    wait_until,
)

EVENTS = (CAPTURES / "trtllm-events/scope.v2_sha256.json").read_bytes()
MORE = b'[{"event_id": 99}]\n'
QUICK = ("--interval", 0.001, "--duration", 0.01)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "events.kvrec"


def test_replies_are_kept_as_they_came_and_failures_are_outlived(path):
    def cut_short(handler):
        handler.answer(MORE, **{"Content-Length": 500})

    def hang_up(handler):
        handler.close_connection = True

    replies = (503, b"[]", EVENTS, b" [ ]\n", hang_up, cut_short, b"<html>", 404, MORE)
    with Server(*replies) as server, recording([server.url], path, interval=0.001) as run:
        wait_for_messages(path, 2)
    assert read(path) == ([Message(0, None, EVENTS), Message(0, None, MORE)], False)
    assert run.result().tally == Tally(batches=2, unknown=1, failed_polls=4)
    assert f"{server.url}: some polls failed. The last error: HTTP 404" in run.result().warnings
    assert set(server.requests) == {("/kv_cache_events", None)}


def test_a_reply_that_is_on_its_way_at_the_stop_is_written(path):
    release = threading.Event()

    def slow(handler):
        release.wait(PATIENCE)
        handler.answer(EVENTS)

    with Server(slow) as server, recording([server.url], path):
        wait_until(lambda: server.requests)
        threading.Timer(0.2, release.set).start()
    assert read(path) == ([Message(0, None, EVENTS)], False)


def test_a_server_that_hangs_cannot_prevent_the_stop(path, monkeypatch):
    monkeypatch.setattr(session, "GRACE_SECONDS", 0)
    release = threading.Event()
    with Server(EVENTS, lambda _: release.wait()) as server:
        try:
            with recording([server.url], path, interval=0.001) as run:
                wait_until(lambda: len(server.requests) == 2)
        finally:
            release.set()
    assert run.result().tally == Tally(batches=1, failed_polls=1)


def test_neither_a_proxy_nor_a_redirect_is_followed(kvaudit, path, monkeypatch):
    with Server() as elsewhere:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, elsewhere.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        with Server(lambda handler: handler.answer(b"", 302, Location=elsewhere.url)) as server:
            run = kvaudit("record", server.url, "-o", path)
    assert (run.code, len(server.requests), elsewhere.requests) == (2, 1, [])
    assert "redirects" in run.err
    assert not path.exists()


@pytest.mark.parametrize(("reply", "code"), [(EVENTS, 0), (401, 2), (500, 3)], ids=["ok", "", ""])
def test_credentials_are_sent_and_never_shown(kvaudit, path, reply, code):
    with Server(reply) as server:
        url = server.url.replace("//", "//alice:hunter%402@") + "/own/path?key=hunter3"
        run = kvaudit("record", url, "-o", path, *QUICK)
    assert run.code == code
    assert server.requests[0] == ("/own/path?key=hunter3", "Basic YWxpY2U6aHVudGVyQDI=")
    assert "hunter" not in run.words
    assert "alice" not in run.words
    assert path.exists() == (code == 0)


def test_a_server_that_does_not_speak_tls_is_a_failed_poll(kvaudit, path):
    with Server(EVENTS) as server:
        run = kvaudit("record", server.url.replace("http", "https"), "-o", path, *QUICK)
    assert (run.code, server.requests) == (3, [])
    assert "some polls failed. The last error" in run.err
    assert "event_buffer_max_size" in run.err
