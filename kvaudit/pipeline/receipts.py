"""The receipts of `invalidate` and `purge`: what was removed, and where its pages still are."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from datetime import datetime, timezone
from pathlib import Path

from kvaudit.core.errors import InputError, OperationFailed
from kvaudit.core.results import ScanResult
from kvaudit.core.selection import ByAdapter, ByTenant, Selector
from kvaudit.files.output import check_distinct, check_output, write_output
from kvaudit.migration.appliers import Applier, Removal
from kvaudit.migration.quarantine import PurgeResult
from kvaudit.pipeline.options import InvalidateOptions, PathLike, paths

FORMAT, VERSION = "kvaudit-receipt", 1


def check_receipt(
    receipt: PathLike | None,
    target: PathLike,
    inputs: Iterable[Path] = (),
    other_outputs: Mapping[str, PathLike | None] = {},
) -> None:
    """Tries a write beside the receipt, so that nothing is removed if it cannot be written."""
    if receipt is None:
        return
    path = Path(os.path.realpath(receipt))
    try:
        check_output(Path(receipt), inputs, Path(target))
        check_distinct({"--receipt": receipt, **other_outputs})
        if os.path.exists(receipt) and not (path.is_file() and os.access(path, os.W_OK)):
            raise InputError(f"--receipt {receipt}: is not a regular file that you may write")
        if path.exists() and path.stat().st_size:
            raise InputError(
                f"--receipt {receipt}: already exists, and may be the record of an earlier run. "
                "Name another file. Nothing was changed"
            )
        with tempfile.TemporaryFile(buffering=0, dir=path.parent) as trial:
            trial.write(bytes(4096))
    except OSError as error:
        raise InputError(f"cannot write {receipt}: {error.strerror}. Nothing was changed") from None


def write_invalidate_receipt(
    applier: Applier, result: ScanResult, selectors: Sequence[Selector], options: InvalidateOptions
) -> None:
    if options.receipt is None:
        return
    selector = {
        "adapters": [each.word for each in selectors if isinstance(each, ByAdapter)],
        "salts": sum(isinstance(each, ByTenant) for each in selectors),
        "prompts": result.prompts if paths(options.prompts) else 0,
        "unknown": options.unknown,
    }
    fields = {"selector": selector, "unknown": result.unattributed, "complete": not result.doubts}
    _write(options.receipt, "invalidate", str(options.target), applier.removal(), fields)


def write_purge_receipt(receipt: PathLike | None, result: PurgeResult) -> None:
    if receipt is not None:
        removal = Removal(
            result.pages, "links" if result.linked else "versions" if result.versioned else None
        )
        fields = {"files": result.files, "erased": result.files > 0 and not removal.kept_in}
        _write(receipt, "purge", result.target, removal, fields)


def _write(
    receipt: PathLike, command: str, target: str, removal: Removal, fields: Mapping[str, object]
) -> None:
    document = {
        "format": FORMAT,
        "version": VERSION,
        "command": command,
        "time": f"{datetime.now(timezone.utc):%Y-%m-%dT%H:%M:%SZ}",
        "target": target,
        "selector": None,
        **asdict(removal.amount),
        "unknown": None,
        "erased": False,
        "kept_in": removal.kept_in,
        **({"earlier": asdict(removal.earlier)} if removal.earlier.entries else {}),
        **fields,
    }
    try:
        write_output(Path(receipt), [json.dumps(document, indent=2).encode(), b"\n"], private=False)
    except OperationFailed as error:
        raise OperationFailed(
            f"{error}. `kvaudit {command}` finished, and only its receipt is lost: "
            + json.dumps(document)
        ) from None
