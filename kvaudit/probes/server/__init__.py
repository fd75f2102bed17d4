"""Tests a running server's isolation by the count of cached tokens in its answers."""
