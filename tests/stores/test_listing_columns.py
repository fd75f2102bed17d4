"""Sizes, dates, owners and headings never become part of a stored name."""

import os
import shutil
import subprocess

import pytest

from kvaudit import InputError
from kvaudit.engines.catalog import layouts
from kvaudit.stores import listing
from tests.captures import CAPTURES
from tests.stores.support import names_in

# Fanned out, flat, and twice flat with the model first, where any column would pass for a name.
STORES = "vllm-0.30-store", "sglang-0.5.19-file", "lmcache-0.5.6-l2", "lmcache-0.5.6-fs-sha256_cbor"
each_store = pytest.mark.parametrize("capture", STORES)


def stored(capture):
    return sorted(name for name in names_in(CAPTURES / capture / "store") if ".json" not in name)


@pytest.fixture
def read(tmp_path):
    def read(lines):
        path = tmp_path / "listing"
        path.write_bytes(lines if isinstance(lines, bytes) else "\n".join(lines).encode())
        found = listing.read_listing(path, layouts())
        assert "no known format" not in str(found.notices)
        return sorted(map(found.entries.name_as_given, range(len(found.entries))))

    return read


def printed(command, folder):
    return subprocess.check_output(
        command, shell=True, cwd=folder, env=os.environ | {"LC_ALL": "C"}
    )


@each_store
@pytest.mark.parametrize("folder", ["kv cache", "7 Blåbær"])
def test_what_the_tools_print(read, tmp_path, capture, folder):
    shutil.copytree(CAPTURES / capture / "store", tmp_path / "top" / folder)
    os.utime(tmp_path / "top" / folder / stored(capture)[0], (0, 0))  # `ls` then prints a year
    expected = [f"{folder}/{name}" for name in stored(capture)]
    for command in (
        "ls -R",
        "ls -R *",
        "ls -aR",
        "ls -R | sed 's/$/ /'",
        "ls -lR --color=always",
        "ls -laRi",
        "ls -lhR --time-style=long-iso",
        "ls -lR --time-style=full-iso",
        "find . -ls",
        "find * -ls",
        r"find . -printf '%s %p\n'",
        "du -a",
        "du -ah *",
    ):
        assert read(printed(command, tmp_path / "top")) == expected, command


@pytest.mark.parametrize("capture", STORES[1:])
@pytest.mark.parametrize("command", ["ls -l", "ls -la", "ls -s", r"find * -printf '%s %p\n'"])
def test_a_flat_folder(read, capture, command):
    assert read(printed(command, CAPTURES / capture / "store")) == stored(capture)


def test_a_link_is_named_without_its_target(read, tmp_path):
    first, second, *_ = stored("lmcache-0.5.6-l2")
    (tmp_path / "store").mkdir()
    (tmp_path / "store" / first).symlink_to(f"/elsewhere/{second}")
    for command in ("ls -l", "find . -ls"):
        assert read(printed(command, tmp_path / "store")) == [first]


@each_store
@pytest.mark.parametrize("size", ["      4096", "   4.0 KiB", " 256 Bytes"])
@pytest.mark.parametrize("prefix", ["", "7 days/"])
def test_aws_s3_ls(read, capture, size, prefix):
    names = [prefix + name for name in stored(capture)]
    lines = [f"2027-01-05 10:00:00 {size} {name}" for name in names]
    assert read([*lines, "", "Total Objects: 34", "   Total Size: 132.4 KiB"]) == names


@each_store
@pytest.mark.parametrize(
    "line",
    [
        "     4096 pool/{}",  # rclone ls, or a folder with a number
        "[2027-01-05 10:00:00 UTC] 4.0KiB STANDARD {}",
        "2027/01/05 10:00:00  4096 pool/{}",
        "01/05/2027 4096 pool/{}",
        "-rw-r--r-- kv/kv 4096 2027-01-05 10:00 pool/{}",
        "-rw-r--r-- 1 kv kv 4096 1800000000 {}",
        "4\t2027-01-05 10:00\t./{}",
        "4096 kv /mnt/{}",
        "d41d8cd98f00b204e9800998ecf8427e  {}",
        "2027-01-05T10:00:00Z {}",
        "host-1: /mnt/kv/{}",
        "4096\xa0kv\xa0{}",
        "bucket,{}",
        "4096;pool/{}",
        '"bucket","{}","4096"',
        "{}\t4096",
        '1) "{}"',
        "pool/{0} pool/{0}",
    ],
)
def test_other_columns_are_refused(read, capture, line):
    with pytest.raises(InputError, match="other columns") as refusal:
        read(map(line.format, stored(capture)))
    assert "tenant" not in str(refusal.value)


@each_store
@pytest.mark.parametrize(
    "folder",
    ["kv cache", "/mnt/run 2 of 3", "/mnt/a,b", "2027 spring", "pool/4096 pages", "s3://b/1 a"],
)
def test_a_folder_with_a_space_is_part_of_the_name(read, capture, folder):
    names = [f"{folder}/{name}" for name in stored(capture)]
    assert read(names) == names


def test_a_number_that_may_be_a_size_needs_a_sign_that_it_is_a_folder(read):
    names = [f"7 days/{name}" for name in stored("sglang-0.5.19-file")]
    with pytest.raises(InputError, match=r"listing:1: .* start it with \./"):
        read(names)
    assert read(f"./{name}" for name in names) == read(["7 days", *names]) == names
    with pytest.raises(InputError, match="listing:2: "):
        read(["4096 store", *(name.replace("7 days", "4096 store") for name in names)])


def test_a_salt_may_hold_what_separates_columns(read):
    names = [name.replace(".data", "@a, 1 b.data") for name in stored("lmcache-0.4.3-l2")]
    assert read(names) == names


def test_columns_and_headings_may_start_anywhere(read, monkeypatch):
    monkeypatch.setattr("kvaudit.files.text.CHUNK_BYTES", 256)
    monkeypatch.setattr(listing, "_PIECE_BYTES", 1)
    names = stored("lmcache-0.5.6-l2")
    plain = [f"{number}-{name}" for number in range(9) for name in names]
    lines = [*plain, *(f"4\t./a/{name}" for name in names), "", "b:", *names]
    assert read(lines) == sorted([*plain, *(f"{f}/{name}" for f in "ab" for name in names)])
    with pytest.raises(InputError, match=f"listing:{len(plain) + 1}: "):
        read([*plain, f"kv kv {names[0]}"])
