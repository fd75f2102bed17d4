"""Runs a pure function over a stream of batches: in this process, on all cores, or on a cluster."""

from __future__ import annotations

import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from threading import Thread
from typing import TypeVar

from kvaudit.core.errors import InputError, KvauditError, OperationFailed, missing_extra

T = TypeVar("T")
R = TypeVar("R")

WORTH_A_POOL = 16 << 20
"""Bytes of input. A smaller input is hashed faster than worker processes start."""
_BATCHES_WORTH_A_POOL = 16
_BACKLOG = 3
"""Batches queued for each worker, so that no worker waits for its next one."""
_MOST_THREADS = 3
"""More would only wait for the GIL, and for the thread that merges their results."""
_IDLE_SECONDS = 600
"""A worker that is idle for this long exits."""
_WATCH_SECONDS = 0.5


class Workers:
    """Use it in a `with`. A given executor is used as it is, and left open."""

    def __init__(self, jobs: int | None, executor: Executor | None, scheduler: str | None) -> None:
        self._jobs, self._executor, self._scheduler = jobs, executor, scheduler
        self._cleanup = ExitStack()
        self._batches = 0
        self._is_own_pool = self._in_threads = False

    def __enter__(self) -> Workers:
        if self._scheduler:
            self._executor = self._cluster(self._scheduler)
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def release(self) -> None:
        """Ends our own workers to free their memory. They start again if more work comes."""
        if self._is_own_pool:
            self._cleanup.close()
            self._executor, self._is_own_pool, self._batches = None, False, 0

    def expect(self, size: int | None, *, frees_gil: bool) -> None:
        """Starts the workers early if that much input is to come.

        They are threads if the work is mostly in the C extension, and otherwise processes.
        """
        self._in_threads = frees_gil
        if size and size >= WORTH_A_POOL:
            self._start()

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Yields results and raises errors in input order. Only a few items are in flight."""
        pending: deque[Future[R]] = deque()
        try:
            for item in _until_error(items, pending):
                self._batches += 1
                if self._batches > _BATCHES_WORTH_A_POOL:
                    self._start()
                if self._executor is None:
                    yield function(item)
                    continue
                waiting = sum(not future.done() for future in pending)
                if self._is_own_pool and waiting >= _BACKLOG * (self._count() - 1):
                    pending.append(_run_in_this_process(function, item))
                else:
                    pending.append(self._executor.submit(function, item))
                while pending and (pending[0].done() or len(pending) > _BACKLOG * self._count()):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except BrokenExecutor:
            raise OperationFailed("a worker died. If it ran out of memory, lower --jobs") from None
        finally:
            for future in pending:
                future.cancel()

    def _count(self) -> int:
        if self._jobs is None:
            from loky import cpu_count  # It respects CPU affinity and container quotas.

            self._jobs = cpu_count()
        return self._jobs

    def _start(self) -> None:
        if self._executor or self._count() == 1:
            return
        self._executor = self._threads() if self._in_threads else self._processes()
        self._is_own_pool = True  # This thread counts as one job.

    def _threads(self) -> Executor:
        return self._cleanup.enter_context(
            ThreadPoolExecutor(min(self._count() - 1, _MOST_THREADS))
        )

    def _processes(self) -> Executor:
        # Unlike the standard pool, it neither forks nor runs the caller's main module again.
        from loky import ProcessPoolExecutor

        one_thread = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        # Workers inherit this mask. Only this process handles a hangup, and it then ends them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
        try:
            pool: Executor = ProcessPoolExecutor(
                self._count() - 1,
                timeout=_IDLE_SECONDS,
                initializer=_prepare_worker,
                initargs=(os.getpid(),),
                env=one_thread,
            )
            self._cleanup.callback(pool.shutdown, kill_workers=True)  # type: ignore[call-arg]
            pool.submit(os.getpid)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return pool

    def _cluster(self, address: str) -> Executor:
        try:
            from distributed import Client
        except ImportError:
            raise missing_extra("--scheduler", "dask") from None
        try:
            client = self._cleanup.enter_context(Client(address, timeout=10, set_as_default=False))
        except ValueError:
            raise InputError("--scheduler takes an address such as tcp://host:8786") from None
        except OSError:
            raise OperationFailed(
                "--scheduler: no Dask scheduler answers at that address"
            ) from None
        threads = sum(client.nthreads().values())
        if not threads:
            raise OperationFailed("--scheduler: the cluster has no workers")
        self._jobs = self._jobs or threads
        executor: Executor = client.get_executor(pure=False)
        return executor


def _run_in_this_process(function: Callable[[T], R], item: T) -> Future[R]:
    future: Future[R] = Future()
    try:
        future.set_result(function(item))
    except KvauditError as error:
        future.set_exception(error)
    return future


def _until_error(items: Iterable[T], pending: Iterable[Future[R]]) -> Iterator[T]:
    """If reading the items fails, an earlier item's error is raised first, as without workers."""
    try:
        yield from items
    except KvauditError:
        for future in pending:
            future.result()
        raise


def _prepare_worker(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends us.
    Thread(target=_end_with, args=(parent,), daemon=True).start()
    import kvaudit.evidence.source  # noqa: F401 - preloaded while the parent reads the target


def _end_with(parent: int) -> None:
    """A parent that is killed cannot end its workers."""
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    os._exit(1)
