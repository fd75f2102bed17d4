"""Reads the KV events that engines publish. See docs/evidence.md."""
