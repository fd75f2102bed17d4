import pytest

from kvaudit.evidence.recording import pack_end
from tests.captures import CAPTURES, truth
from tests.evidence.recorded_engines import (
    Publisher,
    Server,
    payloads_of,
    recording,
    wait_for_messages,
)

CAPTURE = "vllm-0.30-clean"
PAYLOADS = payloads_of(CAPTURE)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "events.kvrec"


def record_with_a_loss(path, *, replay):
    with Publisher() as engine, recording([engine.address], path, replay=[engine.replay] * replay):
        engine.await_subscriber()
        engine.send(*PAYLOADS[:-2])
        engine.lose(PAYLOADS[-2])
        engine.send(PAYLOADS[-1])
        wait_for_messages(path, len(PAYLOADS) - (not replay))


def test_a_lost_batch_is_reported(kvaudit, path):
    record_with_a_loss(path, replay=False)
    run = kvaudit("scan", path)
    assert run.code == 3
    assert "Messages missing from the sequence numbers: 1," in run.words


def test_a_replayed_batch_is_no_loss(kvaudit, path):
    record_with_a_loss(path, replay=True)
    run = kvaudit("scan", path, "--format", "json")
    assert (run.code, run.json["verdict"]) == (0, "clean")
    assert run.json["entries"]["sound"] == truth(CAPTURE)["live_distinct_hashes"]


def test_a_recording_without_its_end_is_reported(kvaudit, path):
    record_with_a_loss(path, replay=True)
    path.write_bytes(path.read_bytes().removesuffix(pack_end()))
    assert "cut short" in kvaudit("scan", path).words


def test_polled_events_scan_like_the_reply_itself(kvaudit, path):
    folder = CAPTURES / "trtllm-events"
    reply, options = folder / "lora.v2_sha256.json", ("--requests", folder / "requests.jsonl")
    with Server(reply.read_bytes()) as server, recording([server.url], path):
        wait_for_messages(path, 1)
    recorded, direct = (kvaudit("scan", f, *options, "--format", "json") for f in (path, reply))
    assert recorded.code == direct.code == 1
    assert recorded.json["entries"] == direct.json["entries"]


@pytest.mark.parametrize("dropped", [0, 1])
def test_trtllms_publisher_is_recorded_and_a_batch_that_it_drops_is_a_gap(kvaudit, path, dropped):
    folder = CAPTURES / "trtllm-strsalt-events"
    payloads = payloads_of(folder.name, "strsalt.zmq.msgpack")
    with (
        Publisher(lost=payloads[:3]) as engine,
        recording([engine.address], path, replay=[engine.replay]) as run,
    ):
        engine.await_subscriber()
        if dropped:
            engine.drop()
        engine.send(*payloads[3:])
        wait_for_messages(path, len(payloads))
    assert run.result().tally.missing == dropped
    scan = kvaudit("scan", path, "--requests", folder / "requests.jsonl", "--format", "json")
    assert (scan.code, scan.json["from"]) == (3 * dropped, "trtllm-v2-event-64-strsalt")
    assert scan.json["entries"]["sound"] == scan.json["entries"]["total"] == 22
