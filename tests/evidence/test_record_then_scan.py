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
    assert "Messages missing from the numbering: 1," in run.words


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
