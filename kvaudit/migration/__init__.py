"""Plans a migration as data, and applies it to a new folder or in place."""
