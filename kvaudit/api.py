"""The commands as functions. Each reads from top to bottom: its options, then its stages.

open -> detect -> judge -> recompute -> plan or select -> summarise -> apply
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import ParamSpec, TypeVar, get_type_hints

from kvaudit.core.results import CheckResult, ScanResult
from kvaudit.core.urls import is_url
from kvaudit.migration import quarantine
from kvaudit.migration.quarantine import PurgeResult, RollbackResult
from kvaudit.migration.remote import commands as remote
from kvaudit.migration.remote.journal import open_server
from kvaudit.pipeline.apply import apply_changes, open_applier
from kvaudit.pipeline.check import check_digest, check_keys
from kvaudit.pipeline.convert import LedgerResult, convert
from kvaudit.pipeline.detect import detect
from kvaudit.pipeline.judge import judge
from kvaudit.pipeline.open import open_inputs, start
from kvaudit.pipeline.options import (
    CheckOptions,
    InvalidateOptions,
    LedgerOptions,
    MigrateOptions,
    PathLike,
    ScanOptions,
    VerifyOptions,
    check_target,
)
from kvaudit.pipeline.plan import changes_of, plan_migration, refuse_if_unsafe, write_entries
from kvaudit.pipeline.receipts import check_receipt, write_invalidate_receipt, write_purge_receipt
from kvaudit.pipeline.recompute import check_model_options, recompute
from kvaudit.pipeline.select import intent_of, read_selectors, select
from kvaudit.pipeline.summarise import summarise
from kvaudit.stores.target import Depth

__all__ = [
    "LedgerResult",
    "PurgeResult",
    "RollbackResult",
    "check",
    "invalidate",
    "ledger",
    "migrate",
    "purge",
    "rollback",
    "scan",
    "verify",
]

P = ParamSpec("P")
Options = TypeVar("Options")
Result = TypeVar("Result")


def _takes(
    options: Callable[P, Options],
) -> Callable[[Callable[[Options], Result]], Callable[P, Result]]:
    """Makes a function of an options object into one that takes that object's fields."""

    def decorate(command: Callable[[Options], Result]) -> Callable[P, Result]:
        @functools.wraps(command)
        def call(*arguments: P.args, **keywords: P.kwargs) -> Result:
            return command(options(*arguments, **keywords))

        returned = get_type_hints(command)["return"]
        signature = inspect.signature(options).replace(return_annotation=returned)
        call.__signature__ = signature  # type: ignore[attr-defined]
        return call

    return decorate


@_takes(ScanOptions)
def scan(options: ScanOptions) -> ScanResult:
    """Audits a cache against its evidence. It reads no page and writes nothing to the cache."""
    with start(options) as workers:
        detected = detect(open_inputs(options, workers, Depth.NAMES), options)
        audit = judge(detected, options)
    planned = plan_migration(audit, options)
    write_entries(audit, planned, options)
    return summarise("scan", audit, planned, options)


@_takes(VerifyOptions)
def verify(options: VerifyOptions) -> ScanResult:
    """`scan`, with every page read and checked against its digest, header or expected size.

    With `model`, a name or a folder, each page is also compared with what that model computes on
    `device`. With `sample`, only that many are.
    """
    check_model_options(options)
    with start(options) as workers:
        detected = detect(open_inputs(options, workers, Depth.BYTES), options)
        audit = judge(detected, options)
    audit = recompute(audit, options, sample=options.sample)
    planned = plan_migration(audit, options)
    write_entries(audit, planned, options)
    return summarise("verify", audit, planned, options)


@_takes(MigrateOptions)
def migrate(options: MigrateOptions) -> ScanResult:
    """Carries a cache's sound entries to their keys under `to_scheme`.

    With `model`, it carries only those whose page is what that model computes.

    If a poisoned page could be carried, it changes nothing and raises NotEnoughEvidence. A dry run
    returns the reasons in `obstacles` instead.
    """
    with open_applier(options, "migrate") as applier:
        if earlier := applier.resume():
            return earlier
        check_model_options(options)
        with start(options) as workers:
            detected = detect(open_inputs(options, workers, Depth.DIGESTS), options)
            audit = judge(detected, options, options.new_adapter_paths)
        audit = recompute(audit, options, is_migration=True)
        planned = plan_migration(
            audit, options, options.like, options.same_layout, options.model_name
        )
        result = summarise("migrate", audit, planned, options)
        refuse_if_unsafe(audit, planned, result, options)
        write_entries(audit, planned, options)
        result = replace(result, doubts=result.obstacles or result.doubts)
        return apply_changes(applier, changes_of(audit, planned), result, audit.target.nested)


@_takes(InvalidateOptions)
def invalidate(options: InvalidateOptions) -> ScanResult:
    """Removes the entries that a selector names, and all that share their keys or follow them.

    The result has doubts if some of those may remain.
    """
    selectors = read_selectors(options)
    others = {"--entries": options.entries, "--out": options.out}
    check_receipt(options.receipt, options.target, options.inputs, others)
    with open_applier(options, intent_of(selectors, options)) as applier:
        if (result := applier.resume()) is None:
            with start(options) as workers:
                detected = detect(
                    open_inputs(options, workers, Depth.NAMES, options.prompts, selectors), options
                )
                audit = judge(detected, options)
            planned = select(audit, selectors, options)
            write_entries(audit, planned, options)
            result = summarise("invalidate", audit, planned, options)
            changes = changes_of(audit, planned)
            result = apply_changes(applier, changes, result, audit.target.nested)
        write_invalidate_receipt(applier, result, selectors, options)
    return result


def rollback(
    target: PathLike, *, journal: PathLike | None = None, rate: float | None = None
) -> RollbackResult:
    """Undoes the latest in-place run, finished or not. Invalidated entries are served again."""
    check_target(target, journal, rate)
    if is_url(target):
        return remote.rollback(*open_server(str(target), journal, rate), str(target))
    return quarantine.rollback(target)


def purge(
    target: PathLike,
    *,
    receipt: PathLike | None = None,
    journal: PathLike | None = None,
    rate: float | None = None,
) -> PurgeResult:
    """Deletes the quarantine and the journals. No rollback is possible afterwards."""
    check_target(target, journal, rate)
    check_receipt(receipt, target)
    if is_url(target):
        result = remote.purge(*open_server(str(target), journal, rate), str(target))
    else:
        result = quarantine.purge(target)
    write_purge_receipt(receipt, result)
    return result


@_takes(LedgerOptions)
def ledger(options: LedgerOptions) -> LedgerResult:
    """Converts a request log into a ledger, which holds no token and no salt.

    If the log raises a doubt, it writes nothing and raises NotEnoughEvidence.
    """
    return convert(options)


@_takes(CheckOptions)
def check(options: CheckOptions) -> CheckResult:
    """Probes one of: a scheme, a `hasher`, an `installed` engine, a `digest` or a `server`.

    Raises InputError if a key function crashes, hangs, returns nothing or refuses a plain request.
    Raises OperationFailed if a server cannot be reached, refuses the key or fails on every route.
    """
    if options.server is not None:
        from kvaudit.pipeline.check_server import check_server  # it loads httpx

        return check_server(options)
    return check_keys(options) if options.digest is None else check_digest(options)
