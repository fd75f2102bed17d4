"""Ledgers: request logs with keys in place of tokens. See docs/formats.md."""
