"""The vLLM plugin that writes a ledger while the engine serves. See docs/evidence.md.

vLLM loads this module in every process, so it imports only the standard library.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

FOLDER_VARIABLE = "KVAUDIT_TAP"

logger = logging.getLogger("vllm.kvaudit")  # vLLM prints only the loggers under its own.


def register() -> None:
    """The entry point. vLLM does not catch a plugin's errors, so none leaves this module."""
    if not (folder := os.environ.get(FOLDER_VARIABLE)):
        return
    try:
        from kvaudit.engines.vllm.tapped import SchedulerTap

        scheduler = import_module("vllm.v1.core.sched.scheduler").Scheduler
        if not hasattr(scheduler, "kvaudit_tap"):
            _patch(scheduler, lambda each: SchedulerTap(each, folder, logger))
    except Exception as error:
        _cannot_start(error)


def _patch(scheduler: Any, start: Callable[[Any], Any]) -> None:
    add, free, shutdown = scheduler.add_request, scheduler._free_request, scheduler.shutdown

    @wraps(add)
    def add_request(self: Any, request: Any, *args: Any, **keywords: Any) -> Any:
        if self.kvaudit_tap is None:  # vLLM sets its root hash only after it has made a scheduler.
            self.kvaudit_tap = False
            try:
                self.kvaudit_tap = start(self)
            except Exception as error:
                _cannot_start(error)
        if self.kvaudit_tap:
            self.kvaudit_tap.admit(request)
        return add(self, request, *args, **keywords)

    @wraps(free)
    def free_request(self: Any, request: Any, *args: Any, **keywords: Any) -> Any:
        if self.kvaudit_tap:
            self.kvaudit_tap.finish(request)
        return free(self, request, *args, **keywords)

    @wraps(shutdown)
    def drain(self: Any, *args: Any, **keywords: Any) -> Any:
        if self.kvaudit_tap:
            self.kvaudit_tap.writer.drain()
        return shutdown(self, *args, **keywords)

    scheduler.kvaudit_tap = None
    scheduler.add_request, scheduler._free_request = add_request, free_request
    scheduler.shutdown = drain


def _cannot_start(error: Exception) -> None:
    logger.error(
        "kvaudit's tap cannot start, so this engine writes no ledger. Do not pass --trust-log for "
        "a cache that it writes to. %s: %s",
        type(error).__name__,
        error,
    )
