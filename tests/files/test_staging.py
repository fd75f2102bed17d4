"""Whole or not at all: under faults, Ctrl-C, kills and a second run."""

import errno
import itertools
import os
import signal
import traceback

import pytest

from kvaudit.core.changes import NewFile
from kvaudit.core.errors import InputError, OperationFailed
from kvaudit.files import disk
from kvaudit.files.staging import publish_files, stage_path
from kvaudit.migration.publish import publish_changes
from tests.migration.folders import before_each_write, changes_to, contents, fill, refuse, state

SALT = "hunter2"
RESULT = {f"{SALT}/page": b"1", "index": b"new"}


@pytest.fixture
def source(tmp_path):
    return fill(tmp_path / "source", {f"old/{SALT}": b"1", "index": b"old"})


@pytest.fixture(params=["files", "links", "copies"])
def publish(request, source, monkeypatch):
    """Each way to write `RESULT`."""
    # A sweep would otherwise wait, at every step, for all that other programs have written.
    monkeypatch.setattr(disk, "_libc", object())
    if request.param == "files":
        files = [NewFile(name, [content].copy) for name, content in RESULT.items()]
        return lambda out: publish_files(out, files)
    if request.param == "copies":
        refuse(monkeypatch, "link", errno.EXDEV)
    index = NewFile("index", lambda: [b"new"], like="index")
    changes = changes_to(source, {f"old/{SALT}": f"{SALT}/page", "index": None}, [index])
    return lambda out: publish_changes(changes, out)


def at_write(monkeypatch, step, fault):
    steps = itertools.count()
    before_each_write(monkeypatch, lambda _, path, *__: next(steps) == step and fault(path))


def writes_of(publish, out, monkeypatch):
    calls = []
    with monkeypatch.context() as patch:
        before_each_write(patch, lambda operation, path, *_: calls.append((operation, path)))
        publish(out)
    disk.remove_tree(str(out.parent))
    return calls


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC, None], ids=["EIO", "ENOSPC", "Ctrl-C"])
def test_a_failure_at_any_write_leaves_nothing(publish, source, tmp_path, monkeypatch, code):
    def fault(path):
        raise OSError(code, os.strerror(code), path) if code else KeyboardInterrupt

    out, before = tmp_path / "parent/out", state(source)
    for step in range(len(writes_of(publish, out, monkeypatch))):
        with monkeypatch.context() as patch:
            at_write(patch, step, fault)
            with pytest.raises(OperationFailed if code else KeyboardInterrupt) as failure:
                publish(out)
        assert os.listdir(tmp_path) == ["source"]
        assert state(source) == before
        if code:
            assert str(failure.value) == f"{out}: could not be written: {os.strerror(code)}"
            assert SALT not in "".join(traceback.format_exception(failure.value))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_after_a_kill_at_any_write_a_rerun_finishes(publish, source, tmp_path, monkeypatch):
    out, before = tmp_path / "parent/out", state(source)
    for step in range(len(writes_of(publish, out, monkeypatch))):
        if (child := os.fork()) == 0:
            try:
                at_write(monkeypatch, step, lambda _: signal.raise_signal(signal.SIGKILL))
                publish(out)
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        if not out.exists():
            publish(out)
        assert contents(out) == RESULT
        assert os.listdir(out.parent) == ["out"]
        assert state(source) == before
        disk.remove_tree(str(out.parent))


def test_contents_are_synced_before_the_rename_and_the_name_after(publish, tmp_path, monkeypatch):
    out = tmp_path / "parent/out"
    stage = str(stage_path(out))
    calls = writes_of(publish, out, monkeypatch)
    assert calls[-3:] == [("sync", stage), ("rename", stage), ("sync", str(out.parent))]
    assert {("sync", f"{stage}/{name}") for name in RESULT} <= set(calls)


def test_a_second_run_is_refused_while_the_first_writes(publish, tmp_path):
    def files():
        yield NewFile("first", lambda: [b"1"])
        with pytest.raises(OperationFailed, match="another kvaudit"):
            publish(tmp_path / "out")

    publish_files(tmp_path / "out", files())
    assert contents(tmp_path / "out") == {"first": b"1"}


def test_a_destination_that_appears_meanwhile_is_not_replaced(tmp_path):
    def files():
        yield NewFile("first", lambda: [b"1"])
        (tmp_path / "out").mkdir()

    with pytest.raises(InputError, match="already exists"):
        publish_files(tmp_path / "out", files())
    assert list(tmp_path.rglob("*")) == [tmp_path / "out"]


def test_a_link_at_the_hidden_name_is_not_cleared(publish, tmp_path):
    other = fill(tmp_path / "other", RESULT)
    stage_path(tmp_path / "out").symlink_to(other)
    with pytest.raises(InputError, match="in the way"):
        publish(tmp_path / "out")
    assert contents(other) == RESULT


def test_a_source_at_the_hidden_name_is_not_cleared(tmp_path):
    source = fill(stage_path(tmp_path / "out") / "store", RESULT)
    with pytest.raises(InputError, match="for the temporary copy"):
        publish_changes(changes_to(source), tmp_path / "out")
    assert contents(source) == RESULT
