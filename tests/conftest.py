import functools
import json
from typing import NamedTuple

import pytest

from kvaudit.cli import main
from kvaudit.files import disk


class Run(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def words(self):
        """All that was printed, without its line breaks."""
        return " ".join((self.out + self.err).split())


@pytest.fixture
def no_syncs(monkeypatch):
    """A real one waits for all that any program has written to the same disk."""
    for name in ("sync", "sync_filesystem"):
        monkeypatch.setattr(disk, name, functools.wraps(getattr(disk, name))(lambda *_: None))


@pytest.fixture
def kvaudit(capsys, monkeypatch):
    """Runs the command line in this process."""
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main(list(map(str, arguments)))
        return Run(stopped.value.code, *capsys.readouterr())

    return run
