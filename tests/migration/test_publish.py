import errno
import os
import stat
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from kvaudit.core.changes import Changes, Move, NewFile
from kvaudit.core.errors import InputError, OperationFailed
from kvaudit.files import disk
from kvaudit.files.staging import publish_files
from kvaudit.migration.other_writers import Interference
from kvaudit.migration.publish import Published, check_destination, publish_changes
from tests.migration.folders import attributes, changes_to, contents, fill, refuse, state

FILES = {"config": b"{}", "a/b/kept": b"1", "a/b/moved": b"2", "c/dropped": b"3"}
NEW_NAMES = {"a/b/moved": "x/y/moved", "c/dropped": None}
RESULT = {"config": b"{}", "a/b/kept": b"1", "x/y/moved": b"2"}
NOBODY = 65534


@pytest.fixture
def source(tmp_path):
    return fill(tmp_path / "source", FILES)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(params=["linked", "cloned", "copied"])
def way(request, monkeypatch):
    """The first way of carrying a file that the filesystem accepts."""
    if request.param != "linked":
        refuse(monkeypatch, "link", errno.EXDEV)
    if request.param == "cloned":
        monkeypatch.setattr(disk, "clone", disk.copy)
    if request.param == "copied":
        refuse(monkeypatch, "clone", errno.EOPNOTSUPP)
    return request.param


@pytest.fixture
def ordinary_users_folder():
    """Root ignores modes, so under root the test runs as nobody."""
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
    finally:
        os.seteuid(user)


def mode(path):
    return stat.S_IMODE(path.lstat().st_mode)


def test_new_files_are_private_and_taken_one_at_a_time(out):
    order = []

    def files():
        for name in ("deep/er/first", "second"):
            order.append(f"asked {name}")
            yield NewFile(name, lambda: order.append("written") or [b"a", memoryview(b"b")])
            assert not out.exists()

    publish_files(out, files())
    assert order == ["asked deep/er/first", "written", "asked second", "written"]
    assert contents(out) == {"deep/er/first": b"ab", "second": b"ab"}
    assert [mode(out / name) for name in ("", "deep", "second")] == [0o700, 0o700, 0o600]


def test_files_are_kept_moved_or_left_behind(source, out, way):
    before = state(source)
    assert publish_changes(changes_to(source, NEW_NAMES), out) == Published(**{way: 3})
    assert contents(out) == RESULT
    assert not (out / "c").exists()
    assert (out / "config").samefile(source / "config") == (way == "linked")
    assert state(source) == before
    assert sorted(os.listdir(out.parent)) == ["out", "source"]


def test_two_files_can_swap_names(source, out):
    publish_changes(changes_to(source, {"config": "a/b/kept", "a/b/kept": "config"}), out)
    assert contents(out) == FILES | {"config": b"1", "a/b/kept": b"{}"}


@pytest.mark.usefixtures("way")
def test_modes_times_and_owners_are_the_sources(source, out):
    modes = {"": 0o751, "a": 0o2770, "a/b": 0o705, "a/b/kept": 0o640, "a/b/moved": 0o444}
    for age, (name, bits) in enumerate(modes.items()):
        if os.geteuid() == 0:
            os.chown(source / name, 1000 + age, 2000 + age)
        (source / name).chmod(bits)
        os.utime(source / name, ns=(age, 10**18 + age))
    publish_changes(changes_to(source, NEW_NAMES), out)
    origins = {"x": "a", "x/y": "a/b", "x/y/moved": "a/b/moved"}
    for name in ("", "a", "a/b", "a/b/kept", *origins):
        assert attributes(out / name) == attributes(source / origins.get(name, name)), name


def test_a_new_file_replaces_an_old_one_and_takes_its_mode(source, out):
    (source / "config").chmod(0o644)
    new = [NewFile("config", lambda: [b"new"], like="config"), NewFile("n/ote", lambda: [b"n"])]
    publish_changes(changes_to(source, {"config": None}, new), out)
    assert contents(out) == FILES | {"config": b"new", "n/ote": b"n"}
    assert (mode(out / "config"), mode(out / "n/ote")) == (0o644, 0o600)
    assert contents(source) == FILES


@pytest.mark.usefixtures("way")
def test_links_and_pipes_are_carried_as_they_are(source, out, tmp_path):
    outside = fill(tmp_path / "outside", {"file": b"x"})
    links = {"to-file": f"{outside}/file", "to-folder": "../outside", "dangling": "nowhere"}
    for name, target in links.items():
        (source / name).symlink_to(target)
    os.mkfifo(source / "pipe")
    before = state(outside)
    moves = [Move(name, name) for name in (*links, "pipe")]
    publish_changes(Changes(source, lambda: moves), out)
    assert contents(out) == links
    assert (out / "pipe").is_fifo()
    assert state(outside) == before


def test_nothing_is_written_through_a_carried_link(source, out, tmp_path):
    (tmp_path / "outside").mkdir()
    (source / "link").symlink_to(tmp_path / "outside")
    moves = [Move("link", "link"), Move("config", "link/config")]
    with pytest.raises(OperationFailed):
        publish_changes(Changes(source, lambda: moves), out)
    assert not os.listdir(tmp_path / "outside")


@pytest.mark.parametrize("name", ["../escaped", "/absolute", "a/../../escaped", "a//b", "", "a\0"])
def test_a_name_cannot_leave_the_folder(source, out, name):
    for move in (Move("config", name), Move(name, "config")):
        with pytest.raises(InputError, match="not a plain path"):
            publish_changes(Changes(source, [move].copy), out)
    with pytest.raises(InputError, match="not a plain path"):
        publish_files(out, [NewFile(name, list)])
    assert os.listdir(out.parent) == ["source"]


@pytest.mark.usefixtures("way")
def test_a_read_only_source_needs_no_privilege(ordinary_users_folder, monkeypatch):
    source, out = fill(ordinary_users_folder / "source", FILES), ordinary_users_folder / "out"
    for path in (source, *source.rglob("*")):
        path.chmod(0o555 if path.is_dir() else 0o444)
    before = state(source)
    with monkeypatch.context() as patch:  # Fails once the staged folders are read-only too.
        refuse(patch, "rename", errno.EIO)
        with pytest.raises(OperationFailed):
            publish_changes(changes_to(source, NEW_NAMES), out)
    assert os.listdir(ordinary_users_folder) == ["source"]

    publish_changes(changes_to(source, NEW_NAMES), out)
    assert contents(out) == RESULT
    assert [mode(out / name) for name in ("", "x/y", "config")] == [0o555, 0o555, 0o444]
    assert state(source) == before


def test_an_unreadable_file_is_blamed_on_the_source(ordinary_users_folder, monkeypatch):
    source = fill(ordinary_users_folder / "source", FILES)
    changes = changes_to(source)
    (source / "config").chmod(0)
    refuse(monkeypatch, "link", errno.EXDEV)
    with pytest.raises(OperationFailed) as failure:
        publish_changes(changes, ordinary_users_folder / "out")
    assert str(failure.value) == f"{source}: could not be read: Permission denied"


def test_what_changed_since_the_audit_is_left_behind(source, out, way):
    fill(source, {"rewritten": b"1", "replaced": b"1", "evicted": b"1"})
    changes = changes_to(source)
    fill(source, {"rewritten": b"22", "twin": b"2"})
    disk.take_times(f"{source}/twin", (source / "replaced").stat())
    (source / "twin").replace(source / "replaced")
    (source / "evicted").unlink()
    disk.remove_tree(f"{source}/c")
    assert publish_changes(changes, out) == Published(
        **{way: 3}, interference=Interference(replaced=2, evicted=2)
    )
    assert contents(out).keys() == FILES.keys() - {"c/dropped"}


def test_a_file_replaced_while_it_is_carried_is_left_behind(source, out, monkeypatch):
    link = disk.link

    def overtaken(old, new):
        fill(source, {"fresh": b"poison"})
        os.replace(source / "fresh", old)
        link(old, new)

    monkeypatch.setattr(disk, "link", overtaken)
    assert publish_changes(changes_to(source), out) == Published(
        interference=Interference(replaced=4)
    )
    assert contents(out) == {}


def test_a_source_that_disappears_is_a_failure(source, out):
    def moves():
        source.rename(source.with_name("elsewhere"))
        yield Move("config", "config")

    with pytest.raises(OperationFailed):
        publish_changes(Changes(source, moves), out)
    assert not out.exists()


def test_a_way_that_fails_is_tried_once(source, out, monkeypatch):
    links = refuse(monkeypatch, "link", errno.EPERM)
    clones = refuse(monkeypatch, "clone", errno.EINVAL)
    assert publish_changes(changes_to(source), out) == Published(copied=4)
    assert (len(links), len(clones)) == (1, 1)


def test_too_many_links_concerns_one_file(source, out, monkeypatch):
    links = refuse(monkeypatch, "link", errno.EMLINK)
    publish_changes(changes_to(source), out)
    assert len(links) == len(FILES)
    assert contents(out) == FILES


@pytest.mark.usefixtures("way")
def test_two_files_never_get_one_name(source, out):
    moved = changes_to(source, {"config": "a/b/kept"})
    written = changes_to(source, new_files=[NewFile("config", lambda: [b"new"])])
    for changes in (moved, written):
        with pytest.raises(OperationFailed, match="same name"):
            publish_changes(changes, out)
    assert contents(source) == FILES
    assert not out.exists()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("empty", "already exists"),
        ("file", "already exists"),
        ("dangling", "already exists"),
        ("source", "already exists"),
        ("missing/../empty", "already exists"),
        ("source/new/out", "is inside"),
        ("alias/out", "is inside"),
        ("file/deep/out", "is not a folder"),
    ],
)
def test_a_bad_destination_is_refused(source, tmp_path, name, cause):
    fill(tmp_path, {"file": b""})
    (tmp_path / "empty").mkdir()
    (tmp_path / "dangling").symlink_to("nowhere")
    (tmp_path / "alias").symlink_to("source/a")
    before = state(tmp_path)
    with pytest.raises(InputError, match=cause):
        check_destination(source, tmp_path / name)
    with pytest.raises(InputError, match=cause):
        publish_changes(changes_to(source), tmp_path / name)
    assert state(tmp_path) == before


@pytest.mark.parametrize(
    "name", ["new/parents/out", "source-2", "é" * 127], ids=["deep", "sibling", "long"]
)
def test_an_unusual_destination_is_accepted(source, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    publish_changes(changes_to(Path("source")), Path(name))
    assert contents(tmp_path / name) == FILES


def test_files_that_belong_together_are_not_published_in_part(tmp_path):
    source = fill(tmp_path / "source", {"index": b"1", "shard": b"2"})
    changes = replace(changes_to(source), indivisible=True)
    (source / "shard").write_bytes(b"rewritten")
    with pytest.raises(OperationFailed, match="changed while in use"):
        publish_changes(changes, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [source]
