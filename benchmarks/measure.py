"""Times a command from outside, and watches the memory of all its processes."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import NamedTuple

import psutil

_SECONDS_A_SAMPLE = 0.05
_SAMPLES_A_CENSUS = 10
"""Finding children reads every process, and takes time from a command that uses all cores."""


class Run(NamedTuple):
    seconds: float
    mebibytes: float
    """The highest sum of resident sizes. Pages that processes share count for each of them."""
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:,.2f} s, {self.mebibytes:,.0f} MiB"


def run(*command: object) -> Run:
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start, peak = time.perf_counter(), 0
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=errors)
        family, samples = [], count()
        while _runs_on(process):
            if next(samples) % _SAMPLES_A_CENSUS == 0:
                family = _family(process.pid)
            peak = max(peak, sum(map(_resident, family)))
        seconds = time.perf_counter() - start
        errors.seek(0)
        if process.returncode not in (0, 1, 3):
            raise SystemExit(f"{command} failed: {errors.read()}")
        output.seek(0)
        return Run(seconds, peak / 2**20, output.read())


def kvaudit(*arguments: object) -> Run:
    return run(Path(sys.executable).with_name("kvaudit"), *arguments)


def cpu_seconds(*arguments: object) -> float:
    """Of one kvaudit command."""
    before = os.times()
    kvaudit(*arguments)
    after = os.times()
    return (
        after.children_user + after.children_system - before.children_user - before.children_system
    )


def best(times: int, measure: Callable[[], Run]) -> Run:
    return in_turns(times, measure)[0]


def in_turns(times: int, *measures: Callable[[], Run]) -> list[Run]:
    """Each one's shortest time and highest memory. Taking turns, they share any slow spell."""
    rounds = [[measure() for measure in measures] for _ in range(times)]
    return [
        min(runs)._replace(mebibytes=max(each.mebibytes for each in runs))
        for runs in zip(*rounds, strict=True)
    ]


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _runs_on(process: subprocess.Popen[bytes]) -> bool:
    for _ in range(10):
        if process.poll() is not None:
            return False
        time.sleep(_SECONDS_A_SAMPLE / 10)
    return True


def _family(pid: int) -> list[psutil.Process]:
    try:
        parent = psutil.Process(pid)
        return [parent, *parent.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _resident(process: psutil.Process) -> int:
    try:
        return process.memory_info().rss
    except psutil.NoSuchProcess:
        return 0
