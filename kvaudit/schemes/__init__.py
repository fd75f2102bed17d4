"""Each engine's ways from a request to keys: pure functions, chosen by name or by release."""

from kvaudit.schemes.catalog import ENGINES, candidates, get_scheme, lineage, newest

__all__ = ["ENGINES", "candidates", "get_scheme", "lineage", "newest"]
