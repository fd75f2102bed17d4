"""`kvaudit check` as an assertion, for an engine's own test suite."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

from kvaudit.api import check
from kvaudit.core.errors import InputError
from kvaudit.core.results import CheckResult
from kvaudit.pipeline.options import PathLike
from kvaudit.probes.examiner import NOT_RESTARTED
from kvaudit.probes.hasher import KeyFunction
from kvaudit.report import text
from kvaudit.report.common import Run


def assert_keys_sound(
    function: KeyFunction,
    fields: str | Iterable[str],
    *,
    block_size: int = 16,
    seed: str | None = None,
    lock: PathLike | None = None,
    waive: str | Iterable[str] = (),
) -> CheckResult:
    """Fails, with the report as its message, unless `function(request, block_size)` is sound."""
    __tracebackhide__ = True
    try:
        result = check(
            hasher=function, fields=fields, block_size=block_size, seed=seed, lock=lock, waive=waive
        )
    except InputError as error:
        raise AssertionError(str(error)) from None
    if result.verdict != "clean":
        raise AssertionError(text.dumps(result, Run()))
    if NOT_RESTARTED in result.untested:
        warnings.warn(f"Not tested: {NOT_RESTARTED}", stacklevel=2)
    return result
