"""What a scan says of a store without evidence."""

import os

import pytest

import kvaudit as api
from tests.captures import CAPTURES, FIXTURES, store_and_log
from tests.stores.support import copy_of, cut, names_in, write_store

NEW_YEAR = 1767225600


def test_sizes_and_times_are_those_of_entries_alone(kvaudit, tmp_path):
    store, _ = copy_of("vllm-0.30-store", tmp_path)
    for number, page in enumerate(store.rglob("*.bin")):
        os.utime(page, (0, NEW_YEAR + 60 * number))
    (store / "notes.txt").write_text("not an entry")
    run = kvaudit("scan", store, "--format", "json")
    found = run.json["inventory"]
    assert (run.code, found["models"], found["bytes"]) == (3, ["demo/tiny-llama"], 33 * 4096)
    assert (found["oldest"], found["newest"]) == ("2026-01-01T00:00:00Z", "2026-01-01T00:32:00Z")
    for style in ("text", "html"):
        said = kvaudit("scan", store, "--format", style).words
        for part in ("demo/tiny-llama", "135.2 kB", "2026-01-01 00:00 to 00:32", "KVAUDIT_TAP"):
            assert part in said


@pytest.mark.parametrize(
    ("capture", "engine", "advice"),
    [
        ("vllm-0.35-example-connector", "vllm", "KVAUDIT_TAP=DIR vllm serve"),
        ("sglang-0.5.19-file", "sglang", "--log-requests"),
        ("lmcache-0.5.6-fs-sha256_cbor", "lmcache", "KVAUDIT_TAP_TOKENS"),
        ("lmcache-0.5.6-l2", "lmcache-mp", "KVAUDIT_TAP_TOKENS"),
    ],
)
def test_each_engine_has_its_next_step(capture, engine, advice):
    found = api.scan(CAPTURES / capture / "store").inventory
    assert (found.engine, advice in found.next) == (engine, True)


def test_tags_are_counted_in_any_order_and_never_shown(kvaudit, tmp_path):
    tags = "", "@user%alice@region%eu", "@region%eu@user%alice", "@user%bob"
    store, _ = write_store(tmp_path, {f"o-SEP-m@1@0@ab@half{t}.data": b"kv" for t in tags}, [])
    found = api.scan(store).inventory
    assert (found.namespaces, found.models) == (2, ("o/m",))
    for style in ("text", "json", "html", "sarif", "junit"):
        assert "alice" not in kvaudit("scan", store, "--format", style).words


def test_a_listing_has_no_sizes_or_times(kvaudit, tmp_path):
    listing = tmp_path / "listing"
    listing.write_text("\n".join(names_in(CAPTURES / "vllm-0.30-store/store")))
    found = api.scan(listing).inventory
    assert (found.entries, found.bytes, found.oldest, found.newest) == (33, None, None, None)
    assert "None" not in kvaudit("scan", listing).out


def test_damage_is_still_reported(kvaudit, tmp_path):
    store, _ = copy_of("vllm-0.30-store", tmp_path)
    cut(next(store.rglob("*.bin")), 10)
    assert "1 of 33 entries must not be served" in kvaudit("scan", store).words


def test_there_is_no_inventory_with_evidence_or_without_entries(tmp_path):
    store, _, log = store_and_log("vllm-0.30-store")
    snapshot = next((FIXTURES / "snapshots").rglob("manifest.json")).parent
    results = api.scan(store, requests=log), api.scan(snapshot), api.scan(tmp_path)
    assert [result.inventory for result in results] == [None] * 3
