"""Every write fails in turn, or is the last. A rerun finishes, and a rollback undoes."""

import errno
import operator
import os
import random
from functools import partial
from itertools import chain

import pytest

from kvaudit.api import rollback
from kvaudit.core.errors import InputError, OperationFailed
from kvaudit.files import disk
from kvaudit.migration import in_place as steps
from kvaudit.migration import journal
from tests.migration.folders import refuse
from tests.migration.trials import PLANS, Trial, gist

FAULTS = {
    "native": [(errno.EIO, operator.eq), (errno.ENOSPC, operator.ge)],
    "portable": [(errno.ENOSPC, operator.eq), (errno.EIO, operator.ge)],
}
"""An error, and whether it comes once or lasts."""
SECOND_INTERRUPTIONS = 8
"""How many interrupted recoveries each sweep recovers from in turn."""


@pytest.fixture(params=["native", "portable"])
def system(request, monkeypatch):
    """A portable rename is a link and an unlink."""
    if request.param == "portable":
        monkeypatch.setattr(disk, "_libc", object())
    origin_of = journal.origin_of
    for module in (journal, steps):  # or each moment that is put back passes for a copy
        monkeypatch.setattr(module, "origin_of", lambda run: (origin_of(run)[0], 0))
    return request.param


def sampled(plans, *sample):
    return [pytest.param(plan, marks=[] if plan in sample else pytest.mark.slow) for plan in plans]


@pytest.fixture(params=sampled(PLANS, "migrated_snapshot", "tangle"))
def in_place(request, system, scratch):
    return Trial(PLANS[request.param], scratch, in_place=True)


@pytest.fixture(params=sampled([p for p in PLANS if p != "invalidated_snapshot"], "connector"))
def out(request, system, scratch, monkeypatch):
    if system == "portable":
        refuse(monkeypatch, "clone", errno.EOPNOTSUPP)
        refuse(monkeypatch, "link", errno.EXDEV)
    return Trial(PLANS[request.param], scratch, in_place=False)


class Sweep:
    def __init__(self, trial, system, *recoveries, may_lose=False):
        self._trial, self._recoveries, self._may_lose = trial, recoveries, may_lose
        self._faults, self._random, self._seen = FAULTS[system], random.Random(0), set()

    def failures(self, action, start):
        """Each moment after each failure, its cleanup included."""
        trial = self._trial
        for step in range(len(trial.attempt(action, start)) - 1):
            for code, applies in self._faults:
                with pytest.raises(OperationFailed, match=os.strerror(code)):
                    trial.attempt(action, start, partial(_fault, code, applies, step))
                yield from (*trial.machine.moments[step + 1 :], trial.machine.now)

    def recover_from(self, moments):
        """From a kill and from power cuts at each moment, and then during those recoveries."""
        again = self._outcomes(self._some(self._recover(self._outcomes(moments)), 100))
        self._recover(self._some(again, SECOND_INTERRUPTIONS))

    def _recover(self, outcomes):
        recovers = self._trial.recovers
        return [
            m for each in outcomes for action in self._recoveries for m in recovers(action, each)
        ]

    def _outcomes(self, moments):
        """Checked, and without repeats. A kill comes first, as it also leaves writes unsynced."""
        moments, found = list(dict.fromkeys(moments)), []
        cuts = (cut for moment in moments for cut in moment.power_cuts(self._random))
        for outcome in chain(moments, cuts):
            if (key := gist(outcome.picture)) not in self._seen:
                self._seen.add(key)
                self._trial.check(outcome.picture, may_lose=self._may_lose)
                found.append(outcome)
        return found

    def _some(self, moments, count):
        return self._random.sample(moments, min(len(moments), count))


def _fault(code, applies, step, number):
    return code if applies(number, step) else None


def test_a_run_in_place_and_its_rollback_survive_any_interruption(in_place, system):
    trial = in_place
    sweep = Sweep(trial, system, trial.run, trial.roll_back)
    sweep.recover_from(
        [
            *trial.moments,
            *trial.recovers(trial.roll_back, trial.end),
            *sweep.failures(trial.run, trial.start),
            *sweep.failures(trial.roll_back, trial.end),
        ]
    )


def test_a_run_with_out_survives_any_interruption(out, system):
    sweep = Sweep(out, system, out.run)
    sweep.recover_from([*out.moments, *sweep.failures(out.run, out.start)])


def test_a_purge_survives_any_interruption(system, scratch):
    trial = Trial(PLANS["migrated_snapshot"], scratch, in_place=True)
    sweep = Sweep(trial, system, trial.purge, may_lose=True)
    moments = trial.recovers(trial.purge, trial.end)
    sweep.recover_from([*moments, *sweep.failures(trial.purge, trial.end)])


def test_an_interrupted_purge_allows_a_whole_rollback_or_none(system, scratch):
    trial, chance = Trial(PLANS["tangle"], scratch, in_place=True), random.Random(0)
    for moment in trial.recovers(trial.purge, trial.end):
        for outcome in (moment, *moment.power_cuts(chance)):
            if "cache/.kvaudit/0001.done" in outcome.picture:
                trial.recovers(trial.roll_back, outcome)
                continue
            with pytest.raises(InputError, match="purge"):
                trial.attempt(lambda: rollback(trial.cache), outcome)
