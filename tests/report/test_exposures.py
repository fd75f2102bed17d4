"""Exposures in each report, and the HTML report's date."""

import json
from datetime import datetime, timezone

from kvaudit.report import json as json_report
from kvaudit.report import text
from kvaudit.report.common import Run
from tests.report.pages import page_of, parsed, text_of
from tests.report.results import exposed, scanned

RESULT = scanned(
    exposures=(
        exposed("observed", (30, 40)),
        exposed("inferred", reader_tenants=(), requests=1),
        exposed("inferred", (0, 2000)),
        exposed("inferred", (1000, 1000)),
    )
)


def test_the_text_says_which_hits_are_proven():
    said = " ".join(text.dumps(RESULT, Run()).split())
    for part in (
        "the worst 3 of 4",
        "observed Red [salt #1] was served 32 tokens of Acme [adapter a] in 2 requests, "
        "2026-01-01 00:30 to 00:40 UTC",
        "inferred salt #1 may have been served 32 tokens of Acme [adapter a] inferred",
        "2026-01-01 00:00 to 2026-01-02 09:20 UTC",
    ):
        assert part in said


def test_the_headline_tells_of_a_hit_on_pages_that_are_gone():
    assert "some requests were served another namespace's pages" in text.dumps(RESULT, Run())


def test_json_has_every_exposure():
    rows = json.loads(json_report.dumps(RESULT, Run()))["exposures"]
    assert (len(rows), rows[1]["first"], rows[1]["last"]) == (4, None, None)
    assert rows[0] == {
        "reader": "salt #1",
        "owner": "adapter a",
        "reader_tenants": ["Red"],
        "owner_tenants": ["Acme"],
        "basis": "observed",
        "requests": 2,
        "tokens": 32,
        "first": "2026-01-01T00:30:00Z",
        "last": "2026-01-01T00:40:00Z",
        "locations": ["log:4"],
    }


def test_the_timeline_draws_each_known_period_in_order():
    bars = parsed(page_of(RESULT)).iterfind(".//*[@class='period']")
    spans = [(float(bar.get("x1")[:-1]), float(bar.get("x2")[:-1])) for bar in bars]
    assert spans == [(0, 100), (1.5, 2), (50, 50)]


def test_the_page_is_dated():
    before, page = datetime.now(timezone.utc).date(), parsed(page_of(RESULT))
    assert str(before) <= text_of(page.find(".//time")) <= str(datetime.now(timezone.utc).date())
