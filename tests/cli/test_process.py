"""Closed pipes, full disks and signals change neither the verdict nor the cleanup."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.captures import store_and_log
from tests.evidence.recorded_engines import PATIENCE, wait_until
from tests.stores.support import copy_of

KVAUDIT = sys.executable, "-m", "kvaudit"
CLEAN, POISONED = store_and_log("vllm-0.35-store"), store_and_log("vllm-0.30-store")


def exit_code(*arguments, **streams):
    return subprocess.run([*KVAUDIT, *arguments], timeout=PATIENCE, **streams).returncode


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        (("scan", *CLEAN), 0),
        pytest.param(("scan", *CLEAN, "--format", "html"), 0, marks=pytest.mark.slow),
        (("scan", *CLEAN, "--entries", "/dev/stdout"), 0),
        (("scan", *POISONED), 1),
        (("scan", *POISONED, "--format", "json"), 1),
        pytest.param(("scan", CLEAN[0]), 3, marks=pytest.mark.slow),
        (("scan", "absent"), 2),
        (("scan", "--no-such-option"), 2),
        (("--help",), 0),
        (("hash", "vllm@0.31", "--block-size", "1", *POISONED[1:]), 128 + signal.SIGPIPE),
    ],
)
def test_a_closed_pipe_leaves_the_exit_code_as_it_is(closed_pipe, arguments, code):
    assert exit_code(*arguments, stdout=closed_pipe, stderr=closed_pipe) == code


def test_streams_that_were_never_open_leave_it_too():
    assert exit_code("scan", *POISONED, preexec_fn=lambda: os.closerange(1, 3)) == 1


def test_a_full_disk_fails_stdout_and_not_stderr():
    with open("/dev/full", "w") as full:
        assert exit_code("explain", stdout=full, stderr=full) == 4
        assert exit_code("scan", "absent", stderr=full) == 2


@pytest.mark.parametrize("options", [(), ("--format", "json"), ("-o", "/dev/full")])
def test_a_lost_report_does_not_hide_a_finished_run(tmp_path, options):
    store, evidence = copy_of("vllm-0.30-store", tmp_path)
    command = *KVAUDIT, "invalidate", store, *evidence, "--adapter", "acme", "--in-place", *options
    with open("/dev/full", "w") as full:
        run = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (run.returncode, (store / ".kvaudit/0001.done").is_dir()) == (4, True)
    assert (
        "No space left on device. Only the report is lost: `kvaudit invalidate` fin" in run.stderr
    )
    assert run.stderr.endswith(f"To undo it: kvaudit rollback {store}\n")


def test_a_lost_report_of_a_dry_run_claims_nothing(kvaudit):
    run = kvaudit("migrate", *POISONED, "--to", "vllm@0.31", "--dry-run", "-o", "/dev/full")
    assert run.code == 4
    assert run.err.endswith("cannot write /dev/full: No space left on device\n")


WITH_WORKERS = """
from kvaudit.pipeline import workers
from kvaudit.cli import main

workers.WORTH_A_POOL = 1
main()
"""


@contextmanager
def scan_with_a_worker(**options):
    """A scan that waits for its listing, and the processes that it has started."""
    command = sys.executable, "-c", WITH_WORKERS, "scan", "-", *POISONED[1:], "--jobs", "2"
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, **options) as scan:
        started = []
        try:
            wait_until(lambda: any("LokyProcess" in str(c.cmdline()) for c in scan.children()))
            started += scan.children()
            yield scan, started
        finally:
            for process in (scan, *started):
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(
    ("number", "code"),
    [
        (signal.SIGTERM, 143),
        pytest.param(signal.SIGHUP, 129, marks=pytest.mark.slow),
        (signal.SIGKILL, -9),
    ],
)
def test_no_worker_outlives_the_command(number, code):
    with scan_with_a_worker(preexec_fn=lambda: signal.signal(1, signal.SIG_DFL)) as (scan, started):
        scan.send_signal(number)
        assert scan.wait(PATIENCE) == code
        wait_until(lambda: all(map(has_ended, started)))


def test_nohup_is_respected():
    with scan_with_a_worker(preexec_fn=lambda: signal.signal(1, signal.SIG_IGN)) as (scan, _):
        scan.send_signal(signal.SIGHUP)
        scan.communicate("\n".join(map(str, POISONED[0].rglob("*.bin"))).encode(), PATIENCE)
        assert scan.wait() == 1


STOPPED_TWICE = """
import signal
from kvaudit.cli import main
from kvaudit.files import disk

def remove_tree(folder, remove_tree=disk.remove_tree):
    signal.raise_signal(signal.SIGTERM)
    remove_tree(folder)

def sync_filesystem(*_):
    disk.remove_tree = remove_tree
    signal.raise_signal(signal.SIGTERM)

disk.sync_filesystem = sync_filesystem
main()
"""


def test_sigterm_leaves_no_staging_folder_even_if_it_is_repeated(tmp_path):
    store, evidence = copy_of("vllm-0.30-store", tmp_path)
    options = "--to", "vllm@0.31", "--trust-log", "--out", tmp_path / "new"
    command = sys.executable, "-c", STOPPED_TWICE, "migrate", store, *evidence, *options
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, os.listdir(tmp_path)) == (143, ["store"])
    assert run.stderr.startswith("kvaudit: interrupted.")
