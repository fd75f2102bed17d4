"""The stages of a command. Each takes values, and returns a new frozen value."""
