"""An export whose events come from a file."""

import msgpack
import pytest

from kvaudit import InputError, NotEnoughEvidence
from kvaudit.evidence.recording import Message, pack_header, pack_message
from kvaudit.integrations.vllm import LeftOut, snapshot, watch
from tests.migration.folders import contents

CLEARED = [{"type": "AllBlocksCleared"}]


@pytest.fixture
def export(llm, out, tmp_path):
    """Takes a snapshot with a recording of numbered batches that is still being written."""

    def run(numbered, sources=1):
        file = tmp_path / "events.kvrec"
        messages = (
            pack_message(Message(number % sources, number, msgpack.packb([0.0, events, 0])))
            for number, events in numbered
        )
        file.write_bytes(pack_header("zmq") + b"".join(messages))
        return snapshot(llm, out, events=file, adapter_paths=llm.paths)

    llm.pool.enable_kv_cache_events = True
    return run


@pytest.mark.parametrize("capture", ["vllm-0.30-store", "vllm-0.31-repoint-bytes"])
def test_a_file_gives_what_watching_gives(engine_of, out, tmp_path, capture):
    llm = engine_of(capture)
    watch(llm)
    llm.serve()

    snapshot(llm, tmp_path / "watched")
    snapshot(llm, out, events=llm.folder / "events.msgpack", adapter_paths=llm.paths)

    assert contents(out) == contents(tmp_path / "watched")


@pytest.mark.parametrize("lost", [0, 1, 20])
def test_a_recording_with_a_gap_is_refused(llm, export, lost):
    llm.serve()

    with pytest.raises(NotEnoughEvidence, match=r"events are missing|lacks events"):
        export(each for each in enumerate(llm.batches) if each[0] != lost)


@pytest.mark.parametrize("restart", [False, True])
def test_a_gap_before_the_pool_was_emptied_does_not_matter(llm, export, restart):
    llm.serve()
    since = enumerate(llm.batches) if restart else enumerate([CLEARED, *llm.batches], 8)

    assert export([(7, llm.batches[7]), *since]).pages == 54


def test_a_recording_that_lacks_the_last_removals_is_refused(llm, export):
    llm.serve()

    with pytest.raises(NotEnoughEvidence, match="recorder is behind"):
        export(enumerate(llm.batches[:-2]))


def test_stores_that_a_recording_lacks_are_counted(llm, export):
    llm.serve(llm.batches[:2])

    with pytest.warns(UserWarning, match="3 of 5 live blocks"):
        assert export(enumerate(llm.batches[:1])).left_out == {LeftOut.NO_EVENT: 2}


def test_events_that_are_not_published_yet_count(llm, export):
    llm.serve()
    llm.pool.happen(*CLEARED, None)

    assert export(enumerate(llm.batches)).pages == 0


def test_several_engines_are_refused(llm, export):
    with pytest.raises(InputError, match="several engines"):
        export(enumerate(llm.batches), sources=2)


@pytest.mark.parametrize(
    ("file", "paths", "message"),
    [
        ("events.msgpack", {}, "path of adapter 'acme'"),
        ("events.msgpack", {"acme": "adapters/acme"}, "has ids 1 and 9"),
        ("requests.jsonl", {}, "not a recording"),
        (None, {"acme": "adapters/acme"}, "goes with events"),
    ],
)
def test_bad_arguments_are_refused(engine_of, out, file, paths, message):
    llm = engine_of("vllm-0.30-repoint")
    watch(llm)
    llm.serve()

    with pytest.raises(InputError, match=message):
        snapshot(llm, out, events=file and llm.folder / file, adapter_paths=paths)
