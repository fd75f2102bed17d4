"""Joins evidence, stores, audit and migration into the operations that users ask for."""

from kvaudit.api.caches import migrate, scan

__all__ = ["migrate", "scan"]
