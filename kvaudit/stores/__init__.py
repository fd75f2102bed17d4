"""The targets: snapshots, engines' stores, listings and event streams."""
