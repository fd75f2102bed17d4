"""Claims, statuses, rules and detection. Knows no engine and no file."""
