"""A migration: planned as data, then applied to a new folder or in place."""
