"""The vocabulary that every other package shares: plain data, no I/O."""
