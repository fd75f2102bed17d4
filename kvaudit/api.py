"""The operations on a cache."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from typing_extensions import Unpack

from kvaudit.core.errors import InputError
from kvaudit.core.results import ScanResult
from kvaudit.core.selection import ByAdapter
from kvaudit.evidence.salts import read_salts
from kvaudit.files.output import check_output, write_output
from kvaudit.migration.plan import plan_removal
from kvaudit.pipeline.apply import PurgeResult, RollbackResult, Where, delivery, purge, rollback
from kvaudit.pipeline.check import check
from kvaudit.pipeline.judge import Survey, survey
from kvaudit.pipeline.options import AuditOptions, Options, PathLike, paths
from kvaudit.pipeline.plan import Migration, entry_lines, prepare, require_evidence, require_usable
from kvaudit.pipeline.select import out_of_reach, select
from kvaudit.pipeline.summarise import summarise
from kvaudit.stores.target import UNMOVED, Depth, Renaming

__all__ = [
    "PurgeResult",
    "RollbackResult",
    "check",
    "invalidate",
    "migrate",
    "purge",
    "rollback",
    "scan",
    "verify",
]


def scan(
    target: PathLike, *, to_scheme: str | None = None, **options: Unpack[AuditOptions]
) -> ScanResult:
    """Audits a cache against its evidence. It reads no page and writes nothing to the cache."""
    return _audit("scan", Path(target), Options(to_scheme=to_scheme, **options), Depth.NAMES)


def verify(
    target: PathLike,
    *,
    to_scheme: str | None = None,
    model: PathLike | None = None,
    device: str = "cpu",
    sample: int | None = None,
    **options: Unpack[AuditOptions],
) -> ScanResult:
    """`scan`, with every page read against its digest, header or expected size.

    With `model`, a name or a folder, each page is also compared with what that model computes on
    `device`; with `sample`, only that many are.
    """
    settings = Options(to_scheme=to_scheme, model=model, device=device, sample=sample, **options)
    return _audit("verify", Path(target), settings, Depth.BYTES)


def migrate(
    target: PathLike,
    *,
    to_scheme: str,
    out: PathLike | None = None,
    in_place: bool = False,
    dry_run: bool = False,
    trust_log: bool = False,
    like: PathLike | None = None,
    same_layout: bool = False,
    model: PathLike | None = None,
    device: str = "cpu",
    new_adapter_paths: Mapping[str, str] | None = None,
    **options: Unpack[AuditOptions],
) -> ScanResult:
    """Carries a cache's sound entries to their keys under `to_scheme`.

    With `model`, it carries only those whose page is what that model computes.
    Raises NotEnoughEvidence, having changed nothing, where a poisoned page could be carried. A
    dry run returns the reasons in `obstacles` instead.
    """
    if "sample" in options:
        raise InputError(
            "migrate takes no sample: it carries only pages that the model has checked"
        )
    path, where = Path(target), Where(out, in_place, dry_run)
    settings = Options(
        to_scheme=to_scheme,
        like=like,
        same_layout=same_layout,
        model=model,
        device=device,
        new_adapter_paths=new_adapter_paths or {},
        **options,
    )
    with delivery(path, where, settings, "migrate") as courier:
        if result := courier.taken_up():
            return result
        found = _survey(path, settings, Depth.DIGESTS, renames=path.is_dir())
        migration = prepare(found, settings)
        result = summarise("migrate", found, migration, settings)
        require_usable(migration)
        if dry_run:
            result = replace(result, doubts=result.obstacles or result.doubts)
        else:
            require_evidence(found, migration, result, trust_log=trust_log)
        _write_entries(found, migration, settings)
        return courier.deliver(found.target, migration, result)


def invalidate(
    target: PathLike,
    *,
    adapters: str | Sequence[str] = (),
    salt_files: PathLike | Sequence[PathLike] = (),
    prompts: PathLike | Sequence[PathLike] = (),
    unknown: bool = False,
    out: PathLike | None = None,
    in_place: bool = False,
    dry_run: bool = False,
    to_scheme: str | None = None,
    **options: Unpack[AuditOptions],
) -> ScanResult:
    """Removes all that any selector names, with what shares its keys or descends from it.

    The result has doubts if some of that may remain.
    """
    path, where = Path(target), Where(out, in_place, dry_run)
    settings = Options(to_scheme=to_scheme, prompts=prompts, salt_files=salt_files, **options)
    words = [adapters] if isinstance(adapters, str) else list(adapters)
    tenants = [tenant for file in paths(salt_files) for tenant in read_salts(file)]
    if not (words or tenants or paths(prompts) or unknown):
        raise InputError("say what to remove: --adapter, --salt-file, --prompts or --unknown")
    salts = [scope.fields for tenant in tenants for scope in tenant.spellings]
    intent = "invalidate", words, salts, [file.name for file in paths(prompts)], unknown
    with delivery(path, where, settings, intent) as courier:
        if result := courier.taken_up():
            return result
        found = _survey(path, settings, Depth.NAMES, renames=False)
        removal = select(found, [*map(ByAdapter, words), *tenants], unknown=unknown)
        renaming = Renaming.keeping(found.target.entries, ~removal.removed, ~removal.unfinished)
        migration = Migration(plan_removal(removal.removed), UNMOVED, renaming)
        result = summarise("invalidate", found, migration, settings)
        result = replace(
            result,
            doubts=(*found.doubts, *removal.doubts, *out_of_reach(found.target)),
            notes=(*result.notes, *removal.notes),
            unattributed=removal.unattributed,
        )
        _write_entries(found, migration, settings)
        return courier.deliver(found.target, migration, result)


def _audit(command: str, path: Path, options: Options, depth: Depth) -> ScanResult:
    found = _survey(path, options, depth, renames=False)
    migration = prepare(found, options)
    _write_entries(found, migration, options)
    return summarise(command, found, migration, options)


def _survey(path: Path, options: Options, depth: Depth, *, renames: bool) -> Survey:
    if options.entries is not None:
        others = paths([each for each in (options.like, options.tokenizer) if each])
        check_output(Path(options.entries), [*options.inputs, *options.weights, *others], path)
    name_entries = renames or options.entries is not None
    if options.model is None:
        return survey(path, options, depth, name_entries=name_entries)
    from kvaudit.pipeline.recompute import check_content, require_means

    require_means(options)
    found = survey(path, options, depth, name_entries=name_entries)
    check_content(found, options, is_migration=renames)
    return found


def _write_entries(found: Survey, migration: Migration, options: Options) -> None:
    if options.entries is not None:
        entries, action = found.target.entries, migration.plan.action
        lines = entry_lines(entries, found.status, action, migration.renaming)
        write_output(Path(options.entries), lines, private=True)
