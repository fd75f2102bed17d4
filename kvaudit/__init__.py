"""Audit, migrate and gate the keys of an LLM server's KV cache."""
