"""What cannot work is refused before anything changes, and by a dry run too."""

import errno
import os
from types import SimpleNamespace

import pytest

from kvaudit.core.errors import OperationFailed
from kvaudit.files import disk
from kvaudit.migration.preflight import check_in_place
from tests.migration import caches
from tests.migration.caches import visible
from tests.migration.folders import before_each_write, changes_to, fill, refuse, state
from tests.migration.power import picture
from tests.migration.trials import plan_of


@pytest.fixture(params=["--in-place", "--out"])
def where(request, scratch):
    return (request.param, scratch / "out")[: 1 + (request.param == "--out")]


@pytest.fixture
def refused(kvaudit, cache):
    def check(cause, *command):
        before = state(cache)
        for run in (kvaudit(*command, "--dry-run"), kvaudit(*command)):
            assert (run.code, state(cache), os.listdir(cache.parent)) == (4, before, ["cache"])
            assert cause in run.err

    return check


def with_free(monkeypatch, **free):
    plenty = {"f_blocks": 1, "f_frsize": 1, "f_bavail": 2**40, "f_files": 1, "f_favail": 2**40}
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(**plenty | free))


@pytest.mark.parametrize("make", [caches.migrated_snapshot, caches.store_in_new_folders])
def test_a_dry_run_writes_nothing_to_the_cache(kvaudit, cache, monkeypatch, make, where):
    command, written = make(cache), []
    before = state(cache)
    before_each_write(monkeypatch, lambda *call: written.append(call[-1]))
    assert kvaudit(*command, *where, "--dry-run").code == 0
    assert (state(cache), os.listdir(cache.parent)) == (before, ["cache"])
    assert not any(path.startswith(str(cache)) for path in written)
    assert bool(written) == ("--out" in where), "only --out tries a link"


@pytest.mark.parametrize("lacking", ["f_bavail", "f_favail"])
def test_too_little_space(refused, cache, monkeypatch, where, lacking):
    command = caches.migrated_snapshot(cache)
    with_free(monkeypatch, **{lacking: 1})
    refused("not enough space", *command, *where)


def test_files_that_cannot_be_linked_need_space(kvaudit, refused, cache, scratch, monkeypatch):
    command = *caches.migrated_store(cache), "--out", scratch / "out"
    refuse(monkeypatch, "link", errno.EXDEV)
    refuse(monkeypatch, "clone", errno.EXDEV)
    assert "each is copied" in kvaudit(*command, "--dry-run").words
    with_free(monkeypatch, f_bavail=100)
    refused("not enough space", *command)


def test_a_trial_link_that_breaks(refused, cache, scratch, monkeypatch):
    refuse(monkeypatch, "link", errno.EIO)
    refused("Input/output error", *caches.migrated_store(cache), "--out", scratch / "out")


def test_a_folder_that_is_not_writable(kvaudit, refused, cache, monkeypatch, where):
    command = caches.migrated_store(cache)
    closed = {next(cache.glob("*_r0")).name, cache.parent.name}
    monkeypatch.setattr(os, "access", lambda path, *_, **__: os.path.basename(path) not in closed)
    refused("not writable", *command, *where)
    assert "--in-place would fail" in kvaudit(*command, "--dry-run").words


def test_another_users_file_in_a_sticky_folder(refused, cache, monkeypatch):
    command = caches.migrated_snapshot(cache)
    cache.chmod(0o1777)
    monkeypatch.setattr(os, "geteuid", lambda user=os.geteuid(): user + 1)  # noqa: B008
    refused("sticky folder", *command, "--in-place")


def test_a_new_name_that_is_taken(refused, cache, where):
    command = caches.migrated_store(cache)
    new_name = next(new for name, new, _ in plan_of(command)[0].moves() if new not in (name, None))
    fill(cache, {f"{new_name}/note": b""})
    refused("new names that are taken", *command, *where)


def test_a_link_where_a_new_folder_belongs(refused, cache):
    command = caches.store_in_new_folders(cache)
    (cache / plan_of(command)[0].new_files[0].name).parent.symlink_to("nowhere")
    refused("where there is a link or a file", *command, "--in-place")


def test_a_new_name_that_is_too_long(cache):
    changes = changes_to(fill(cache, {"page": b"1"}), {"page": "x" * 300})
    with pytest.raises(OperationFailed, match="too long"):
        check_in_place(changes)


def test_in_place_needs_no_links(kvaudit, cache, scratch, monkeypatch):
    command, before = caches.migrated_store(cache), picture(cache)
    kvaudit(*command, "--out", scratch / "out")
    monkeypatch.setattr(disk, "_libc", object())
    refuse(monkeypatch, "link", errno.EPERM)
    assert (kvaudit(*command, "--in-place").code, visible(cache)) == (0, picture(scratch / "out"))
    assert (kvaudit("rollback", cache).code, picture(cache)) == (0, before)
