"""`kvaudit check` as an assertion, for the test suite of an engine or a deployment."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

from kvaudit.api import check
from kvaudit.core.errors import InputError, KvauditError
from kvaudit.core.results import CheckResult
from kvaudit.core.scheme import Scheme
from kvaudit.pipeline.options import PathLike
from kvaudit.probes.hasher import DigestFunction, KeyFunction
from kvaudit.probes.subject import NOT_RESTARTED
from kvaudit.report import text
from kvaudit.report.common import Run


def assert_keys_sound(
    function: KeyFunction,
    fields: str | Iterable[str] = (),
    *,
    against: str | Scheme | KeyFunction | None = None,
    block_size: int = 16,
    seed: str | None = None,
    lock: PathLike | None = None,
    waive: str | Iterable[str] = (),
) -> CheckResult:
    """Fails, with the report as its message, unless `function(request, block_size)` is sound."""
    __tracebackhide__ = True
    return _assert_sound(
        hasher=function,
        fields=fields,
        against=against,
        block_size=block_size,
        seed=seed,
        lock=lock,
        waive=waive,
    )


def assert_digest_sound(
    function: DigestFunction, *, seed: str | None = None, waive: str | Iterable[str] = ()
) -> CheckResult:
    """Fails, with the report as its message, unless `function(value)` gives sound media ids."""
    __tracebackhide__ = True
    return _assert_sound(digest=function, seed=seed, waive=waive)


def _assert_sound(**options: Any) -> CheckResult:
    __tracebackhide__ = True
    try:
        result = check(**options)
    except InputError as error:
        raise AssertionError(str(error)) from None
    if result.verdict != "clean":
        raise AssertionError(text.dumps(result, Run()))
    if NOT_RESTARTED in result.untested:
        warnings.warn(f"Not tested: {NOT_RESTARTED}", stacklevel=3)
    return result


def assert_server_isolated(
    url: str,
    *,
    model: str | None = None,
    adapters: str | Iterable[str] = (),
    routes: str | Iterable[str] = (),
    replicas: int | None = None,
    tenant_key_envs: Iterable[str] = (),
    max_requests: int | None = None,
    concurrency: int | None = None,
    timeout: float | None = None,
    waive: str | Iterable[str] = (),
) -> CheckResult:
    """Fails, with the report as its message, unless every route of the server is clean."""
    __tracebackhide__ = True
    try:
        result = check(
            server=url,
            model=model,
            adapters=adapters,
            routes=routes,
            replicas=replicas,
            tenant_key_envs=tenant_key_envs,
            max_requests=max_requests,
            concurrency=concurrency,
            timeout=timeout,
            waive=waive,
        )
    except KvauditError as error:
        raise AssertionError(str(error)) from None
    if result.verdict != "clean":
        raise AssertionError(text.dumps(result, Run()))
    return result
