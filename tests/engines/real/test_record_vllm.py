"""The recorder against real vLLM's publisher and its replay socket."""

import subprocess
from contextlib import contextmanager
from pathlib import Path

import msgpack
import pytest

from tests.engines.real.install import RELEASES
from tests.engines.real.launch import python_with
from tests.evidence.recorded_engines import Publisher, read, recording, wait_for_messages

pytestmark = pytest.mark.engines


@pytest.fixture(params=RELEASES["vllm"])
def vllm(request, tmp_path):
    """Starts the publisher, and gives a function that has it publish so many batches."""
    python = python_with(tmp_path, f"vllm-{request.param}")

    @contextmanager
    def start(*endpoints):
        command = [python, Path(__file__).with_name("vllm_publisher.py"), *endpoints]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **pipes) as process:

            def publish(batches):
                print(batches, file=process.stdin, flush=True)
                assert "sent\n" in process.stdout

            yield publish

    return start


def numbers_and_hashes(path):
    messages, cut = read(path)
    assert not cut
    return [(m.sequence, *msgpack.unpackb(m.payload)[1][0]["block_hashes"]) for m in messages]


def test_a_late_joiner_gets_a_whole_replay_buffer_and_what_follows(vllm, tmp_path):
    path, live, replay = tmp_path / "events", f"ipc://{tmp_path}/live", f"ipc://{tmp_path}/replay"
    with vllm(live, replay) as publish:
        publish(10_005)  # vLLM keeps 10,000, ten times what its replay socket queues.
        with recording([live], path, replay=[replay], topic="kv") as run:
            wait_for_messages(path, 10_000)
            publish(100)
    assert numbers_and_hashes(path) == [(n, n) for n in range(5, 10_105)]
    assert (run.result().tally.missing, run.result().warnings) == (5, ())


def test_a_publisher_that_connects_is_followed_through_a_restart(vllm, tmp_path):
    path = tmp_path / "events"
    with Publisher() as unused:
        live, replay = unused.address, unused.replay
    with recording([live], path, replay=[replay], bind=True) as run:
        for written, batches in ((3, 3), (8, 5)):
            with vllm(live, replay) as publish:
                publish(batches)
                wait_for_messages(path, written)
    assert numbers_and_hashes(path) == [(n, n) for n in (*range(3), *range(5))]
    assert (run.result().tally.restarts, run.result().tally.missing) == (1, 0)
