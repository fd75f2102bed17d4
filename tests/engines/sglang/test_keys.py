"""Which namespaces SGLang's schemes keep apart, and how they come by an adapter's id."""

import pickle

import pytest

from kvaudit import check
from kvaudit.core.errors import InputError
from kvaudit.core.request import Request
from kvaudit.core.scheme import MissingField
from kvaudit.engines.catalog import get_scheme

# What the engine gave the adapter "sql" at /adapters/sql.
SQL_ID = "3006da5b9e145d7fa441bb6ff555b0b0"
HASH_THE_ID = ["sglang-0.5.20", "sglang-0.5.23-events", "sglang-0.5.22-events-dynamo"]


def keys(spec, **record):
    return get_scheme(spec).keys(Request.of({"tokens": [1, 2, 3, 4]} | record), 2)


PAIRS = {
    "salt": ({"salt": "a"}, {}),
    "adapter": ({"lora_id": SQL_ID}, {}),
    "extra": ({"extra_key": "k"}, {}),
    "boundary": ({"salt": "ab", "extra_key": "c"}, {"salt": "a", "extra_key": "bc"}),
    "id-as-salt": ({"lora_id": SQL_ID}, {"salt": SQL_ID}),
    "id-as-extra": ({"lora_id": SQL_ID}, {"extra_key": SQL_ID}),
}


@pytest.mark.parametrize(
    ("spec", "shared"),
    [
        ("sglang-0.4.10", " ".join(PAIRS)),
        ("sglang-0.5.20", "id-as-extra"),
        ("sglang-1.0.1", "id-as-extra"),
        ("sglang-0.5.6-events", " ".join(PAIRS)),
        ("sglang-0.5.18-events", "adapter extra id-as-extra"),
        ("sglang-0.5.23-events", "extra"),
        ("sglang-0.5.22-events-dynamo", "id-as-extra"),
    ],
)
def test_the_pairs_that_share_keys_in_the_engine(spec, shared):
    found = [name for name, (a, b) in PAIRS.items() if keys(spec, **a) == keys(spec, **b)]
    assert found == shared.split()


@pytest.mark.parametrize("spec", HASH_THE_ID)
def test_the_id_derives_from_name_and_path_unless_it_is_logged(spec):
    adapter = {"lora_name": "sql", "lora_path": "/adapters/sql"}
    assert keys(spec, **adapter) == keys(spec, lora_id=SQL_ID)
    assert keys(spec, **adapter, lora_id="0" * 32) == keys(spec, lora_id="0" * 32)


@pytest.mark.parametrize("spec", HASH_THE_ID)
@pytest.mark.parametrize(("has", "lacks"), [("lora_name", "lora_path"), ("lora_path", "lora_name")])
def test_an_id_that_cannot_be_known_is_missing(spec, has, lacks):
    with pytest.raises(MissingField, match=f"no lora_id.* no {lacks}") as raised:
        keys(spec, **{has: "sql"})
    assert pickle.loads(pickle.dumps(raised.value)).field == lacks


@pytest.mark.parametrize("spec", ["sglang-0.4.10", "sglang-0.4.10-events", "sglang-0.5.18-events"])
def test_no_id_is_needed_where_none_is_hashed(spec):
    assert keys(spec, lora_name="sql") == keys(spec)


def test_empty_fields_are_absent():
    assert keys("sglang-0.5.20", salt="", extra_key="", lora_id="") == keys("sglang-0.4.10")


def test_a_page_of_bigrams_waits_for_the_token_after_it():
    spec = "sglang-0.5.20:algo=sha256-bigram"
    assert (get_scheme(spec).reach, get_scheme("sglang-0.5.20").reach) == (1, 0)
    assert [len(keys(spec, tokens=[1] * n)) for n in range(6)] == [0, 0, 0, 1, 1, 2]
    assert keys(spec, tokens=[1, 2, 3]) != keys(spec, tokens=[1, 2, 4])


def test_the_oldest_events_are_unchained():
    first, second = keys("sglang-0.4.10-events", tokens=[1, 2, 1, 2])
    assert first == second
    assert not get_scheme("sglang-0.4.10-events").chained


def test_one_token_from_a_million_up_leaves_the_whole_prompt_without_keys():
    below, above = ([1, 2, 3, 4, last] for last in (999_999, 1_000_000))
    assert keys("sglang-1.0.1", tokens=below) == keys("sglang-0.5.20", tokens=above) != []
    assert keys("sglang-1.0.1", tokens=above) == []
    assert len(keys("sglang-1.0.1", output_tokens=[1_000_000, 5])) == 3


def test_check_lists_such_prompts_as_untested_and_is_not_in_doubt():
    new, old = check("sglang@1.0.1"), check("sglang@0.5.23")
    assert [found.fields for found in new.findings] == [found.fields for found in old.findings]
    assert not new.doubts
    for words in ("1,000,000", "bidirectional"):
        assert words in " ".join(new.untested)
        assert words not in " ".join(old.untested)


@pytest.mark.parametrize("spelling", ["auto", "bf16", "fp8_e4m3", "float8_e4m3", "torch.bfloat16"])
def test_a_dtype_that_no_file_name_has_is_refused(spelling):
    with pytest.raises(InputError, match="torch's name"):
        get_scheme(f"sglang@1.0.1:dtype={spelling}")
