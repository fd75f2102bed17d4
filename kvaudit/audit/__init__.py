"""Decides which entries are safe to serve, and reports why the others are not.

A stored key does not show who wrote it. So the audit recomputes the keys of every block in the
evidence: a block *claims* the key that it hashes to. If two different blocks claim one key, either
may have written the entry, and the other would get a wrong cache hit.

Read `blocks`, `claims` and `statuses` first. `recorded` and `observed` add events and snapshot
indexes, and `dropped_fields` and `engine_pool` cover faults outside the store's own hash. `rules`,
`collisions` and `outside_the_hash` write the findings. `kvaudit.core` defines the other terms.

This package reads no file, and imports only `core`.
"""
