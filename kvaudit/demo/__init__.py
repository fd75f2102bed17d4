"""`kvaudit demo`: one cache from a wrong answer to a repaired one."""
