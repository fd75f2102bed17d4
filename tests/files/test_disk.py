import errno
import fcntl
import os

import pytest

from kvaudit.files import disk
from tests.migration.folders import before_each_write, contents, fill


@pytest.fixture(params=["native", "portable"])
def system(request, monkeypatch):
    """With and without the calls that only Linux has."""
    if request.param == "portable":
        monkeypatch.setattr(disk, "_libc", object())


@pytest.mark.usefixtures("system")
@pytest.mark.parametrize("source", ["file", "folder"])
def test_rename_moves_but_never_overwrites(tmp_path, source):
    fill(tmp_path, {"file": b"1", "folder/page": b"2", "taken": b"3"})
    (tmp_path / "empty").mkdir()
    (tmp_path / "dangling").symlink_to("nowhere")
    before = contents(tmp_path)
    for target in ("taken", "empty", "dangling"):
        with pytest.raises(FileExistsError):
            disk.rename(f"{tmp_path}/{source}", f"{tmp_path}/{target}")
    assert contents(tmp_path) == before

    disk.rename(f"{tmp_path}/{source}", f"{tmp_path}/free")
    assert contents(tmp_path) == {
        name.replace(source, "free"): held for name, held in before.items()
    }


@pytest.mark.parametrize("operation", [disk.link, disk.clone, disk.copy])
def test_no_transfer_overwrites(tmp_path, operation):
    fill(tmp_path, {"a": b"1", "b": b"2"})
    with pytest.raises(FileExistsError):
        operation(f"{tmp_path}/a", f"{tmp_path}/b")
    assert contents(tmp_path) == {"a": b"1", "b": b"2"}


@pytest.mark.usefixtures("system")
def test_a_large_file_is_whole_though_the_disk_starts_on_it_early(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_WRITE_BACK_BYTES", 1 << 14)
    chunks = [bytes([n]) * 10_000 for n in range(5)]
    disk.write(f"{tmp_path}/a", chunks)
    assert contents(tmp_path) == {"a": b"".join(chunks)}


def test_write_does_not_go_through_a_dangling_link(tmp_path):
    (tmp_path / "a").symlink_to("b")
    with pytest.raises(FileExistsError):
        disk.write(f"{tmp_path}/a", [b"1"])
    assert contents(tmp_path) == {"a": "b"}


def test_a_failed_clone_leaves_no_target(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.EOPNOTSUPP, "no clones here")

    monkeypatch.setattr(fcntl, "ioctl", unsupported)
    fill(tmp_path, {"a": b"1"})
    with pytest.raises(OSError, match="no clones"):
        disk.clone(f"{tmp_path}/a", f"{tmp_path}/b")
    assert contents(tmp_path) == {"a": b"1"}


def test_remove_tree_spares_what_links_lead_to(tmp_path):
    fill(tmp_path, {"kept/a": b"1", "doomed/deep/b": b"2"})
    (tmp_path / "doomed/link").symlink_to("../kept")
    disk.remove_tree(f"{tmp_path}/doomed")
    assert os.listdir(tmp_path) == ["kept"]
    assert contents(tmp_path) == {"kept/a": b"1"}


def test_without_syncfs_every_file_and_folder_is_synced(tmp_path, monkeypatch):
    fill(tmp_path, {"a": b"1", "deep/b": b"2"})
    (tmp_path / "dangling").symlink_to("nowhere")
    monkeypatch.setattr(disk, "_libc", object())
    calls = []
    before_each_write(monkeypatch, lambda *call: calls.append(call))
    disk.sync_filesystem(str(tmp_path), -1)
    synced = {os.path.relpath(call[1], tmp_path) for call in calls if call[0] == "sync"}
    assert synced == {".", "a", "deep", "deep/b"}
