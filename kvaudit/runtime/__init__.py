"""The reference paged KV cache, and a tiny model that attends through it. Needs torch."""

from kvaudit.runtime.manager import KVCacheManager
from kvaudit.runtime.model import TinyTransformer
from kvaudit.runtime.pool import PageShape, Usage
from kvaudit.runtime.sequence import KVCache
from kvaudit.runtime.serving import Completion, Model, generate, generate_uncached
from kvaudit.runtime.tree import ReuseScope

__all__ = [
    "Completion",
    "KVCache",
    "KVCacheManager",
    "Model",
    "PageShape",
    "ReuseScope",
    "TinyTransformer",
    "Usage",
    "generate",
    "generate_uncached",
]
