"""LMCache's files. Their names hold raw salts and tags, so no message may quote one."""

from kvaudit.stores.lmcache.in_process import InProcessLayout
from kvaudit.stores.lmcache.l2 import L2Layout

__all__ = ["InProcessLayout", "L2Layout"]
