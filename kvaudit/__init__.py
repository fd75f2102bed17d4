"""Audit, migrate and gate the keys of an LLM server's KV cache."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvaudit.api import (
        LedgerResult,
        PurgeResult,
        RollbackResult,
        check,
        invalidate,
        ledger,
        migrate,
        purge,
        rollback,
        scan,
        verify,
    )
    from kvaudit.core.errors import InputError, KvauditError, NotEnoughEvidence, OperationFailed
    from kvaudit.core.findings import Finding
    from kvaudit.core.request import Request
    from kvaudit.core.results import CheckResult, ScanResult
    from kvaudit.core.scheme import Scheme
    from kvaudit.engines.catalog import get_scheme
    from kvaudit.evidence.recorder.session import RecordResult, record
    from kvaudit.stores.snapshot import write_snapshot

__all__ = [
    "CheckResult",
    "Finding",
    "InputError",
    "KvauditError",
    "LedgerResult",
    "NotEnoughEvidence",
    "OperationFailed",
    "PurgeResult",
    "RecordResult",
    "Request",
    "RollbackResult",
    "ScanResult",
    "Scheme",
    "check",
    "get_scheme",
    "invalidate",
    "ledger",
    "migrate",
    "purge",
    "record",
    "rollback",
    "scan",
    "verify",
    "write_snapshot",
]

# Names are imported on first use, so that `kvaudit --help` does not wait for NumPy.
_HOMES = (
    "core.errors",
    "core.findings",
    "core.results",
    "core.scheme",
    "engines.catalog",
    "stores.snapshot",
    "api",
    "evidence.recorder.session",
)


def __getattr__(name: str) -> object:
    for home in _HOMES if name in __all__ else ():
        module = import_module(f"{__name__}.{home}")
        if hasattr(module, name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
