"""Real signals, sent to the real command by another process while it writes."""

import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import pytest

from kvaudit.cli import main
from tests.migration import caches
from tests.migration.caches import phases, visible
from tests.migration.folders import before_each_write
from tests.migration.power import picture

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

EXIT_CODES = {signal.SIGKILL: -signal.SIGKILL, signal.SIGINT: 130}
LEEWAY = 3
"""A signal lands anywhere in this many writes. The next one waits for it."""


def strike(arguments, number, step):
    ours, theirs = os.pipe()
    if (child := os.fork()) == 0:
        steps, code, received = itertools.count(), 1, []

        def interrupt(*_):
            received.append(True)
            raise KeyboardInterrupt

        def announce(*_):
            if (now := next(steps)) == step:
                os.write(theirs, b".")
            elif now == step + LEEWAY and not received:  # a cleanup's writes must not wait
                for _ in range(3000):
                    time.sleep(0.01)

        try:
            signal.signal(signal.SIGINT, interrupt)
            before_each_write(pytest.MonkeyPatch(), announce)
            main(list(map(str, arguments)))
        except SystemExit as stopped:
            code = stopped.code
        finally:
            os._exit(code)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as pipe:
        pipe.read(1)
    os.kill(child, number)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == EXIT_CODES[number]


def steps_of(kvaudit, *arguments):
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        before_each_write(patch, lambda *call: calls.append(call))
        assert kvaudit(*arguments).code == 0
    return range(len(calls) - LEEWAY)


@pytest.mark.parametrize("number", EXIT_CODES, ids=["SIGKILL", "Ctrl-C"])
@pytest.mark.parametrize("make", [caches.migrated_snapshot, caches.migrated_store])
def test_after_a_signal_a_rerun_finishes_and_a_rollback_undoes(kvaudit, scratch, make, number):
    cache, chance = scratch / "cache", random.Random(number)
    command, before = (*make(cache), "--in-place"), picture(cache)
    forward, after = steps_of(kvaudit, *command), visible(cache)
    backward = steps_of(kvaudit, "rollback", cache)
    for step in chance.sample(forward, 4):
        strike(command, number, step)
        assert kvaudit(*command).code == 0
        assert (visible(cache), phases(cache)) == (after, ["done"])
        strike(("rollback", cache), number, chance.choice(backward))
        kvaudit("rollback", cache)
        assert picture(cache) == before
        strike(command, number, chance.choice(forward))
        kvaudit("rollback", cache)
        assert picture(cache) == before


@pytest.mark.parametrize("number", EXIT_CODES, ids=["SIGKILL", "Ctrl-C"])
@pytest.mark.parametrize("make", [caches.migrated_snapshot, caches.migrated_store])
def test_after_a_signal_out_is_whole_or_absent(kvaudit, scratch, make, number):
    cache, out = scratch / "cache", scratch / "out"
    command, before = (*make(cache), "--out", out), picture(cache)
    steps, after = steps_of(kvaudit, *command), picture(out)
    for step in random.Random(number).sample(steps, 4):
        shutil.rmtree(out)
        strike(command, number, step)
        assert out.exists() or kvaudit(*command).code == 0
        assert (picture(cache), picture(out)) == (before, after)
        assert sorted(os.listdir(scratch)) == ["cache", "out"]


PROGRAM = """
import signal
from kvaudit.cli import main
from kvaudit.files import disk

def rename(source, target, rename=disk.rename):
    if ".placing/" in source:
        signal.raise_signal(signal.SIGINT)
    rename(source, target)

signal.signal(signal.SIGINT, signal.default_int_handler)
disk.rename = rename
main()
"""


def test_ctrl_c_says_how_to_go_on(scratch):
    arguments = *caches.migrated_snapshot(scratch / "cache"), "--in-place"
    run = subprocess.run(
        [sys.executable, "-c", PROGRAM, *arguments], capture_output=True, text=True
    )
    assert (run.returncode, run.stdout) == (130, "")
    assert run.stderr == (
        f"kvaudit: interrupted. {scratch}/cache is half-migrated, but no data was lost. To "
        "continue, run the same command again. To undo the run: "
        f"kvaudit rollback {scratch}/cache\n"
    )
