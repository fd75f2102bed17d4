"""A record's tenant, request id, cached count and time."""

import json

import pytest

from kvaudit.core.request import Serving
from kvaudit.evidence.requests import RequestLog, Tally

NEW_YEAR = 1767225600


@pytest.fixture
def read(tmp_path):
    def read(record, **fields):
        path, tally = tmp_path / "log", Tally()
        path.write_text(json.dumps({"tokens": [1, 2], "salt": None} | record))
        (request,) = RequestLog([path], fields=fields).requests(tally)
        return request.serving, list(tally.notes()), list(tally.doubts())

    return read


def test_the_fields_are_read_under_their_names_or_at_a_path(read):
    record = {"tenant": "Red", "request_id": 7, "cached_tokens": 0, "time": NEW_YEAR + 0.5}
    expected = Serving("Red", "7", 0, NEW_YEAR + 0.5), [], []
    assert read(record) == expected
    assert read({"meta": record}, **{name: f"meta.{name}" for name in record}) == expected
    assert read({"at": NEW_YEAR}, timestamp="at")[0].time == NEW_YEAR
    assert read(record, tenant="-")[0].tenant is None


@pytest.mark.parametrize(
    "time",
    [str(NEW_YEAR), "2026-01-01T00:00:00Z", "2026-01-01T01:00:00+01:00", "2026-01-01 00:00:00"],
)
def test_a_time_is_unix_seconds_or_iso_8601_and_utc_by_default(read, time):
    assert read({"timestamp": time}) == (Serving(time=NEW_YEAR), [], [])


@pytest.mark.parametrize(
    "record",
    [
        {"tenant": {"id": 1}},
        {"request_id": [1]},
        {"cached_tokens": -1},
        {"cached_tokens": True},
        {"cached_tokens": 2**70},
        {"time": "noon"},
        {"time": NEW_YEAR * 1000},
        {"time": "0001-01-01T00:00:00+01:00"},
    ],
)
def test_an_odd_value_is_noted_and_ignored(read, record):
    serving, (note,), doubts = read(record)
    assert (serving, doubts) == (Serving(), [])
    assert f"log:1: {next(iter(record))} is not" in note


@pytest.mark.parametrize("scope", [{"salt": 42}, {"extra_key": "42"}, {"tags": {"user": "42"}}])
def test_a_label_that_is_a_secret_is_dropped(read, scope):
    assert read({"tenant": "42", "cached_tokens": 42} | scope)[0] == Serving(cached_tokens=42)


def test_a_salt_that_is_only_mapped_to_the_tenant_is_still_a_doubt(read):
    _, _, (doubt,) = read({"headers": {"x-cache-salt": "s"}}, tenant="headers.x-cache-salt")
    assert "looks like salt" in doubt
