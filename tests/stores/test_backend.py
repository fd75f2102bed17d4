"""A layout sees a store only through its backend."""

import shutil
from pathlib import Path

import pytest

from kvaudit.engines.catalog import layouts
from kvaudit.files.walk import File
from kvaudit.stores import store as stores
from kvaudit.stores.backend import FolderBackend
from kvaudit.stores.target import Depth
from tests.captures import CAPTURES
from tests.stores.support import cut, names_in


class InMemory:
    label = "memory"

    def __init__(self, values):
        self._values = values

    def objects(self):
        return (File(name, len(data), 0, False) for name, data in self._values.items())

    def read(self, name, start=0, length=None):
        return self._values[name][start:][:length]

    def read_config(self, name):
        return self._values.get(name)


def read(backend, depth=Depth.BYTES):
    target = stores.read_store(Path("nowhere"), backend, layouts(), None).with_pages_read(depth)
    damaged = {target.entries.name(row) for row in target.entries.damaged.nonzero()[0]}
    return len(target.entries), damaged, target.hints.block_size, sorted(target.notices)


@pytest.mark.parametrize(
    "capture",
    [
        "vllm-0.30-store",
        "vllm-0.35-example-connector",
        "sglang-0.5.19-file",
        "lmcache-0.5.6-fs-sha256_cbor",
        "vllm-0.30-lmcache-0.5.6-l2",
    ],
)
def test_a_store_without_files_is_read_like_its_folder(tmp_path, capture):
    folder = shutil.copytree(CAPTURES / capture / "store", tmp_path / "store")
    broken = min(name for name in names_in(folder) if not name.endswith(".json"))
    cut(folder / broken, 40)
    values = {name: (folder / name).read_bytes() for name in names_in(folder)}
    expected = read(FolderBackend(folder))
    shutil.rmtree(folder)
    assert read(InMemory(values)) == expected
    assert broken in expected[1]


@pytest.mark.parametrize("depth", [Depth.DIGESTS, Depth.BYTES])
def test_a_header_that_spans_several_reads_is_not_taken_for_data(monkeypatch, depth):
    monkeypatch.setattr(stores, "_READ_BYTES", 300)
    header = b'{"kv_cache": {"data_offsets": [0, 900]}}'.ljust(1000)
    zeros = len(header).to_bytes(8, "little") + header + bytes(900)
    first, second = (f"{digit * 32}/layer.safetensors" for digit in "12")
    assert read(InMemory({first: zeros, second: zeros[:-1] + b"x"}), depth)[1] == {first}


def test_ranges_of_a_file(tmp_path):
    (tmp_path / "page").write_bytes(b"abcdef")
    backend = FolderBackend(tmp_path)
    ranges = (), (2,), (2, 3), (4, 9), (9, 1)
    assert [backend.read("page", *r) for r in ranges] == [b"abcdef", b"cdef", b"cde", b"ef", b""]
    assert backend.read("evicted") is None
