"""The event readers against what real engines published, and the truth captured with it."""

import json
from collections import Counter

import pytest

from kvaudit.core.columns import NONE
from kvaudit.core.request import Request
from kvaudit.engines.catalog import get_scheme
from kvaudit.schemes.spec import Release
from tests.captures import CAPTURES, read_lines, truth
from tests.evidence.events.batches import is_event_file, read_events

VLLM, SGLANG = (
    sorted(path.parent.name for path in CAPTURES.glob(f"{engine}-*/events.msgpack"))
    for engine in ("vllm", "sglang")
)
TRTLLM = {
    "lora.v2_sha256": "trtllm-v2-lora",
    "taskid.v2_sha256": "trtllm-v2-taskid",
    "tagged.v2_sha256": "trtllm-v2-tagged",
    "scope.v2_sha256": "trtllm-v2-scope",
    "scope-u32.v2_sha256": "trtllm-v2-scope-u32",
    "scope-u32.v2_sha256_64": "trtllm-v2-event-64",
    "scope-u32.v1_block_key": "trtllm-v2-event-v1",
    "scope-u32.v1_block_key.collapsed": "trtllm-v1-collapsed",
}


def read(capture, **options):
    return read_events(CAPTURES / capture / "events.msgpack", **options)


def hexes(keys):
    return [key.tobytes().hex() for key in keys]


def path_to(records, row):
    path = [row]
    while records.parent[path[0]] != NONE:
        path.insert(0, int(records.parent[path[0]]))
    return path


@pytest.mark.parametrize("capture", VLLM + SGLANG)
def test_a_capture_is_whole_and_dated_to_its_release(capture):
    engine, release = capture.split("-")[0], Release.parse(truth(capture)["release"].split()[-1])
    stream = read(capture, engine="sglang" if engine == "vllm" else "vllm")
    assert list(stream.senders) == [engine]
    first, before = stream.senders[engine]
    assert first is None or release.reaches(first)
    assert before is None or not release.reaches(before)
    assert (stream.gaps, stream.block_size, stream.key_kind) == ((), 16, "event")
    assert stream.records.whole.all()


@pytest.mark.parametrize("capture", VLLM)
def test_vllm_live_set_is_the_engines_pool(capture):
    stream, live = read(capture), truth(capture)["live_hashes"]
    digits = 2 * stream.live.shape[1]
    assert sorted(hexes(stream.live)) == sorted({key[-digits:] for key in live})
    assert stream.short_keys == (digits < len(live[0]))
    assert (stream.restated == NONE).all()


@pytest.mark.parametrize("capture", VLLM)
def test_every_vllm_record_is_a_block_of_a_request_that_agrees_with_it(capture):
    records, digits = read(capture).records, 2 * read(capture).live.shape[1]
    requests = map(Request.of, read_lines(CAPTURES / capture / "requests.jsonl"))
    askers = {}
    for request, known in zip(requests, truth(capture)["requests"], strict=True):
        for depth, key in enumerate(known["block_hashes"], 1):
            askers.setdefault(key[-digits:], []).append(request.head(16 * depth))
    for row, key in enumerate(hexes(records.keys)):
        shown = records.request(path_to(records, row))
        assert any(
            shown.scope.agrees_with(request.scope)
            for request in askers[key]
            if request.tokens.tolist() == shown.tokens.tolist()
        )


def test_vllm_events_alone_reproduce_tagged_keys_given_adapter_paths():
    lines = read_lines(CAPTURES / "vllm-0.35-tagged/requests.jsonl")
    paths = {line["lora_name"]: line["lora_path"] for line in lines if line["lora_name"]}
    records = read("vllm-0.35-tagged", adapter_paths=paths).records
    seed = truth("vllm-0.35-tagged")["seed"]
    scheme = get_scheme("vllm@0.35.0" + (f":seed={seed}" if seed else ""))
    assert not any(scope.unknown for scope in records.scopes)
    for path in records.paths(records.whole):
        keys = scheme.keys(records.request(path), 16)
        assert [key[-8:].hex() for key in keys] == hexes(records.keys[path])


@pytest.mark.parametrize("capture", SGLANG)
def test_sglang_nodes_with_one_hash_are_told_apart(capture):
    stream, known = read(capture), truth(capture)
    stored = [key for request in known["requests"] for key in request["stored"]]
    assert hexes(stream.records.keys) == stored
    assert set(hexes(stream.live)) == set(Counter(stored) - Counter(known["removed_at_end"]))
    again = stream.restated != NONE
    assert set(hexes(stream.records.keys[again])) == set(known["hashes_stored_by_several_requests"])
    assert hexes(stream.records.keys[stream.restated[again]]) == hexes(stream.records.keys[again])


@pytest.mark.parametrize("capture", SGLANG)
def test_sglang_scopes_agree_with_the_request_that_stored_them(capture):
    records = read(capture).records
    requests = read_lines(CAPTURES / capture / "requests.jsonl")
    writers = [requests[r["request"]] for r in truth(capture)["requests"] for _ in r["stored"]]
    for number, writer in zip(records.scope, writers, strict=True):
        assert records.scopes[number].agrees_with(Request.of(writer).scope)


@pytest.mark.parametrize(
    ("capture", "hidden"),
    [
        ("sglang-0.5.17-events", {"salt", "lora_name", "lora_path"}),
        ("sglang-0.5.18-events", {"lora_name", "lora_path"}),
        ("sglang-0.5.23-events", set()),
    ],
)
def test_sglang_shows_more_with_each_release(capture, hidden):
    unnamed = [s for s in read(capture).records.scopes if s.get("lora_name") is None]
    assert {scope.unknown for scope in unnamed} == {frozenset({"extra_key", "lora_id"} | hidden)}


@pytest.mark.parametrize(("name", "scheme"), TRTLLM.items())
def test_trtllm_chains_reproduce_their_keys_under_a_logged_scope(name, scheme):
    file = CAPTURES / "trtllm-events" / f"{name}.json"
    stream, scheme = read_events(file), get_scheme(scheme)
    records = stream.records
    scopes = {Request.of(line).scope for line in read_lines(file.with_name("requests.jsonl"))}
    assert records.digests
    assert records.whole.all()
    for path in records.paths(records.whole):
        chain = records.request(path)
        requests = (Request(chain.tokens, s, digests=chain.digests) for s in scopes)
        keys = [[key.hex() for key in scheme.keys(request, 16)] for request in requests]
        assert hexes(records.keys[path]) in keys
        assert all(map(chain.scope.agrees_with, scopes))

    events = [event["data"] for event in json.loads(file.read_text())]
    live = Counter(block["block_hash"] for data in events for block in data.get("blocks", ()))
    live -= Counter(key for data in events for key in data.get("block_hashes", ()))
    assert set(hexes(stream.live)) == {k if isinstance(k, str) else f"{k:016x}" for k in live}
    assert (stream.restated != NONE).any() == name.endswith("collapsed")
    assert stream.key_kind == ("storage" if name.endswith("v2_sha256") else "event")
    assert (stream.gaps, stream.block_size, stream.short_keys) == ((), 16, False)
    assert list(stream.senders) == ["trtllm"]


def test_only_event_files_are_taken_for_event_files():
    paths = [*CAPTURES.glob("*/*"), *CAPTURES.glob("*/store/*")]
    events = {*CAPTURES.glob("*/events.msgpack"), *CAPTURES.glob("trtllm-*/*.*.*")}
    assert set(filter(is_event_file, paths)) == events
