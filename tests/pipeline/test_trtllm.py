"""TensorRT-LLM's string salts, ZeroMQ streams and Mooncake listings, through whole commands."""

from itertools import chain

import pytest

from kvaudit.core.errors import InputError
from kvaudit.engines.catalog import layouts
from kvaudit.stores.layout import Rank
from kvaudit.stores.listing import read_listing
from tests.audit.announcers import write_trtllm
from tests.audit.caches import audit, index_lines, keys, migrate, request, write_index
from tests.captures import CAPTURES, FIXTURES, read_lines, truth

CAPTURE = CAPTURES / "trtllm-strsalt-events"
U32, STRSALT = "trtllm-v2-scope-u32", "trtllm-v2-scope-strsalt"
SHORT, SHORT_STRSALT = "trtllm-v2-event-64", "trtllm-v2-event-64-strsalt"
STREAMS = {
    "strsalt.v2_sha256.json": STRSALT,
    "strsalt.v2_sha256_64.json": SHORT_STRSALT,
    "strsalt.zmq.msgpack": SHORT_STRSALT,
    "scope-u32.zmq.msgpack": SHORT,
    "no-adapter.zmq.msgpack": SHORT,
}
PLAIN, SALTED = request({}, 1, 2), request({"salt": "red"}, 1, 2)


@pytest.mark.parametrize("release", [None, "trtllm@1.3.0rc27"])
@pytest.mark.parametrize(("file", "scheme"), STREAMS.items())
def test_the_keys_tell_the_kind_of_salt(file, scheme, release):
    options = {"from_scheme": release, "to_scheme": release}
    result = audit(CAPTURE / file, requests=CAPTURE / "requests.jsonl", **options).result
    assert (result.from_scheme, result.to_scheme, result.verdict) == (scheme, scheme, "clean")
    assert result.entries["sound"] == truth(CAPTURE.name)["files"][file]["live_blocks"]


@pytest.mark.parametrize("file", [name for name in STREAMS if "zmq" in name])
def test_a_zeromq_stream_hides_salts_so_it_is_not_clean_alone(file):
    result = audit(CAPTURE / file, min_coverage=0).result
    assert (result.verdict, result.from_scheme) == ("inconclusive", SHORT)
    assert result.actions["invalidate"] == result.entries["total"]


def test_where_the_two_tie_the_integer_salt_is_taken(tmp_path):
    stream = write_trtllm(tmp_path / "events", STRSALT, [PLAIN])
    assert audit(stream, [PLAIN, SALTED]).result.to_scheme == U32
    assert audit(stream, [PLAIN, SALTED], to_scheme=STRSALT).result.from_scheme == U32


@pytest.mark.parametrize("oldest", [None, U32])
def test_one_salted_request_in_a_long_log_shows_the_string_salt(tmp_path, oldest):
    served = [*(request({}, number, 1) for number in range(2, 900)), SALTED]
    stream = write_trtllm(tmp_path / "events", STRSALT, served)
    result = audit(stream, served, from_scheme=oldest).result
    assert (result.from_scheme, result.to_scheme) == (oldest or STRSALT, STRSALT)
    assert result.coverage == 1


def test_a_snapshot_moves_to_string_salts_and_stays_there(tmp_path):
    served = [PLAIN, SALTED, request({"salt": 7}, 1, 2)]
    old = write_index(tmp_path / "old", U32, index_lines(U32, served, foreign=True))
    done = migrate(old, None, STRSALT)
    assert done.result.actions == {"keep": 2, "rekey": 2, "invalidate": 2}
    assert done.of("new_key", keys(U32, SALTED)) == keys(STRSALT, SALTED)
    for oldest in (None, U32):
        result = audit(tmp_path / "migrated", from_scheme=oldest).result
        assert (result.to_scheme, result.verdict) == (STRSALT, "clean")


def mooncake(scheme, block_size=4):
    cases = read_lines(FIXTURES / "vectors/trtllm-mooncake.jsonl")
    return [c for c in cases if (c["scheme"], c["block_size"]) == (scheme, block_size)]


def names(case):
    return [case["first_name"][:-32] + key for key in case["keys"]]


def write_listing(path, cases):
    path.write_text("".join(f"{name}\n" for case in cases for name in names(case)))
    return path


def test_a_mooncake_name_shows_its_model_rank_and_block_size(tmp_path):
    name = mooncake("trtllm-mooncake")[0]["first_name"]
    (tmp_path / "names").write_text(f"{name}\n{name[:-32].replace('r1', 'r0')}{name[-32:].upper()}")
    listing = read_listing(tmp_path / "names", layouts())
    layout, forms = listing.layout, listing.entries.forms
    assert {layout.model(form) for form in forms} == {"kv/acme/tiny-llm"}
    assert [layout.rank(listing.store, form) for form in forms] == [Rank(1, 2), Rank(0, 2)]
    assert (listing.hints.block_size, listing.entries.name(0)) == (4, name)


def test_a_mooncake_migration_renames_only_pages_that_nobody_shared(tmp_path):
    old = mooncake("trtllm-mooncake-0")
    listing, log = write_listing(tmp_path / "names", old), [case["request"] for case in old]
    plan = migrate(listing, log, "trtllm-mooncake", dry_run=True)
    assert plan.result.from_scheme == "trtllm-mooncake-0"
    assert {"namespace-collision", "content-blind"} <= {f.rule for f in plan.result.findings}
    alone = [case for case in old if [c["keys"] for c in old].count(case["keys"]) == 1]
    new = [case | {"keys": keys("trtllm-mooncake", case["request"])} for case in alone]
    renamed = {line["name"]: line["new_name"] for line in plan.entries if line["new_name"]}
    assert len(renamed) == 4
    assert renamed == dict(zip(chain(*map(names, alone)), chain(*map(names, new)), strict=True))
    with pytest.raises(InputError, match="Pass --to trtllm-mooncake"):
        migrate(listing, log, U32, dry_run=True)


def test_a_listing_with_two_block_sizes_says_how_to_audit_each(tmp_path):
    cases = [mooncake("trtllm-mooncake", size)[0] for size in (4, 32)]
    listing, log = write_listing(tmp_path / "names", cases), [case["request"] for case in cases]
    both = audit(listing, log).result
    assert both.verdict == "inconclusive"
    assert any("--only /t4b" in note for note in both.notes)
    assert audit(listing, log, only="/t4b").result.verdict == "clean"
