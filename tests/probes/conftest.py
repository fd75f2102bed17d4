import pytest

from kvaudit.probes.examiner import Examiner


@pytest.fixture(autouse=True)
def fewest_restarts(monkeypatch):
    monkeypatch.setattr("kvaudit.probes.subject.RESTART_SECONDS", 0)


@pytest.fixture
def lock_only(monkeypatch):
    """Skips the probes, which take seconds and have no part in comparing a lock file."""
    monkeypatch.setattr(Examiner, "run", lambda examiner: examiner.board)
