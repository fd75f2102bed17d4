"""What says which blocks exist: request logs and event streams."""
