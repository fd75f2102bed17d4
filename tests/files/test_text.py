"""The readers of text and of records, at the edges of their chunks."""

import gzip
import io
import json
import tarfile
import zipfile

import pytest

from kvaudit.core.errors import InputError
from kvaudit.evidence.salts import read_salts
from kvaudit.files import compression
from kvaudit.files import objects as nesting
from kvaudit.files import source as chunks
from kvaudit.files import text as decoding
from kvaudit.files.records import record_pieces, strings
from kvaudit.files.text import TextInput
from tests.files.forms import ARRANGED, SAVED, jsonl

RECORDS = [{"n": [n, n], "text": '}{ "\\" ] 租户 😀\n'} for n in range(150)]


@pytest.fixture
def source(tmp_path, monkeypatch):
    for module in (chunks, compression, decoding, nesting):
        monkeypatch.setattr(module, "CHUNK_BYTES", 7)

    def make(data):
        (tmp_path / "file").write_bytes(data if isinstance(data, bytes) else data.encode())
        return TextInput(tmp_path / "file")

    return make


def lines(source):
    return [line for piece in record_pieces(source, 100) for line in piece.lines()]


@pytest.mark.parametrize("save", SAVED)
def test_every_encoding_gives_the_same_lines(source, save):
    numbers, texts = zip(*lines(source(SAVED[save](jsonl(RECORDS)))), strict=True)
    assert list(map(json.loads, texts)) == RECORDS
    assert list(numbers) == list(range(3, 303, 2) if save == "blank-lines" else range(1, 151))


@pytest.mark.parametrize(
    ("arrange", "numbers"),
    [("array", [1, 2]), ("indented-array", [2, 9]), ("jq", [1, 8]), ("joined-with-boms", [1, 2])],
)
def test_every_arrangement_gives_the_same_records(source, arrange, numbers):
    read = lines(source(ARRANGED[arrange](RECORDS)))
    assert [json.loads(text) for _, text in read] == RECORDS
    assert [number for number, _ in read[:2]] == numbers


def test_an_array_is_streamed(tmp_path):
    (tmp_path / "file").write_bytes(gzip.compress(json.dumps(RECORDS * 200).encode())[:-9])
    pieces = record_pieces(TextInput(tmp_path / "file"), 1000)
    assert len(next(pieces).data) < 1100
    with pytest.raises(InputError, match="gzip data is cut short"):
        list(pieces)


def test_an_array_that_is_cut_anywhere_is_an_error(source):
    text = json.dumps(RECORDS[:2], indent=1)
    for cut in range(1, len(text)):
        with pytest.raises(InputError, match=r"file:\d+: .*cut short"):
            lines(source(text[:cut]))


def test_what_is_no_object_in_an_array_is_not_dropped(source):
    assert lines(source('[{"a": 1},\nnull,\n{"a": 2}]'))[1] == (2, b"null\n")


@pytest.mark.parametrize("first", ["[INFO] started", '{"n": [1,', '{"n": {'])
def test_a_bad_first_line_does_not_swallow_the_rest(source, first):
    assert len(lines(source(f"{first}\n{jsonl(RECORDS)}"))) == 151


def test_an_array_of_names(source):
    names = ['a"b', "c\\", "é]"] * 9
    text = json.dumps([None, *names], indent=1)
    assert [name for some in strings(source(text).text(), "file") for name in some] == names
    for broken in (text[:-1], text[:-5], text.replace("null", "7")):
        with pytest.raises(InputError, match=r"file:\d+: expected a name"):
            list(strings(source(broken).text(), "file"))


def test_broken_utf_16_is_placed(source, tmp_path):
    for damage in (b"\x00\xdca\x00", b"\x80\xdc", b"a"):
        source("one\ntwo\n".encode("utf-16") + damage)
        with pytest.raises(InputError, match="file:3: not valid UTF"):
            read_salts(tmp_path / "file", [])


@pytest.mark.parametrize("data", [b"caf\xe9/a\n\xff\n\xe7\xa7", b".\0./a\0", b"c\0c/a\0"])
def test_file_names_keep_their_bytes(source, data):
    assert source(data).whole() == data


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_lines_before_a_cut_are_read(tmp_path, encoding):
    (tmp_path / "file").write_bytes(gzip.compress(jsonl(RECORDS).encode(encoding))[:-8])
    pieces = TextInput(tmp_path / "file").pieces()
    assert len(list(next(pieces).lines())) == len(RECORDS)
    with pytest.raises(InputError, match="gzip data is cut short"):
        next(pieces)


def test_binary_is_only_inflated(source):
    data = "\r\n".encode("utf-16") * 50
    assert b"".join(source(gzip.compress(data)).chunks()) == data


def test_archives_are_named(source):
    zipped, tarred = io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as archive:
        archive.writestr("log", "{}")
    with tarfile.open(fileobj=tarred, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("log"))
    twice = gzip.compress(gzip.compress(b"{}"))
    for data, kind in [(zipped.getvalue(), "zip"), (tarred.getvalue(), "tar"), (twice, "gzip")]:
        with pytest.raises(InputError, match=f"file: is (a )?{kind} .* Unpack it first"):
            source(data).whole()
