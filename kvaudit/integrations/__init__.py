"""Helpers that run inside an engine's own process."""
