"""SARIF 2.1.0, within the subset and the limits of GitHub code scanning."""

from kvaudit.report.sarif.log import dumps

__all__ = ["dumps"]
