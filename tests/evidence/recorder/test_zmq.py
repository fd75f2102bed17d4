from contextlib import ExitStack

import pytest

from kvaudit.core.errors import NotEnoughEvidence
from kvaudit.evidence.recorder import subscriber as replay
from kvaudit.evidence.recorder.source import Tally
from tests.evidence.recorded_engines import (
    Publisher,
    payloads_of,
    read,
    recording,
    wait_for_messages,
    wait_until,
)

OLD = payloads_of("vllm-0.30-clean")[:8]
NEW = payloads_of("vllm-0.30-collision")[:8]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "events.kvrec"


@pytest.fixture
def engine():
    with Publisher() as publisher:
        yield publisher


def batches(path, source=0):
    messages, cut = read(path)
    assert not cut
    return [(message.sequence, message.payload) for message in messages if message.source == source]


def test_batches_are_kept_with_their_numbers_and_losses_are_counted(engine, path):
    engine.lose(OLD[0])
    with recording([engine.address], path) as run:
        engine.await_subscriber()
        engine.send(OLD[1], OLD[2])
        engine.send_again(2)
        engine.lose(OLD[3], OLD[4])
        engine.send(OLD[5])
        wait_for_messages(path, 3)
    assert batches(path) == [(n, OLD[n]) for n in (1, 2, 5)]
    assert run.result().tally == Tally(batches=3, missing=3)
    assert run.result().warnings == ()
    assert path.stat().st_mode & 0o777 == 0o600


def test_bind_serves_a_publisher_that_connects(path):
    with Publisher() as unused:
        address = unused.address
    with recording([address], path, bind=True):
        wait_until(path.exists)
        with Publisher(address, connect=True) as engine:
            engine.await_subscriber()
            engine.send(*OLD)
            wait_for_messages(path, len(OLD))
    assert batches(path) == list(enumerate(OLD))


@pytest.mark.parametrize("has_topic", [False, True])
def test_replay_fills_the_start_the_middle_and_the_end(engine, path, has_topic):
    engine.replay_has_topic = has_topic
    engine.lose(*OLD[:2])
    with recording([engine.address], path, replay=[engine.replay], topic="k") as run:
        engine.await_subscriber()
        wait_for_messages(path, 2)  # Although nothing has been sent.
        engine.send_again(1)
        engine.send(OLD[2])
        engine.lose(*OLD[3:5])
        engine.send(OLD[5])
        wait_for_messages(path, 6)
        engine.lose(*OLD[6:])
    assert batches(path) == list(enumerate(OLD))
    tally = run.result().tally
    assert (tally.batches, tally.missing, tally.restarts) == (8, 0, 0)
    assert tally.replayed >= 6
    assert run.result().warnings == ()


def test_what_the_engine_has_forgotten_is_still_missing(engine, path):
    engine.lose(*OLD[:5])
    del engine.kept[0], engine.kept[1]
    with recording([engine.address], path, replay=[engine.replay]) as run:
        wait_for_messages(path, 3)
    assert batches(path) == list(enumerate(OLD))[2:5]
    assert run.result().tally == Tally(batches=3, replayed=3, missing=2)


def test_a_replay_that_breaks_off_is_asked_for_again(engine, path, monkeypatch):
    monkeypatch.setattr(replay, "SILENCE_SECONDS", 0.5)
    engine.replay_limit = 5
    engine.lose(*OLD)
    with recording([engine.address], path, replay=[engine.replay]):
        wait_for_messages(path, len(OLD))
    assert batches(path) == list(enumerate(OLD))


def test_a_dead_replay_socket_does_not_hold_up_the_recording(engine, path, monkeypatch):
    monkeypatch.setattr(replay, "SILENCE_SECONDS", 0.05)
    engine.replay_limit = 0
    with recording([engine.address], path, replay=[engine.replay]) as run:
        engine.await_subscriber()
        for lost, sent in zip(OLD[::2], OLD[1::2], strict=True):
            engine.lose(lost)
            engine.send(sent)
        wait_for_messages(path, 4)
    assert run.result().tally == Tally(batches=4, missing=4)
    assert run.result().warnings == (f"{engine.replay}: the replay socket did not answer",)


@pytest.mark.parametrize("lost", [0, 1, 3, 5, len(NEW)])
def test_a_restart_is_kept_whichever_number_is_heard_first(tmp_path, path, lost):
    address, replayer = f"ipc://{tmp_path}/live", f"ipc://{tmp_path}/replay"
    with ExitStack() as running:
        engine = running.enter_context(Publisher(address, replayer))
        with recording([address], path, replay=[replayer]) as run:
            engine.await_subscriber()
            engine.send(*OLD[:3])
            wait_for_messages(path, 3)
            running.close()
            engine = running.enter_context(Publisher(address, replayer, lost=NEW[:lost]))
            engine.await_subscriber()
            engine.send(*NEW[lost:])
            wait_for_messages(path, 3 + len(NEW))
    assert batches(path) == [*enumerate(OLD[:3]), *enumerate(NEW)]
    assert run.result().tally.restarts == 1


def test_each_rank_is_a_source_with_its_own_numbers(engine, path):
    with Publisher() as other:
        replays = [engine.replay, other.replay]
        with recording([engine.address, other.address], path, replay=replays):
            for rank, payloads in ((engine, OLD), (other, NEW)):
                rank.await_subscriber()
                rank.lose(*payloads[:3])
                rank.send(*payloads[3:])
            wait_for_messages(path, len(OLD + NEW))
    assert (batches(path, 0), batches(path, 1)) == (list(enumerate(OLD)), list(enumerate(NEW)))


def test_a_burst_loses_nothing(engine, path):
    payloads = [b"%d" % n for n in range(5000)]
    with recording([engine.address], path):
        engine.await_subscriber()
        engine.send(*payloads)
        wait_for_messages(path, len(payloads))
    assert batches(path) == list(enumerate(payloads))


def test_frames_of_an_unknown_shape_are_counted(engine, path):
    with recording([engine.address], path) as run:
        engine.await_subscriber()
        engine.send_frames(b"kv")
        engine.send_frames(b"kv", b"short", OLD[0])
        engine.send_frames(b"kv", bytes(8), OLD[0], b"more")
        engine.send(OLD[0])
        wait_for_messages(path, 1)
    assert run.result().tally == Tally(batches=1, unknown=3)
    assert run.result().warnings == ("messages in an unknown format, which were not recorded: 3",)


def test_another_topic_is_neither_heard_nor_replayed(engine, path):
    with recording([engine.address], path, topic="other", replay=[engine.replay]) as run:
        engine.await_subscriber()
        engine.send(*OLD)
    with pytest.raises(NotEnoughEvidence, match=r"(?s)connected to a publisher.*--topic"):
        run.result()
    assert not path.exists()
