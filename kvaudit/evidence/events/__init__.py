"""KV event streams of vLLM, SGLang and TensorRT-LLM. See docs/events.md."""

from kvaudit.evidence.events.reader import is_event_file, read_events

__all__ = ["is_event_file", "read_events"]
