import pytest


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch, no_syncs):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KVAUDIT_TAP_KEY", raising=False)
