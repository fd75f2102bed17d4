import os
import pty
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

import kvaudit as api
from tests.evidence.recorded_engines import (
    PATIENCE,
    Publisher,
    Server,
    payloads_of,
    read,
    wait_for_messages,
)

PAYLOADS = payloads_of("vllm-0.30-clean")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my events.kvrec"


@contextmanager
def recorder(path, **options):
    """The command in a process of its own, and the publisher that it has subscribed to."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    with Publisher() as engine:
        command = [sys.executable, "-m", "kvaudit", "record", engine.address, "-o", path]
        with subprocess.Popen(command, **options) as process:
            try:
                engine.await_subscriber()
                yield engine, process
            finally:
                process.kill()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_is_an_orderly_stop(path, stop):
    with recorder(path, preexec_fn=lambda: signal.signal(stop, signal.SIG_DFL)) as (
        engine,
        process,
    ):
        engine.lose(PAYLOADS[0])
        engine.send(*PAYLOADS[1:])
        wait_for_messages(path, 18)
        process.send_signal(stop)
        out, err = process.communicate(timeout=PATIENCE)
    assert (process.returncode, err) == (0, "")
    assert "18 batches, 0 replayed, 1 still missing" in out
    assert out.endswith(f"kvaudit scan '{path}'\n")
    assert not read(path)[1]


def test_a_kill_leaves_all_that_had_come(path):
    with recorder(path) as (engine, process):
        engine.send(*PAYLOADS)
        wait_for_messages(path, len(PAYLOADS))
        process.kill()
        assert process.wait(PATIENCE) == -signal.SIGKILL
    messages, cut = read(path)
    assert ([message.payload for message in messages], cut) == (PAYLOADS, True)


def test_a_terminal_shows_the_count(path):
    screen, terminal = pty.openpty()
    with recorder(path, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as (engine, _):
        os.close(terminal)
        engine.send(*PAYLOADS)
        wait_for_messages(path, len(PAYLOADS))
        shown = b""
        while b"19 batches" not in shown:
            shown += os.read(screen, 4096)
            assert len(shown) < 50_000
    os.close(screen)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_full_disk_is_exit_4_and_leaves_a_cut_recording(path):
    with recorder(path) as (engine, process):
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (2000, 2000))
        engine.send(*PAYLOADS)
        _, err = process.communicate(timeout=PATIENCE)
    assert process.returncode == 4
    assert f"cannot write {path}" in err
    messages, cut = read(path)
    assert cut
    assert messages
    assert [message.payload for message in messages] == PAYLOADS[: len(messages)]


def test_duration_stops_it(kvaudit, path):
    with Publisher() as engine:
        engine.lose(*PAYLOADS)
        arguments = (engine.address, "--replay", engine.replay, "--duration", 0.01)
        run = kvaudit("record", *arguments, "-o", path)
    assert run.code == 0
    assert "19 batches, 19 replayed, 0 still missing" in run.out


def test_the_function_takes_one_endpoint_and_a_path_as_text(path):
    with Publisher() as engine:
        engine.lose(*PAYLOADS)
        result = api.record(engine.address, str(path), replay=engine.replay, duration=0.01)
    assert isinstance(result, api.RecordResult)
    assert (result.path, result.tally.batches) == (str(path), len(PAYLOADS))
    assert api.scan(result.path).verdict == "clean"
    with pytest.raises(api.InputError, match="at least one endpoint"):
        api.record([], path)


def test_silence_is_exit_3_with_hints_and_no_file(kvaudit, path, tmp_path):
    run = kvaudit("record", f"ipc://{tmp_path}/nobody", "-o", path, "--duration", 0.01)
    assert (run.code, run.out) == (3, "")
    for hint in ("no publisher answered", "--bind", "--topic", "--kv-events-config"):
        assert hint in run.err
    assert not path.exists()


def test_an_existing_file_or_link_is_refused_before_any_event_is_drained(kvaudit, path, tmp_path):
    path.write_bytes(b"precious")
    link = tmp_path / "link"
    link.symlink_to(tmp_path / "absent")
    with Server() as server:
        for output in (path, link, tmp_path, tmp_path / "absent/file"):
            assert kvaudit("record", server.url, "-o", output).code == 2
    assert (path.read_bytes(), server.requests, link.exists()) == (b"precious", [], False)


def test_bind_takes_over_no_port_and_no_path(kvaudit, path, tmp_path):
    taken = tmp_path / "taken"
    taken.write_bytes(b"precious")
    with Publisher() as engine:
        for address in (engine.address, f"ipc://{taken}"):
            run = kvaudit("record", address, "--bind", "-o", path)
            assert run.code == 2
            assert "cannot bind" in run.err
    assert (taken.read_bytes(), path.exists()) == (b"precious", False)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("LIVE_HOST", "must start with tcp://"),
        ("udp://LIVE_HOST", "must start with tcp://"),
        ("tcp://127.0.0.1", "must be tcp://HOST:PORT"),
        ("tcp://127.0.0.1:70000", "must be tcp://HOST:PORT"),
        ("tcp://me:hunter2@LIVE_HOST", "must be tcp://HOST:PORT"),
        ("tcp://*:LIVE_PORT", "Give its host"),
        ("ipc://FOLDER/" + "long" * 40, "cannot connect"),
        ("http://", "must be http://HOST:PORT"),
        ("http://me:hunter2@127.0.0.1:port", "must be http://HOST:PORT"),
        ("http://WEB_HOST/hunter2@WEB_HOST", "percent-encoded"),
        ("http://WEB_HOST/hunter2é", "percent-encoded"),
        ("tcp://LIVE_HOST http://WEB_HOST", "either ZeroMQ endpoints or HTTP"),
        ("tcp://LIVE_HOST tcp://LIVE_HOST", "given twice"),
        ("tcp://LIVE_HOST ipc://FOLDER/a --replay ipc://FOLDER/b", "one --replay for each"),
        ("tcp://LIVE_HOST --replay http://WEB_HOST", "--replay must be tcp://"),
        ("tcp://LIVE_HOST --interval 1", "--interval is for http"),
        ("tcp://LIVE_HOST --duration 0", "above 0"),
        ("tcp://LIVE_HOST --duration nan", "above 0"),
        ("http://WEB_HOST --bind", "are for tcp://"),
        ("http://WEB_HOST --interval -1", "above 0"),
    ],
)
def test_bad_usage_is_exit_2(kvaudit, path, tmp_path, arguments, cause):
    with Publisher() as engine, Server() as server:
        for name, value in {
            "LIVE_HOST": engine.address.removeprefix("tcp://"),
            "LIVE_PORT": engine.address.rpartition(":")[2],
            "WEB_HOST": server.url.removeprefix("http://"),
            "FOLDER": str(tmp_path),
        }.items():
            arguments = arguments.replace(name, value)
        run = kvaudit("record", *arguments.split(), "-o", path)
    assert (run.code, path.exists()) == (2, False)
    assert cause in run.err
    assert "hunter2" not in run.words
