"""A log in a format that is not read is refused with that format's name, and the way out."""

import csv
import gzip
import io
import json
import sqlite3
import zipfile

import pytest

from kvaudit.files.unsupported import line_format
from tests.captures import read_lines, store_and_log

STORE, _, LOG = store_and_log("vllm-0.30-store")
RECORDS = read_lines(LOG)


def table(delimiter, *, header=True, cells=lambda r: [r.get("salt"), r["tokens"]]):
    text = io.StringIO()
    rows = [["salt", "tokens"]] * header + list(map(cells, RECORDS))
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue().encode()


def prefixed(prefix):
    return "".join(f"{prefix}{json.dumps(record)}\n" for record in RECORDS).encode()


def workbook():
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        archive.writestr("[Content_Types].xml", "<Types/>")
    return data.getvalue()


LOGS = {
    "csv": (table(","), "CSV", "JSON Lines"),
    "csv with semicolons": (table(";"), "CSV", "JSON Lines"),
    "csv from Excel": (b"sep=;\r\n" + table(";"), "CSV", "JSON Lines"),
    "csv without a header": (table(",", header=False), "CSV", "JSON Lines"),
    "csv of records": (table(",", header=False, cells=lambda r: [1, json.dumps(r)]), "CSV", "JSON"),
    "tsv": (table("\t"), "TSV", "JSON Lines"),
    "tsv without a header": (table("\t", header=False), "TSV", "JSON Lines"),
    "kubectl": (prefixed("2027-01-05T10:00:00.123456789Z "), "a timestamp before", "sed"),
    "a logger": (prefixed("[2027-01-05 10:00:00] {main} INFO "), "a timestamp before", "sed"),
    "compose": (prefixed("gateway-1  | "), "other text before", "sed"),
    "parquet": (b"PAR1\x15\x04" + bytes(40) + b"PAR1", "Parquet", "JSON Lines"),
    "parquet in gzip": (gzip.compress(b"PAR1\x15\x04"), "Parquet", "JSON Lines"),
    "arrow": (b"ARROW1\0\0\xff\xff\xff\xff", "Arrow", "JSON Lines"),
    "arrow stream": (b"\xff\xff\xff\xff\x78\0\0\0\x10\0\0\0\0\0\x0a\0", "Arrow", "JSON Lines"),
    "avro": (b"Obj\x01\x04\x14avro.codec", "Avro", "JSON Lines"),
    "excel": (workbook(), "Excel", "JSON Lines"),
}


@pytest.mark.parametrize("options", [(), ("--skip-bad-lines",)], ids=["strict", "skipping"])
@pytest.mark.parametrize("kind", LOGS)
def test_the_refusal_names_the_format(kvaudit, tmp_path, kind, options):
    data, *words = LOGS[kind]
    (tmp_path / "log").write_bytes(data)
    run = kvaudit("scan", STORE, "--requests", tmp_path / "log", *options)
    said = run.err.replace(str(tmp_path), "")
    assert (run.code, [word in said for word in words]) == (2, [True, True]), said
    assert not any(word in said for word in ("Unpack", "acme", "tenant-"))


def test_a_database_is_no_archive(kvaudit, tmp_path):
    database = sqlite3.connect(tmp_path / "log")
    database.execute("create table requests (tokens)")
    database.close()
    assert (
        "SQLite database, which kvaudit does not read. Export"
        in kvaudit("scan", STORE, "--requests", tmp_path / "log").words
    )


@pytest.mark.parametrize(
    "line",
    [
        b'{"tokens": [1, 2], "salt": "a"',
        b'3, 4, 5], "salt": "a"}',
        b'3], "mm": [{"id": "a", "offset": 0, "length": 1}]}',
        b"[1, 2, 3]",
        b"Started the server",
    ],
)
def test_a_line_that_is_only_broken_is_not_taken_for_another_format(line):
    assert line_format(line) is None
