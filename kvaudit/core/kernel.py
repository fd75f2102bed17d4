"""Loads the C extension, if it was built. Each of its loops has a definition in plain Python."""

from __future__ import annotations

import os

PLAIN_PYTHON = "KVAUDIT_PLAIN_PYTHON"
"""An environment variable that turns the extension off."""

try:
    from kvaudit.core import _kernel as native
except ImportError:
    IN_USE, WHY_NOT = False, "the C extension is not built"
else:
    IN_USE, WHY_NOT = not os.environ.get(PLAIN_PYTHON), f"{PLAIN_PYTHON} is set"

__all__ = ["IN_USE", "WHY_NOT", "native"]
