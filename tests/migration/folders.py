"""Small folders, and faults in the write layer, for tests of what writes a cache."""

import inspect
import os
import stat
from pathlib import Path

from kvaudit.core.changes import Changes, Move, file_stamp
from kvaudit.files import disk


def fill(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def contents(root):
    """Each file's bytes and each symbolic link's target, by name."""
    return {
        str(path.relative_to(root)): os.readlink(path) if path.is_symlink() else path.read_bytes()
        for path in _everything(root)
        if path.is_symlink() or path.is_file()
    }


def attributes(path):
    status = os.lstat(path)
    return stat.filemode(status.st_mode), status.st_uid, status.st_gid, status.st_mtime_ns


def state(root):
    """All that must stay the same in a folder that is not written."""
    return contents(root), {path: attributes(path) for path in (root, *_everything(root))}


def changes_to(root, new_names=None, new_files=()):
    """Changes that keep every file not in `new_names`, stamped as the files are now."""
    moves = []
    for name in sorted(contents(root)):
        status = os.lstat(root / name)
        stamp = file_stamp(status)
        moves.append(Move(name, (new_names or {}).get(name, name), stamp))
    return Changes(root, lambda: moves, new_files)


def refuse(monkeypatch, operation, code):
    """Make a function of `disk` fail with an errno. Returns the list of its calls."""
    calls = []

    def refused(*arguments):
        calls.append(arguments)
        raise OSError(code, os.strerror(code), arguments[0])

    monkeypatch.setattr(disk, operation, refused)
    return calls


def before_each_write(monkeypatch, hook):
    """Call `hook(operation, *arguments)` ahead of every public function of `disk`."""

    def hooked(operation, function):
        def call(*arguments):
            hook(operation, *arguments)
            return function(*arguments)

        return call

    for name, value in list(vars(disk).items()):
        if inspect.isfunction(value) and value.__module__ == disk.__name__ and name[0] != "_":
            monkeypatch.setattr(disk, name, hooked(name, value))


def _everything(root):
    for parent, folders, files in os.walk(root):
        yield from (Path(parent, name) for name in folders + files)
