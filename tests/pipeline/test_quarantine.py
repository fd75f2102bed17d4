"""`purge` and `rollback` say no more than they did."""

import os

import pytest

import kvaudit as api
from tests.migration import caches

pytestmark = pytest.mark.usefixtures("no_syncs")


@pytest.fixture
def store(kvaudit, tmp_path):
    """After an in-place run that quarantined two files."""
    assert kvaudit(*caches.migrated_store(tmp_path / "above/store"), "--in-place").code == 0
    return tmp_path / "above/store"


def quarantined(store):
    return sorted(store.glob(".kvaudit/*/*/*"))


def test_a_page_with_a_link_elsewhere_is_not_called_erased(kvaudit, store, tmp_path):
    os.link(quarantined(store)[0], tmp_path / "backup")
    run = kvaudit("purge", store)
    assert (run.code, "erased" in run.words.lower()) == (0, False)
    assert "2 quarantined files" in run.words
    assert "pages of 1 of them are still on disk: another folder has hard links" in run.words


@pytest.mark.parametrize("linked", [0, 2])
def test_only_a_link_outside_the_quarantine_keeps_a_page(store, tmp_path, linked):
    first, second = quarantined(store)
    second.unlink()
    os.link(first, second)
    if linked:
        os.link(first, tmp_path / "backup")
    result = api.purge(store)
    assert (result.files, result.linked) == (2, linked)


@pytest.mark.parametrize("wrong", [lambda store: store.parent, lambda s: next(s.glob("*_r0"))])
def test_a_purge_beside_the_quarantine_is_refused(kvaudit, store, wrong):
    run = kvaudit("purge", wrong(store))
    assert (run.code, run.out, len(quarantined(store))) == (2, "", 2)
    assert "Nothing was purged" in run.err


def test_an_empty_quarantine_is_not_called_erased(kvaudit, store):
    for file in quarantined(store):
        file.unlink()
    run = kvaudit("purge", store)
    assert (run.code, "Erased" in run.out, "held no file" in run.out) == (0, False, True)


def test_a_rollback_of_a_run_that_had_not_begun_restores_nothing(kvaudit, tmp_path):
    (tmp_path / ".kvaudit/0001.preparing").mkdir(parents=True)
    run = kvaudit("rollback", tmp_path)
    assert (run.code, run.out.startswith("No file had to be restored.")) == (0, True)
    assert "brings back" not in run.err
