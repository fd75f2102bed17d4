"""A migration: planned as data, then applied through one small layer that does every write."""
