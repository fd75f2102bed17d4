"""What real engines wrote, under `fixtures/captures`."""

import json
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures"
CAPTURES = FIXTURES / "captures"
MIGRATIONS = {
    case["capture"]: case for case in json.loads((CAPTURES / "migrations.json").read_text())
}


def store_and_log(capture):
    """The arguments that audit a capture's store."""
    return CAPTURES / capture / "store", "--requests", CAPTURES / capture / "requests.jsonl"


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def truth(capture):
    return json.loads((CAPTURES / capture / "truth.json").read_text())
