"""Who was served whose pages: against what real engines served, and against a naive oracle."""

import json
from collections import defaultdict
from random import Random

import pytest

import kvaudit
from kvaudit.audit import exposures
from kvaudit.core.request import Request
from tests.captures import CAPTURES, read_lines, truth

NEW_YEAR = 1767225600
PROMPT = list(range(32))


@pytest.fixture
def scan(tmp_path):
    def scan(records, target=None, **options):
        log = tmp_path / "log"
        log.write_text("".join(json.dumps(record) + "\n" for record in records))
        options = options or {"from_scheme": "vllm@0.30", "block_size": 16}
        return kvaudit.scan(target, requests=log, **options)

    return scan


def readers(result, *bases):
    found = (each for each in result.exposures if each.basis in bases)
    return {place.line - 1 for each in found for place in each.locations}


def with_counts(capture, block_size=None):
    """The capture's log, with what the engine served each request."""
    records = read_lines(CAPTURES / capture / "requests.jsonl")
    for record, fact in zip(records, truth(capture)["requests"], strict=True):
        served = fact["served_blocks"] * block_size if block_size else fact["cached_tokens"]
        record["cached_tokens"] = served
    return records


@pytest.mark.parametrize(
    ("capture", "scheme"),
    [
        ("vllm-0.12-collision", "vllm@0.12:seed=0"),
        ("vllm-0.22-collision-random-root", "vllm@0.22"),
        ("vllm-0.30-collision", "vllm@0.30:seed=0"),
        ("vllm-0.30-repoint", "vllm@0.30:seed=0"),
        ("vllm-0.30-store", "vllm@0.30"),
        ("vllm-0.30-clean", "vllm@0.30"),
        ("vllm-0.35-tagged", "vllm@0.35"),
    ],
)
def test_observed_exposures_are_the_foreign_blocks_that_vllm_served(scan, capture, scheme):
    result, facts = scan(with_counts(capture), from_scheme=scheme, block_size=16), truth(capture)
    assert readers(result, "observed") == set(facts["cross_namespace_requests"])
    foreign = sum(len(each["foreign_blocks"]) for each in facts["requests"])
    assert sum(each.tokens for each in result.exposures) == 16 * foreign


@pytest.mark.parametrize(
    ("capture", "overwritten"),
    [
        ("sglang-0.5.19-file", set()),
        ("sglang-0.5.23-file", set()),
        ("lmcache-0.5.6-l2", set()),
        ("lmcache-0.5.6-disk", {17}),  # its own namespace wrote these pages too
    ],
)
def test_observed_exposures_are_the_foreign_pages_that_a_store_served(scan, capture, overwritten):
    store = CAPTURES / capture / "store"
    size = kvaudit.scan(store, requests=store.with_name("requests.jsonl")).block_size
    result = scan(with_counts(capture, size), store, block_size=size)
    assert readers(result, "inferred") == overwritten
    assert readers(result, "observed") == set(truth(capture)["cross_namespace_hits"]) - overwritten


def oracle(records, scheme, size):
    """The rule, one block at a time. Namespaces are told apart by their `who`."""
    claimed, wrote, reads = defaultdict(set), defaultdict(set), []
    for line, record in enumerate(records, 1):
        cached, prompt = record["cached_tokens"], len(record["tokens"])
        for depth, key in enumerate(scheme.keys(Request.of(record), size), 1):
            claimed[key].add((record["who"], record["tenant"]))
            if cached is None or depth * size > cached:
                wrote[key].add((record["who"], record["tenant"]))
            if depth * size <= (prompt if cached is None else cached):
                reads.append((line, record, key))
    rows = defaultdict(list)
    for line, record, key in reads:
        writers = wrote[key] or claimed[key]
        owners = {who for who, _ in writers}
        is_observed = record["cached_tokens"] is not None and len(owners) == 1 and wrote[key]
        for owner in owners - {record["who"]}:
            labels = {tenant for who, tenant in writers if who == owner}
            rows[record["who"], owner, bool(is_observed)].append((line, record, labels))
    return sorted(
        (
            "observed" if is_observed else "inferred",
            sorted({record["tenant"] for _, record, _ in hits}),
            sorted(set().union(*(labels for _, _, labels in hits))),
            sorted({line for line, _, _ in hits}),
            size * len(hits),
            min(record["time"] for _, record, _ in hits),
            max(record["time"] for _, record, _ in hits),
        )
        for (_, _, is_observed), hits in rows.items()
    )


SCOPES = [
    {},
    {"salt": "a"},
    {"lora_name": "a", "lora_path": "/1"},
    {"lora_name": "a", "lora_path": "/2"},
    {"salt": "b"},
    {"lora_name": "b", "lora_path": "/3"},
]


@pytest.mark.parametrize("seed", range(40))
def test_random_logs_against_the_oracle(scan, monkeypatch, seed):
    monkeypatch.setattr(exposures, "_BLOCKS_AT_A_TIME", 7)
    random, records = Random(seed), []
    for _ in range(random.randrange(2, 40)):
        who = random.randrange(len(SCOPES))
        tokens = random.choices([1, 2], [5, 1], k=random.randrange(1, 12))
        counts = [None] * (seed % 3) + [0, len(tokens), len(tokens), random.randint(0, len(tokens))]
        record = {
            "tokens": tokens,
            "output_tokens": random.choices([1, 2], k=random.randrange(4)),
            "who": who,
            "tenant": f"{who}-{random.randrange(3)}",
            "cached_tokens": random.choice(counts),
            "time": NEW_YEAR + random.randrange(1000),
        }
        records.append(record | SCOPES[who])
    name = ["vllm@0.30", "sglang@0.5.19"][seed % 2]
    found = scan(records, from_scheme=name, block_size=2).exposures
    assert all(each.requests == len(each.locations) for each in found)
    assert oracle(records, kvaudit.get_scheme(name), 2) == sorted(
        (
            each.basis,
            list(each.reader_tenants),
            list(each.owner_tenants),
            [place.line for place in each.locations],
            each.tokens,
            each.first.timestamp(),
            each.last.timestamp(),
        )
        for each in found
    )


def test_a_salt_that_a_gateway_dropped_shows_who_was_served(scan):
    first = {"tokens": with_counts("vllm-0.35-store")[0]["tokens"], "cached_tokens": 0}
    records = [first | {"salt": "secret-1", "tenant": "Red"}]
    records += [first | {"salt": "secret-2", "tenant": "Blue", "cached_tokens": 16}]
    result = scan(records, CAPTURES / "vllm-0.35-store/store", from_scheme="vllm@0.35")
    assert [(e.reader_tenants, e.owner_tenants, e.basis, e.tokens) for e in result.exposures] == [
        (("Blue",), ("Red",), "observed", 16)
    ]


def test_a_label_that_is_any_requests_salt_is_not_shown(scan):
    records = [
        {"tokens": PROMPT, "salt": "a", "tenant": "hunter2"},
        {"tokens": PROMPT, "lora_name": "a", "lora_path": "/a", "tenant": "Acme"},
        {"tokens": [1], "salt": "hunter2"},
    ]
    result = scan(records)
    assert {e.reader_tenants for e in result.exposures} == {(), ("Acme",)}
    assert "hunter2" not in repr(result)


def test_a_crowd_on_one_key_is_cut_with_a_note(scan, monkeypatch):
    monkeypatch.setattr(exposures, "MOST_EXPOSURES", 200)
    records = [{"tokens": PROMPT, "salt": f"s{n}"} for n in range(20)]
    result = scan(records, from_scheme="sglang@0.5.19", block_size=16)
    assert len(result.exposures) == 200
    assert any("only the first 10 of the namespaces" in note for note in result.notes)


def test_a_shared_event_hash_serves_no_page():
    home = CAPTURES / "sglang-0.5.10-events"
    result = kvaudit.scan(next(home.glob("*.msgpack")), requests=home / "requests.jsonl")
    assert (result.entries["shared"] > 0, result.exposures) == (True, ())
