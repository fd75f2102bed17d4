"""Reading and writing files, whatever they hold. `disk` does every write to a cache."""
