"""GDS folders, with the hashes of files that LMCache's fs connector really wrote."""

import json
import struct
from urllib.parse import quote

import pytest

from kvaudit.engines.lmcache.gds_store import GdsLayout
from tests.captures import CAPTURES, MIGRATIONS, read_lines
from tests.stores.support import cut, having, names_in, plan, write_store

pytestmark = pytest.mark.usefixtures("no_syncs")

CAPTURE = CAPTURES / "lmcache-0.5.6-fs-sha256_cbor"
HEADER = struct.pack("<Q", 4088) + json.dumps(
    {"kvcache": {"data_offsets": [0, 64]}}
).encode().ljust(4088)
PAGE = HEADER + b"kv" * 32


def gds_name(key, ending=".kvcache.safetensors"):
    digits = key.split("@")[3]
    digits = str(bytes.fromhex(digits) if len(digits) == 64 else int(digits, 16))
    return f"{digits[:2]}/{digits[2:4]}/{quote(key, safe='')}{ending}"


def from_connector(name, *ending):
    return gds_name(name.removesuffix(".data").replace("-SEP-", "/"), *ending)


def with_metadata(names):
    return {n + end: data for n in names for end, data in (("", PAGE), (".metadata", HEADER))}


def gds_store(tmp_path, *ending):
    names = [from_connector(name, *ending) for name in names_in(CAPTURE / "store")]
    return write_store(tmp_path, with_metadata(names), read_lines(CAPTURE / "requests.jsonl"))


@pytest.mark.parametrize("ending", [".kvcache.safetensors", ".weka1"])
def test_entries_have_the_statuses_of_the_connectors_files(kvaudit, tmp_path, ending):
    store, log = gds_store(tmp_path, ending)
    _, expected = plan(kvaudit, tmp_path, CAPTURE / "store", *log)
    run, lines = plan(kvaudit, tmp_path, store, *log)
    assert {name: line["status"] for name, line in lines.items()} == {
        from_connector(name, ending): line["status"] for name, line in expected.items()
    }
    assert having("shared", lines)
    assert run.json["doubts"] == []


def test_metadata_and_temporary_files_go_with_their_chunk(kvaudit, tmp_path):
    store, log = gds_store(tmp_path)
    request = next(each for each in read_lines(log[1]) if each.get("lora_name"))
    selector = "--adapter", request["lora_name"]
    kvaudit("invalidate", store, *log, *selector, "--dry-run", "--entries", tmp_path / "plan")
    shared = min(each["name"] for each in read_lines(tmp_path / "plan") if not each["new_name"])
    alone = shared.replace("%400%40", "%407%40", 1) + ".metadata"
    for name in (f"{shared}.tmp0123abcd", f"{shared}.metadata.tmp0123abcd", alone):
        (store / name).write_bytes(HEADER)
    before = names_in(store)
    assert kvaudit("invalidate", store, *log, *selector, "--in-place").code == 0
    left = {name for name in names_in(store) if not name.startswith(".kvaudit")}
    chunks = {name for name in left if name.endswith(".safetensors")}
    assert chunks
    assert shared not in chunks
    assert left == with_metadata(chunks).keys()
    assert kvaudit("rollback", store).code == 0
    assert names_in(store) == before


@pytest.mark.parametrize(("ending", "length"), [("", 4100), ("", 100), (".metadata", 20)])
def test_a_chunk_is_damaged_if_either_file_is_cut(kvaudit, tmp_path, ending, length):
    store, log = gds_store(tmp_path)
    name = min(names_in(store))
    cut(store / (name + ending), length)
    assert having("damaged", plan(kvaudit, tmp_path, store, *log)[1]) == {name}


def test_a_new_key_gets_new_folders(kvaudit, tmp_path):
    """Both releases' hashes come from captures. The older one's are digests, and not integers."""
    case = MIGRATIONS["lmcache-0.3.15-fs-sha256_cbor"]
    capture = CAPTURES / case["capture"]
    files = with_metadata(map(from_connector, names_in(capture / "store")))
    store, log = write_store(tmp_path, files, read_lines(capture / "requests.jsonl"))
    out = tmp_path / "new"
    run = kvaudit("migrate", store, *log, "--to", case["to"], "--trust-log", "--out", out)
    assert run.code == 0, run.err
    assert names_in(out) == with_metadata(map(from_connector, case["result"])).keys()


def test_a_negative_hash_has_its_sign_in_the_first_folder():
    form, key = GdsLayout().parse("-1/23/m%401%400%40-3039%40half.weka1")
    assert (form.model, int.from_bytes(key, "big", signed=True)) == ("m", -12345)
    assert GdsLayout().parse("12/34/m%401%400%40-3039%40half.weka1") is None


def test_a_listing_says_that_the_plan_covers_metadata_too(kvaudit, tmp_path):
    store, log = gds_store(tmp_path)
    (tmp_path / "listing").write_text("".join(f"/gds/{name}\n" for name in names_in(store)))
    run, lines = plan(kvaudit, tmp_path, tmp_path / "listing", *log)
    assert 2 * len(lines) == len(names_in(store))
    assert "do the same to its .metadata file" in run.words
