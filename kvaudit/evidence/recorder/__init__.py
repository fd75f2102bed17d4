"""Copies a running engine's KV events into a recording, without parsing them."""
