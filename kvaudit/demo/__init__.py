"""`kvaudit demo`: a cache gives wrong answers, and kvaudit repairs it."""
