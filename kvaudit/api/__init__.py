"""Joins evidence, stores, audit and migration into the operations that users ask for."""

from kvaudit.api.caches import invalidate, migrate, scan, verify
from kvaudit.api.checks import check
from kvaudit.api.quarantine import PurgeResult, RollbackResult, purge, rollback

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
