"""Joins evidence, stores, audit and migration into the operations that users ask for."""

from kvaudit.api.caches import invalidate, migrate, scan
from kvaudit.api.checks import check

__all__ = ["check", "invalidate", "migrate", "scan"]
