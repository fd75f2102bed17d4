"""A snapshot of the cache of an in-process vLLM `LLM`. See docs/verifying.md."""

from kvaudit.engines.vllm.export import Export, snapshot, watch
from kvaudit.engines.vllm.history import LeftOut

__all__ = ["Export", "LeftOut", "snapshot", "watch"]
