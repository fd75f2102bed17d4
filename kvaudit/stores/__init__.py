"""Where entries live: snapshots, each engine's folder, listings."""
